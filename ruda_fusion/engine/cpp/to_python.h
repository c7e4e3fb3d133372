// The functions of callbacks.h: each turns its arguments into Python's, and calls callbacks.py.
#pragma once

#include <torch/csrc/DynamicTypes.h>

#include "from_python.h"

namespace ruda {

using namespace pybind11::literals;

// The `CompilerCallbacks`. It is set when the engine starts, and kept for good.
inline py::handle callbacks;

inline py::object to_python(const PyRef& reference) {
  return reference ? py::reinterpret_borrow<py::object>(reference.get()) : py::none();
}

inline py::object to_python(const StrongStorage& storage) {
  return storage ? py::cast(c10::Storage(storage)) : py::none();
}

inline py::object to_python(const c10::Scalar& scalar) { return torch::jit::toPyObject(scalar); }
inline py::object to_python(int64_t number) { return py::int_(number); }
inline py::object to_python(Text text) { return text ? py::str(text) : py::object(py::none()); }

// In an event, a storage is only a number that no other live storage has.
inline py::object to_python(StorageImpl* storage) {
  return py::int_(reinterpret_cast<uintptr_t>(storage));
}

template <typename Items>
py::list list_of(const Items& items) {
  py::list list;
  for (const auto& item : items) list.append(to_python(item));
  return list;
}

// The dispatcher passes types, memory formats and layouts as plain integers.
inline py::object to_python(const c10::Argument& declared, const c10::IValue& value) {
  c10::TypeKind kind = without_optional(declared.real_type())->kind();
  if (value.isInt() && kind == c10::TypeKind::ScalarTypeType) return py::cast(value.toScalarType());
  if (value.isInt() && kind == c10::TypeKind::MemoryFormatType)
    return py::cast(value.toMemoryFormat());
  if (value.isInt() && kind == c10::TypeKind::LayoutType)
    return py::reinterpret_borrow<py::object>(
        reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
  return torch::jit::toPyObject(value);
}

// The arguments at these positions, as Python's positional and keyword arguments.
inline std::pair<py::list, py::dict> split_arguments(const c10::FunctionSchema& schema,
                                                     Arguments values,
                                                     c10::ArrayRef<size_t> positions) {
  py::list args;
  py::dict kwargs;
  for (size_t at : positions) {
    const c10::Argument& declared = schema.arguments()[at];
    if (declared.kwarg_only())
      kwargs[py::str(declared.name())] = to_python(declared, values[at]);
    else
      args.append(to_python(declared, values[at]));
  }
  return {args, kwargs};
}

// Python's `Op`, with the sizes of this one.
inline py::object object_of(Op& op) {
  if (std::exchange(op.object_is_outdated, false))
    op.object = hold(to_python(op.object).attr("with_numbers")(list_of(op.numbers)));
  return to_python(op.object);
}

inline py::object trace_of(const Flush& flush) {
  py::list ops, scalar_counts;
  for (const auto& op : flush.ops) {
    ops.append(object_of(*op));
    scalar_counts.append(op->scalar_count);
  }
  py::dict parts("ops"_a = ops, "scalar_counts"_a = scalar_counts, "slots"_a = list_of(flush.slots),
                 "offsets"_a = list_of(flush.offsets), "scalars"_a = list_of(flush.scalars),
                 "states"_a = list_of(flush.states), "lines"_a = list_of(flush.lines));
  return callbacks.attr("make_trace")(**parts);
}

// The Python exception that PyTorch would raise for a C++ one.
inline py::object to_python(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const py::error_already_set& error) {
    return error.value();
  } catch (...) {
    torch::translate_exception_to_python(cause);
    return py::error_already_set().value();
  }
}

void call_python(c10::function_ref<void()> work) {
  if (may_call_python) return work();
  py::gil_scoped_acquire gil;
  // The error waits here, so that it need not pass through Python's frames as another type.
  std::exception_ptr error;
  callbacks.attr("run_uninterrupted")(py::cpp_function([&] {
    ScopedFlag allowed(may_call_python), unseen(passing_through);
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
  }));
  if (error) std::rethrow_exception(error);
}

namespace python {

OpTraits traits_of(const c10::OperatorName& name) {
  return read_traits(callbacks.attr("traits_of")(name.name, name.overload_name));
}

void hook_new_ops() { callbacks.attr("hook_new_ops")(); }

int64_t min_op_bytes(int64_t options) {
  return callbacks.attr("min_op_bytes")(options).cast<int64_t>();
}

OpInference infer_op(const OpTraits& traits, const c10::FunctionSchema& schema,
                     const ParsedCall& call, Arguments values, int64_t options,
                     SizeProgram* shape_program) {
  auto [args, kwargs] = split_arguments(schema, values, call.given);
  py::object sizes = shape_program ? list_of(call.sizes) : py::list();
  py::object answer =
      callbacks.attr("infer_op")(to_python(traits.func), args, kwargs, options, sizes);
  if (Text reason = intern(answer.attr("eager_reason"))) return {nullptr, reason};
  std::shared_ptr<Op> op = read_op(answer);
  TORCH_INTERNAL_ASSERT(op->operand_count == call.operands.size() &&
                        op->scalar_count == call.scalars.size());
  if (shape_program) *shape_program = read_program(answer.attr("shape_program"));
  return {op, nullptr};
}

bool passes_check(const Op& op, size_t check, const at::Tensor& operand) {
  return callbacks.attr("passes_check")(to_python(op.object), check, operand).cast<bool>();
}

bool may_overlap(Op& op, const Storages& storages, c10::ArrayRef<int64_t> offsets) {
  py::object answer =
      callbacks.attr("may_overlap")(object_of(op), list_of(storages), list_of(offsets));
  return answer.cast<bool>();
}

PyRef current_line() { return hold(callbacks.attr("current_line")()); }

bool is_in_older_call() { return callbacks.attr("is_in_older_call")().cast<bool>(); }

std::shared_ptr<const Template> compile(Flush& flush) {
  py::object answer = callbacks.attr("compile")(trace_of(flush));
  Fields(answer)["new_kernels"].into(flush.new_kernels);
  return read_template(answer);
}

std::shared_ptr<const Template> eager_template(Flush& flush, Text reason) {
  return read_template(callbacks.attr("eager_template")(trace_of(flush), to_python(reason)));
}

std::shared_ptr<const Template> before_run(const Plan& plan, Flush& flush,
                                           c10::ArrayRef<StrongStorage> slots,
                                           const PyRef& dry_run) {
  py::object answer =
      callbacks.attr("before_run")(to_python(plan.source->object), list_of(plan.numbers),
                                   trace_of(flush), list_of(slots), to_python(dry_run));
  return answer.is_none() ? nullptr : read_template(answer);
}

CaptureQuery capture_query(c10::Device device) {
  return reinterpret_cast<CaptureQuery>(callbacks.attr("capture_query")(device).cast<uintptr_t>());
}

void skip_trace(const PyRef& dry_run, Flush& flush, c10::SmallVectorImpl<StrongStorage>& slots) {
  py::list storages = list_of(slots);
  to_python(dry_run).attr("skip_trace")(trace_of(flush), storages);
  for (size_t at = 0; at < slots.size(); ++at) slots[at] = read_storage(storages[at]);
}

Stack skip_op(const Scope& scope, const OpTraits& traits, const c10::FunctionSchema& schema,
              Arguments values) {
  Positions all(values.size());
  std::iota(all.begin(), all.end(), 0);
  auto [args, kwargs] = split_arguments(schema, values, all);
  py::object returned = to_python(scope.dry_run)
                            .attr("skip_op")(to_python(traits.func), args, kwargs, scope.is_pause);
  const auto& declared = schema.returns();
  Stack results;
  for (size_t at = 0; at < declared.size(); ++at) {
    py::object value = declared.size() == 1 ? returned : py::object(returned[py::int_(at)]);
    results.push_back(torch::jit::toIValue(value, declared[at].real_type(), std::nullopt));
  }
  return results;
}

at::Tensor value_of(const PyRef& dry_run, const at::Tensor& tensor) {
  return to_python(dry_run).attr("value_of")(tensor).cast<at::Tensor>();
}

void note_allocation(const PyRef& dry_run, const at::Tensor& tensor) {
  if (kind_of(tensor) == TensorKind::Plain && !tensor.is_meta())
    to_python(dry_run).attr("note_allocation")(to_python(share(storage_of(tensor))));
}

Stack split_draw(const OpTraits& traits, const c10::FunctionSchema& schema, Arguments values,
                 int64_t options) {
  py::gil_scoped_acquire gil;
  py::dict named;
  for (size_t at = 0; at < values.size(); ++at)
    named[py::str(schema.arguments()[at].name())] = to_python(schema.arguments()[at], values[at]);
  Stack results;
  for (py::handle result : callbacks.attr("split_draw")(to_python(traits.func), named, options))
    results.emplace_back(result.cast<at::Tensor>());
  return results;
}

void run_kernel(const PythonLauncher& kernel, const KernelStep& step, const PlanInputs& inputs) {
  py::gil_scoped_acquire gil;
  py::list storages, numbers, scalars;
  for (size_t buffer : step.buffers) storages.append(to_python(inputs.buffers[buffer]));
  for (const KernelParameter& number : step.numbers)
    numbers.append(to_python(inputs.numbers[number.source]));
  for (const KernelParameter& scalar : step.scalars)
    scalars.append(to_python(scalar.of(inputs.scalars[scalar.source])));
  try {
    to_python(kernel.function)(storages, numbers, scalars, to_python(inputs.numbers[step.grid]));
  } catch (const py::error_already_set& error) {
    // A failure keeps its cause, whose traceback would keep the kernel's storages alive.
    py::object cause = error.value().attr("with_traceback")(py::none());
    py::set_error(error.type(), cause);
    throw py::error_already_set();
  }
}

void raise(const Failure& failure) {
  py::gil_scoped_acquire gil;
  py::object error = callbacks.attr("error_for")(
      to_python(failure.cause), to_python(failure.op_name), to_python(failure.line));
  py::set_error(py::type::handle_of(error), error);
  throw py::error_already_set();
}

}  // namespace python
}  // namespace ruda
