// The engine's place under PyTorch's dispatcher: one hook for each operator.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/stack.h>

#include "intercepted_op.h"

namespace ruda {

// A hook costs most ops a trip through boxed arguments. So after this many calls outside any
// context it tells the dispatcher to bypass it, until the next context opens. Unlike removing it,
// that is safe while other threads dispatch: they take either way, and both lead to the kernel.
constexpr int kCallsBeforeBypass = 64;
inline std::mutex bypass_lock;
inline auto& bypassed = *new std::vector<c10::OperatorHandle>();

[[gnu::noinline]] inline void bypass_hook(const c10::OperatorHandle& op) {
  // A handle to an op of another library could outlive the op.
  if (!op.operator_name().name.starts_with("aten::")) return;
  std::unique_lock guard(bypass_lock, std::try_to_lock);
  if (!guard || engine::is_active) return;
  torch_private::set_fallthrough(op, c10::DispatchKey::BackendSelect, true);
  bypassed.push_back(op);
}

inline void activate_hooks() {
  std::lock_guard guard(bypass_lock);
  engine::is_active = true;
  for (const c10::OperatorHandle& op : std::exchange(bypassed, {}))
    torch_private::set_fallthrough(op, c10::DispatchKey::BackendSelect, false);
}

// Arguments as the dispatcher boxes them, but without references to the tensors. PyTorch takes the
// GIL for a tensor's second reference, and again to drop it.
class BorrowedArguments {
 public:
  ~BorrowedArguments() {
    for (c10::IValue& value : values_)
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
  }

  template <typename... Args>
  Arguments box(const Args&... args) {
    if (values_.empty()) (add(args), ...);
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

// Brings the results of a recorded op into the form that its schema declares.
inline void shape_as_declared(const c10::FunctionSchema& schema, OpResults& results) {
  auto& values = results.values;
  if (schema.returns().empty()) {
    // Autograd leaves it to the kernel of such an op to count its writes.
    for (const at::Tensor* tensor : results.written)
      if (!tensor->is_inference()) tensor->unsafeGetTensorImpl()->bump_version();
    return;
  }
  if (values.empty())
    for (const at::Tensor* tensor : results.written) values.emplace_back(*tensor);
  if (schema.returns()[0].type()->kind() != c10::TypeKind::ListType) return;
  c10::List<at::Tensor> list;
  for (c10::IValue& value : values) list.push_back(std::move(value).toTensor());
  values.clear();
  values.emplace_back(std::move(list));
}

// A hook is the operator's kernel for the key `BackendSelect`. Every thread has that key, and it
// comes after autograd, autocast and modes, so what arrives is what would have reached a kernel.
// Hooks are never removed, since another thread may be inside one.
class Hook final : public c10::OperatorKernel {
 public:
  Hook(c10::OperatorHandle op, std::optional<c10::SafeKernelFunction> previous)
      : op_(op), previous_(std::move(previous)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto run = [&] {
      previous_ ? previous_->callBoxed(op, keys, stack) : op.redispatchBoxed(keys & kAfter, stack);
    };
    const OpTraits* traits = traits_if_intercepted(op);
    if (!traits) return run();
    if (traits->kind == OpKind::Allocates) return run(), tell_dry_run(stack->back().toTensor());
    InterceptedOp intercepted(*traits);
    size_t at = 0;
    Arguments values = torch::jit::last(*stack, traits->is_written.size());
    for (const c10::IValue& value : values) show(intercepted, at++, value);
    auto next = intercepted.begin(op, [&] { return values; });
    if (next != InterceptedOp::RunKernel) {
      if (next == InterceptedOp::ReturnRecorded)
        shape_as_declared(op.schema(), intercepted.results);
      torch::jit::drop(*stack, values.size());
      for (c10::IValue& value : intercepted.results.values) stack->push_back(std::move(value));
      return;
    }
    run();
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size()))
      for_each_tensor(value, [&](const at::Tensor& tensor) { intercepted.result(tensor); });
    intercepted.finish();
  }

  // If the op has this C++ signature, it is spared the boxed way, which takes a microsecond.
  template <typename Result, typename... Args>
  void offer_unboxed(Result (*)(Args...), c10::KernelFunction& kernel) {
    torch_private::offer_unboxed(op_, c10::impl::CppSignature::make<Result(Args...)>(),
                                 reinterpret_cast<void*>(&unboxed<Result, Args...>), kernel);
  }

  void forget_traits() { traits_ = nullptr; }

 private:
  static constexpr c10::DispatchKeySet kAfter{c10::DispatchKeySet::FULL_AFTER,
                                              c10::DispatchKey::BackendSelect};

  template <typename T>
  static void show(InterceptedOp& intercepted, size_t at, const T& value) {
    if constexpr (std::is_same_v<T, std::optional<c10::Device>>) {
      if (value) intercepted.argument(*value);
    } else if constexpr (std::is_same_v<T, c10::IValue>) {
      if (value.isDevice()) intercepted.argument(value.toDevice());
    }
    for_each_tensor(value, [&](const at::Tensor& tensor) { intercepted.argument(at, tensor); });
  }

  [[gnu::noinline]] static at::Tensor take_tensor(InterceptedOp& intercepted, size_t at) {
    return std::move(intercepted.results.values[at]).toTensor();
  }

  template <typename Result, typename... Args>
  [[gnu::hot]] static Result unboxed(c10::OperatorKernel* self, c10::DispatchKeySet keys,
                                     Args... args) {
    Hook& hook = *static_cast<Hook*>(self);
    auto run = [&]() -> Result {
      if (!hook.previous_) keys = keys & kAfter;
      const c10::KernelFunction& next = hook.previous_ ? torch_private::kernel_in(*hook.previous_)
                                                       : torch_private::kernel_for(hook.op_, keys);
      return next.call<Result, Args...>(hook.op_, keys, args...);
    };
    const OpTraits* traits = hook.traits_if_intercepted(hook.op_);
    if (!traits) return run();
    InterceptedOp op(*traits);
    size_t at = 0;
    (show(op, at++, args), ...);
    if (BorrowedArguments borrowed;
        op.begin(hook.op_, [&] { return borrowed.box(args...); }) != InterceptedOp::RunKernel) {
      if constexpr (std::is_reference_v<Result>)
        return std::get<0>(std::tie(args...));
      else if constexpr (std::is_same_v<Result, at::Tensor>)
        return take_tensor(op, 0);
      else
        return {take_tensor(op, 0), take_tensor(op, 1), take_tensor(op, 2)};
    }
    Result result = [&]() -> Result {
      if constexpr (std::is_same_v<Result, at::Tensor>) {
        if (!op.only_copies_blocks) return run();
        if (at::Tensor copy = copy_blocks(args...); copy.defined()) return copy;
      }
      return run();
    }();
    for_each_tensor(result, [&](const at::Tensor& tensor) { op.result(tensor); });
    op.finish();
    return result;
  }

  // Null if this call goes straight on to its kernel.
  EVERY_OP const OpTraits* traits_if_intercepted(const c10::OperatorHandle& op) {
    if (!engine::is_active.load(std::memory_order_relaxed)) {
      if (!previous_ && ++idle_calls_ % kCallsBeforeBypass == 0) bypass_hook(op);
      return nullptr;
    }
    // A kernel's worker threads are inside it too.
    if (passing_through || at::in_parallel_region()) return nullptr;
    const OpTraits* traits = traits_.load(std::memory_order_acquire);
    if (!traits) traits = ask_for_traits(op);
    return traits->kind == OpKind::Free || traits->kind == OpKind::Composite ? nullptr : traits;
  }

  RARELY const OpTraits* ask_for_traits(const c10::OperatorHandle& op) {
    const OpTraits* traits;
    call_python([&] { traits = new OpTraits(python::traits_of(op.operator_name())); });
    traits_.store(traits, std::memory_order_release);
    return traits;
  }

  // A dry run must know which storages are its own, since it may write to no others.
  RARELY static void tell_dry_run(const at::Tensor& allocated) {
    if (PyRef dry_run = engine::current_dry_run())
      call_python([&] { python::note_allocation(dry_run, allocated); });
  }

  std::atomic<const OpTraits*> traits_ = nullptr;
  std::atomic<unsigned> idle_calls_ = 0;
  c10::OperatorHandle op_;
  // The kernel that the op had for this key, as factories do.
  std::optional<c10::SafeKernelFunction> previous_;
};

// The C++ signatures of most calls: elementwise ops, products, copies, cats, sums, lookups and
// layer norm. `for_each_tensor` must know every type in them that holds tensors.
namespace common {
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
    Tensor (*)(const at::ITensorListRef&, int64_t),
    Tensor (*)(In, c10::SymIntArrayRef, c10::IntArrayRef),
    Tensor (*)(In, In, c10::SymInt, bool, bool),
    Tensor (*)(In, Type, optional<c10::Layout>, optional<c10::Device>, optional<bool>, bool,
               Format),
    std::tuple<Tensor, Tensor, Tensor> (*)(In, c10::SymIntArrayRef, Maybe, Maybe, double)>
    kSignatures;
}  // namespace common

// The hooks of other libraries' ops. Such an op can be defined again, as in a notebook.
inline std::mutex foreign_hooks_lock;
inline auto& foreign_hooks = *new std::unordered_multimap<c10::OperatorName, Hook*>();

// A hook keeps the dispatcher's entry alive, so the next definition would inherit its caches.
inline void forget_definition(const c10::OperatorHandle& op) {
  std::lock_guard guard(foreign_hooks_lock);
  for (auto [at, end] = foreign_hooks.equal_range(op.operator_name()); at != end; ++at) {
    at->second->forget_traits();
    torch_private::forget_python_op(op);
  }
}

inline bool is_view(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && !schema.returns().empty() && schema.returns()[0].alias_info();
}

inline void install_hook_at(const c10::OperatorHandle& op, c10::DispatchKey key, bool is_aten) {
  std::optional<c10::SafeKernelFunction> previous;
  if (key != c10::DispatchKey::BackendSelect || op.hasKernelForDispatchKey(key))
    previous = op.getComputedKernelForDispatchKey(key);
  // PyTorch would warn of the kernel that this overrides.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto* hook = new Hook(op, previous);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::unique_ptr<Hook>(hook));
  if (is_aten) {
    std::apply([&](auto... signature) { (hook->offer_unboxed(signature, kernel), ...); },
               common::kSignatures);
  } else {
    std::lock_guard guard(foreign_hooks_lock);
    foreign_hooks.emplace(op.operator_name(), hook);
  }
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "ruda_fusion"));
}

bool engine::install_hook(const std::string& name, const std::string& overload, bool is_composite) {
  auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op) return false;
  bool is_aten = name.starts_with("aten::");
  if (is_aten && is_view(op->schema())) return true;
  install_hook_at(*op, c10::DispatchKey::BackendSelect, is_aten);
  if (is_composite) {
    for (auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA})
      install_hook_at(*op, key, is_aten);
  }
  return true;
}

}  // namespace ruda
