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

using torch::jit::toPyObject;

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
    Traits traits;
    py::object func;
    std::string text;
    int kind;
    unpack(call("traits", name.name, name.overload_name), func, kind, text, traits.written,
           traits.scalar, traits.fusible, traits.shaped_by_scalars);
    std::tie(traits.func, traits.kind, traits.name) =
        std::tuple(hold(func), Kind(kind), intern(text));
    return traits;
  }

  Verdict judge(const Traits& traits, const c10::FunctionSchema& schema, const Call& call_,
                c10::ArrayRef<c10::IValue> values, int64_t options) const {
    py::dict given;
    for (size_t at : call_.given)
      given[py::int_(at)] = argument(schema.arguments()[at], values[at]);
    py::object answer = call("judge", object_of(traits.func), given, options);
    if (py::isinstance<py::str>(answer)) return {nullptr, intern(answer.cast<std::string>())};

    auto op = std::make_shared<Op>();
    py::object object, layouts;
    size_t scalars;
    unpack(answer, object, op->id, op->device, layouts, op->operands, scalars, op->written,
           op->outputs, op->undefined, op->checked, op->elementwise, op->urgent,
           op->snapshot_bytes);
    op->object = hold(object);
    op->name = traits.name;
    op->allocator = at::empty({0}, at::TensorOptions(op->device)).storage().allocator();
    for (py::handle given : layouts) {
      Layout& layout = op->layouts.emplace_back();
      unpack(given, layout.shape, layout.strides, layout.dtype, layout.span);
    }
    TORCH_INTERNAL_ASSERT(op->operands == call_.operands.size() && scalars == call_.scalars.size());
    return {op, nullptr};
  }

  // The slots of the items must have their numbers.
  py::object trace(c10::ArrayRef<Item*> items, c10::ArrayRef<int64_t> states) const {
    py::list entries;
    for (const Item* item : items) {
      py::list slots, scalars;
      for (const Slot* slot : item->slots) slots.append(slot->number);
      for (const c10::Scalar& scalar : item->scalars) scalars.append(toPyObject(scalar));
      std::vector<int64_t> offsets(item->offsets.begin(), item->offsets.end());
      entries.append(py::make_tuple(object_of(item->op->object), slots, offsets, scalars));
    }
    return call("trace", entries, states.vec());
  }

  // Also how many kernels had to be compiled.
  std::pair<std::shared_ptr<Plan>, int64_t> plan(const py::object& trace) const {
    auto plan = std::make_shared<Plan>();
    py::object object, launches;
    int64_t compiled;
    unpack(call("plan", trace), object, compiled, plan->provisional, plan->direct, launches,
           plan->kernels, plan->allocations, plan->moves, plan->carried, plan->unused,
           plan->numbers, plan->program, plan->inputs, plan->places);
    plan->trace = hold(trace);
    plan->object = hold(object);
    for (py::handle bound : launches) {
      Launch& step = plan->launches.emplace_back();
      unpack(bound, step.function, step.context, step.grid, step.threads, step.shared_bytes,
             step.parameter_bytes, step.buffers, step.numbers, step.scalars);
    }
    return {plan, compiled};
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
    return toPyObject(value);
  }

  Held host_;
};

}  // namespace ruda
