// The questions that go to Python, in host.py, and their answers as C++ data.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/DynamicTypes.h>

#include "pending.h"

// Its header would double the time of the build.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);
}

namespace ruda {

// Ops that this thread issues go straight to their kernels: it is inside one, or inside us.
inline thread_local bool inside = false;
// This thread may call Python, and no signal handler or finalizer will run meanwhile.
inline thread_local bool uninterrupted = false;

inline py::object python_number(const c10::Scalar& number) {
  return torch::jit::toPyObject(number);
}

class Host {
 public:
  explicit Host(py::object host) : host_(hold(std::move(host))) {}

  // Runs `work`, which may call the methods below. Before and after it, any Python code may run
  // and issue ops, so the caller's state must be whole, and is to be looked at again.
  template <typename Work>
  void slowly(Work&& work) const {
    if (uninterrupted) return static_cast<void>(work());
    py::gil_scoped_acquire gil;
    call("uninterrupted", py::cpp_function([&] {
           Raised quiet(uninterrupted), unseen(inside);
           work();
         }));
  }

  template <typename... Args>
  py::object call(const char* method, Args&&... args) const {
    return object_of(host_).attr(method)(std::forward<Args>(args)...);
  }

  Traits traits(const c10::OperatorName& name) const {
    py::object answer = call("traits", name.name, name.overload_name);
    return {static_cast<Kind>(answer.attr("kind").cast<int>()),
            intern(answer.attr("name").cast<std::string>()),
            hold(answer.attr("func")),
            answer.attr("written").cast<std::vector<bool>>(),
            answer.attr("scalar").cast<std::vector<bool>>(),
            answer.attr("fusible").cast<bool>(),
            answer.attr("shaped_by_scalars").cast<bool>()};
  }

  Verdict judge(const Traits& traits, const c10::FunctionSchema& schema, const Call& call_,
                c10::ArrayRef<c10::IValue> values, int64_t options) const {
    py::dict given;
    for (size_t at : call_.given)
      given[py::int_(at)] = argument(schema.arguments()[at], values[at]);
    py::object answer = call("judge", object_of(traits.func), given, options);
    if (py::isinstance<py::str>(answer)) return {nullptr, intern(answer.cast<std::string>())};

    auto op = std::make_shared<Op>();
    py::object object = answer.attr("op");
    op->id = object.attr("id").cast<int64_t>();
    op->object = hold(object);
    op->name = traits.name;
    op->device = object.attr("form").attr("device").cast<c10::Device>();
    op->allocator = at::empty({0}, at::TensorOptions(op->device)).storage().allocator();
    for (py::handle layout : object.attr("layouts")) {
      op->layouts.push_back({layout.attr("shape").cast<std::vector<int64_t>>(),
                             layout.attr("strides").cast<std::vector<int64_t>>(),
                             layout.attr("dtype").cast<c10::ScalarType>(),
                             layout.attr("span").cast<int64_t>()});
    }
    op->operands = py::len(object.attr("operands"));
    op->written = object.attr("written").cast<std::vector<size_t>>();
    op->outputs = object.attr("outputs").cast<std::vector<size_t>>();
    op->elementwise = object.attr("elementwise").cast<bool>();
    op->checked = answer.attr("checked").cast<std::vector<size_t>>();
    op->urgent = answer.attr("urgent").cast<bool>();
    op->snapshot_bytes = answer.attr("snapshot_bytes").cast<int64_t>();
    TORCH_INTERNAL_ASSERT(op->operands == call_.operands.size() &&
                          answer.attr("scalars").cast<size_t>() == call_.scalars.size());
    return {op, nullptr};
  }

  // The slots of the items must have their numbers.
  py::object trace(c10::ArrayRef<Item*> items, c10::ArrayRef<int64_t> states) const {
    py::list entries;
    for (const Item* item : items) {
      py::list slots, scalars;
      for (const Slot* slot : item->slots) slots.append(slot->number);
      for (const c10::Scalar& scalar : item->scalars) scalars.append(python_number(scalar));
      std::vector<int64_t> offsets(item->offsets.begin(), item->offsets.end());
      entries.append(py::make_tuple(object_of(item->op->object), slots, offsets, scalars));
    }
    return call("trace", entries, states.vec());
  }

  // Also how many kernels had to be compiled.
  std::pair<std::shared_ptr<Plan>, int64_t> plan(const py::object& trace) const {
    py::object answer = call("plan", trace);
    auto plan = std::make_shared<Plan>();
    plan->trace = hold(trace);
    plan->object = hold(answer.attr("plan"));
    plan->direct = !answer.attr("launches").is_none();
    plan->allocations = answer.attr("plan")
                            .attr("template")
                            .attr("allocations")
                            .cast<std::vector<std::pair<size_t, size_t>>>();
    plan->numbers = answer.attr("plan").attr("numbers").cast<std::vector<int64_t>>();
    std::tie(plan->program, plan->inputs, plan->places) =
        answer.attr("refill")
            .cast<std::tuple<Program, std::vector<int64_t>, std::vector<size_t>>>();
    plan->kernels = answer.attr("kernels").cast<int64_t>();
    plan->carried = answer.attr("carried").cast<std::vector<bool>>();
    plan->unused = answer.attr("unused").cast<std::vector<bool>>();
    for (py::handle bound : plan->direct ? answer.attr("launches").cast<py::list>() : py::list())
      plan->launches.push_back(launch_from(bound));
    return {plan, answer.attr("new_kernels").cast<int64_t>()};
  }

  // Also loads the driver, which only a process that uses CUDA has.
  void* raw_stream(c10::Device device) const {
    auto [stream, entries] =
        call("stream", device.index()).cast<std::pair<size_t, std::vector<size_t>>>();
    TORCH_INTERNAL_ASSERT(entries.size() * sizeof(size_t) == sizeof driver);
    std::memcpy(&driver, entries.data(), sizeof driver);
    return reinterpret_cast<void*>(stream);
  }

 private:
  // The dispatcher passes these three kinds as plain integers.
  static py::object argument(const c10::Argument& declared, const c10::IValue& value) {
    c10::TypePtr type = declared.real_type();
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (value.isInt() && type->kind() == c10::TypeKind::ScalarTypeType)
      return py::cast(value.toScalarType());
    if (value.isInt() && type->kind() == c10::TypeKind::MemoryFormatType)
      return py::cast(value.toMemoryFormat());
    if (value.isInt() && type->kind() == c10::TypeKind::LayoutType)
      return py::reinterpret_borrow<py::object>(
          reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
    return torch::jit::toPyObject(value);
  }

  static Launch launch_from(py::handle bound) {
    return {reinterpret_cast<void*>(bound.attr("function").cast<size_t>()),
            reinterpret_cast<void*>(bound.attr("context").cast<size_t>()),
            bound.attr("grid").cast<size_t>(),
            bound.attr("threads").cast<unsigned>(),
            bound.attr("shared_bytes").cast<unsigned>(),
            bound.attr("parameter_bytes").cast<size_t>(),
            bound.attr("buffers").cast<std::vector<size_t>>(),
            bound.attr("numbers").cast<std::vector<Launch::Parameter>>(),
            bound.attr("scalars").cast<std::vector<Launch::Parameter>>()};
  }

  Held host_;
};

}  // namespace ruda
