// The recorder's place under PyTorch's dispatcher.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/stack.h>

#include "passage.h"

namespace ruda {

using torch::jit::Stack;

// Never destroyed, and the hooks are never removed: another thread may be inside one.
inline Recorder* recorder;
inline std::atomic<int64_t> registrations = 0;

// A hook costs most ops a trip through boxed arguments. So after this many calls outside any
// context it tells the dispatcher to pass it by, until the next context opens. Unlike removing it,
// that is safe while other threads dispatch: they take either way, and both lead to the kernel.
constexpr int kCallsBeforeResting = 64;
inline std::mutex resting_lock;
inline auto* resting = new std::vector<c10::OperatorHandle>();

inline void set_resting(const c10::OperatorHandle& op, bool rests) {
  op.operatorDef_->op.dispatchKeyExtractor_.setOperatorHasFallthroughForKey(
      c10::DispatchKey::BackendSelect, rests);
}

[[gnu::noinline]] inline void rest(const c10::OperatorHandle& op) {
  // A handle to an op of another library could outlive the op.
  if (!op.operator_name().name.starts_with("aten::")) return;
  std::unique_lock guard(resting_lock, std::try_to_lock);
  if (!guard || recorder->active) return;
  set_resting(op, true);
  resting->push_back(op);
}

inline void activate() {
  std::lock_guard guard(resting_lock);
  recorder->active = true;
  for (const c10::OperatorHandle& op : std::exchange(*resting, {})) set_resting(op, false);
}

// Arguments as the dispatcher boxes them, but without references to the tensors: PyTorch takes the
// interpreter's lock for a tensor's second reference, and again to drop it.
class Borrowed {
 public:
  ~Borrowed() {
    for (c10::IValue& value : values_)
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
  }

  template <typename... Args>
  Arguments box(const Args&... args) {
    (add(args), ...);
    return values_;
  }

 private:
  template <typename T>
  [[gnu::noinline]] void add(const T& value) {
    if constexpr (std::is_same_v<T, at::Tensor>)
      values_.emplace_back(c10::MaybeOwnedTraits<at::Tensor>::createBorrow(value));
    else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>)
      value ? add(*value) : add(std::nullopt);
    else
      values_.emplace_back(value);
  }

  c10::SmallVector<c10::IValue, 8> values_;
};

inline void hand_back(const c10::FunctionSchema& schema, Results& results, Stack& stack) {
  auto& tensors = results.made;
  if (tensors.empty())
    for (const at::Tensor* tensor : results.written) tensors.push_back(*tensor);
  torch::jit::drop(stack, schema.arguments().size());
  if (schema.returns().empty()) {
    // Autograd leaves it to the kernel of such an op to count its writes.
    for (at::Tensor& tensor : tensors)
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  } else if (schema.returns()[0].type()->kind() == c10::TypeKind::ListType) {
    stack.emplace_back(c10::List<at::Tensor>(c10::ArrayRef<at::Tensor>(tensors)));
  } else {
    for (at::Tensor& tensor : tensors) stack.emplace_back(std::move(tensor));
    for (auto [at, number] : results.integers) torch::jit::peek(stack, at, tensors.size()) = number;
  }
}

// One for each op, at `BackendSelect`: every thread has that key, and it comes after autograd,
// autocast and modes, so what arrives is what would have reached a kernel.
class Hook final : public c10::OperatorKernel {
 public:
  Hook(c10::OperatorHandle op, std::optional<c10::SafeKernelFunction> previous)
      : op_(op), previous_(std::move(previous)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto run = [&] {
      previous_ ? previous_->callBoxed(op, keys, stack) : op.redispatchBoxed(keys & kAfter, stack);
    };
    const Traits* traits = watched(op);
    if (!traits) return run();
    Passage passage(*recorder, *traits);
    size_t at = 0;
    Arguments values = torch::jit::last(*stack, traits->written.size());
    for (const c10::IValue& value : values) show(passage, at++, value);
    if (!passage.begin(op, [&] { return values; }))
      return hand_back(op.schema(), passage.results, *stack);
    run();
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size()))
      for_each_tensor(value, [&](const at::Tensor& tensor) { passage.result(tensor); });
    passage.end();
  }

  // An op with this signature is spared the boxed way, which takes a microsecond.
  template <typename Result, typename... Args>
  void offer(Result (*)(Args...), c10::KernelFunction& kernel) {
    const auto& entry = op_.operatorDef_->op;
    const auto& own = entry.sym_cpp_signature_ ? entry.sym_cpp_signature_ : entry.cpp_signature_;
    if (!own || !(own->signature == c10::impl::CppSignature::make<Result(Args...)>())) return;
    (entry.sym_cpp_signature_ ? kernel.sym_unboxed_kernel_func_ : kernel.unboxed_kernel_func_) =
        reinterpret_cast<void*>(&unboxed<Result, Args...>);
  }

 private:
  static constexpr c10::DispatchKeySet kAfter{c10::DispatchKeySet::FULL_AFTER,
                                              c10::DispatchKey::BackendSelect};

  template <typename T>
  static void show(Passage& passage, size_t at, const T& value) {
    if constexpr (std::is_same_v<T, std::optional<c10::Device>>) {
      if (value) passage.argument(*value);
    } else if constexpr (std::is_same_v<T, c10::IValue>) {
      if (value.isDevice()) passage.argument(value.toDevice());
    }
    for_each_tensor(value, [&](const at::Tensor& tensor) { passage.argument(at, tensor); });
  }

  template <typename Result, typename... Args>
  [[gnu::hot]] static Result unboxed(c10::OperatorKernel* self, c10::DispatchKeySet keys,
                                     Args... args) {
    Hook& hook = *static_cast<Hook*>(self);
    auto run = [&]() -> Result {
      const c10::KernelFunction& next = hook.previous_
                                            ? hook.previous_->kernel_
                                            : hook.op_.operatorDef_->op.lookup(keys & kAfter);
      return next.call<Result, Args...>(hook.op_, hook.previous_ ? keys : keys & kAfter, args...);
    };
    const Traits* traits = hook.watched(hook.op_);
    if (!traits) return run();
    Passage passage(*recorder, *traits);
    size_t at = 0;
    (show(passage, at++, args), ...);
    if (Borrowed borrowed; !passage.begin(hook.op_, [&] { return borrowed.box(args...); })) {
      auto& made = passage.results.made;
      if constexpr (std::is_reference_v<Result>)
        return std::get<0>(std::tie(args...));
      else if constexpr (std::is_same_v<Result, at::Tensor>)
        return std::move(made[0]);
      else
        return {std::move(made[0]), std::move(made[1]), std::move(made[2])};
    }
    Result result = run();
    for_each_tensor(result, [&](const at::Tensor& tensor) { passage.result(tensor); });
    passage.end();
    return result;
  }

  // Null if this call goes straight on to its kernel.
  EVERY_OP const Traits* watched(const c10::OperatorHandle& op) {
    if (!recorder->active.load(std::memory_order_relaxed)) {
      if (!previous_ && ++idle_calls_ % kCallsBeforeResting == 0) rest(op);
      return nullptr;
    }
    // A kernel's worker threads are inside it too.
    if (inside || at::in_parallel_region()) return nullptr;
    const Traits* traits = traits_.load(std::memory_order_acquire);
    // An op of a library that was unloaded may come back with another schema.
    if (!traits || (&op != &op_ && traits->written.size() != op.schema().arguments().size())) {
      recorder->host.slowly(
          [&] { traits = new Traits(recorder->host.traits(op.operator_name())); });
      traits_.store(traits, std::memory_order_release);
    }
    return traits->kind == Kind::Free || traits->kind == Kind::Composite ? nullptr : traits;
  }

  std::atomic<const Traits*> traits_ = nullptr;
  std::atomic<unsigned> idle_calls_ = 0;
  c10::OperatorHandle op_;
  std::optional<c10::SafeKernelFunction> previous_;
};

// The signatures of most calls: elementwise ops, products, copies, sums, lookups and layer norm.
// None may have a list of tensors.
using at::Tensor;
using std::optional;
using In = const Tensor&;
using Maybe = const optional<Tensor>&;
using Number = const c10::Scalar&;
using Type = optional<c10::ScalarType>;
using Format = optional<c10::MemoryFormat>;
constexpr std::tuple<
    Tensor (*)(In), Tensor (*)(In, In), Tensor (*)(In, Number), Tensor (*)(In, In, Number),
    Tensor (*)(In, std::string_view), Tensor (*)(In, In, In, Number, Number),
    Tensor& (*)(Tensor&, In), Tensor& (*)(Tensor&, Number), Tensor& (*)(Tensor&, In, bool),
    Tensor& (*)(Tensor&, In, Number), Tensor (*)(In, int64_t, In), Tensor (*)(In, Format),
    Tensor (*)(In, at::OptionalIntArrayRef, bool, Type),
    Tensor (*)(In, c10::SymIntArrayRef, c10::IntArrayRef),
    Tensor (*)(In, In, c10::SymInt, bool, bool),
    Tensor (*)(In, Type, optional<c10::Layout>, optional<c10::Device>, optional<bool>, bool,
               Format),
    std::tuple<Tensor, Tensor, Tensor> (*)(In, c10::SymIntArrayRef, Maybe, Maybe, double)>
    kCommon;

struct Counter final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override { ++registrations; }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// False if there is no such op yet. Views get no hook.
inline bool hook(const std::string& name, const std::string& overload) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findSchema({name, overload});
  if (!op) return false;
  const auto& returns = op->schema().returns();
  if (name.starts_with("aten::") && !op->schema().is_mutable() && !returns.empty() &&
      returns[0].alias_info())
    return true;
  std::optional<c10::SafeKernelFunction> previous;
  if (op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
    previous = op->getComputedKernelForDispatchKey(c10::DispatchKey::BackendSelect);
  Silence silence;  // PyTorch warns of a kernel that is overridden
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto* own = new Hook(*op, previous);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::unique_ptr<Hook>(own));
  if (name.starts_with("aten::"))
    std::apply([&](auto... signature) { (own->offer(signature, kernel), ...); }, kCommon);
  new c10::RegistrationHandleRAII(
      dispatcher.registerImpl(op->operator_name(), c10::DispatchKey::BackendSelect,
                              std::move(kernel), std::nullopt, nullptr, "ruda_fusion"));
  return true;
}

}  // namespace ruda
