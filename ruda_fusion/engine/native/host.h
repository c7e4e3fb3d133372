// The questions that go to Python, in host.py, and their answers as C++ data.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/DynamicTypes.h>

#include "pending.h"

// Its header would double the time of the build.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue value);
TORCH_PYTHON_API c10::IValue toIValue(py::handle, const c10::TypePtr&, std::optional<int32_t>);
}  // namespace torch::jit

namespace ruda {

// This thread may call Python, and no signal handler or finalizer will run meanwhile.
inline thread_local bool uninterrupted = false;

using torch::jit::toPyObject;

class Host {
 public:
  explicit Host(py::object host) : host_(hold(std::move(host))) {}

  // Runs `work`, which may call the methods below. Before and after it, any Python code may run
  // and issue ops, so the caller's state must be whole, and is to be looked at again.
  template <typename Work>
  [[gnu::cold, gnu::noinline]] void slowly(Work&& work) const {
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
           traits.scalar, traits.size, traits.fusible, traits.shaped_by_scalars, traits.overwrites);
    std::tie(traits.func, traits.kind, traits.name) =
        std::tuple(hold(func), Kind(kind), intern(text));
    return traits;
  }

  // If there is a `resizer`, it may get a program that gives the op's figures for other sizes.
  Verdict judge(const Traits& traits, const c10::FunctionSchema& schema, const Call& call_,
                c10::ArrayRef<c10::IValue> values, int64_t options, Program* resizer) const {
    py::dict given;
    for (size_t at : call_.given)
      given[py::int_(at)] = argument(schema.arguments()[at], values[at]);
    py::object answer = call("judge", object_of(traits.func), given, options,
                             resizer ? list(call_.sizes) : std::vector<int64_t>());
    if (py::isinstance<py::str>(answer)) return {nullptr, intern(answer.cast<std::string>())};

    auto op = std::make_shared<Op>();
    py::object object;
    std::vector<int64_t> figures;
    std::vector<std::pair<size_t, c10::ScalarType>> kinds;
    Program unwanted;
    unpack(answer, object, figures, resizer ? *resizer : unwanted, op->family, op->device, kinds,
           op->sizes, op->operands, op->scalars, op->written, op->outputs, op->undefined,
           op->checked, op->elementwise, op->counts_writes, op->library, op->unpacked,
           op->integers);
    op->object = hold(object);
    op->name = traits.name;
    op->allocator = at::empty({0}, at::TensorOptions(op->device)).storage().allocator();
    for (auto [rank, dtype] : kinds) op->layouts.push_back({rank, dtype});
    op->resize(figures);
    TORCH_INTERNAL_ASSERT(op->operands == call_.operands.size() &&
                          op->scalars == call_.scalars.size());
    return {op, nullptr};
  }

  py::object trace(const Flush& flush) const {
    py::list ops, scalars, lines;
    for (const auto& op : flush.ops) {
      if (op->stand_in) op->object = hold(call("resize", object_of(op->object), op->numbers));
      op->stand_in = false;
      ops.append(py::make_tuple(object_of(op->object), op->scalars));
    }
    for (const c10::Scalar& scalar : flush.scalars) scalars.append(toPyObject(scalar));
    for (const Held& line : flush.lines) lines.append(object_of(line));
    return call("trace", ops, list(flush.slots), list(flush.offsets), scalars, list(flush.states),
                lines);
  }

  Held line() const {
    Held found;
    slowly([&] { found = hold(call("line")); });
    return found;
  }

  Plan plan(Flush& flush) const {
    auto steps = std::make_shared<Template>();
    py::object object, launches, calls;
    std::vector<int64_t> numbers;
    Addresses driver;
    unpack(call("plan", trace(flush)), object, numbers, flush.compiled, steps->program,
           steps->provisional, steps->direct, driver, launches, steps->kernels, steps->allocations,
           steps->moves, steps->carried, steps->unused, steps->called, calls);
    steps->object = hold(object);
    steps->driver = std::bit_cast<Driver>(driver);
    for (py::handle bound : launches) {
      Launch& step = steps->launches.emplace_back();
      unpack(bound, step.function, step.context, step.grid, step.threads, step.shared_bytes,
             step.parameter_bytes, step.buffers, step.numbers, step.scalars, step.name);
    }
    for (py::handle bound : calls) steps->calls.push_back(invocation(bound));
    return {steps, Numbers(numbers)};
  }

  // Also loads the driver, which only a process that uses CUDA has.
  RawStream raw_stream(c10::Device device) const {
    auto [handle, driver] = call("stream", device.index()).cast<std::pair<size_t, Addresses>>();
    return {reinterpret_cast<void*>(handle), std::bit_cast<Driver>(driver)};
  }

  static std::vector<int64_t> list(const Numbers& numbers) {
    return {numbers.begin(), numbers.end()};
  }

  static py::list list(c10::ArrayRef<Strong> buffers) {
    py::list storages;
    for (const Strong& storage : buffers)
      storages.append(storage ? py::cast(c10::Storage(storage)) : py::none());
    return storages;
  }

 private:
  static Invocation invocation(py::handle bound) {
    std::string name, overload;
    py::dict constants;
    unpack(bound, name, overload, constants);
    Invocation step{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())};
    unpack(bound, name, overload, constants, step.operands, step.result, step.after, step.frees);
    const auto& declared = step.op.schema().arguments();
    step.arguments.resize(declared.size());
    for (auto [key, value] : constants) {
      size_t at = key.cast<size_t>();
      step.arguments[at] = torch::jit::toIValue(value, declared[at].real_type(), declared[at].N());
    }
    return step;
  }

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
