// The native recorder's place under PyTorch's dispatcher, and its face to Python.
#include <ATen/Parallel.h>

#include <variant>

#include "passage.h"

namespace ruda {
namespace {

// Never destroyed, and the hooks are never removed: another thread may be inside one.
Recorder* recorder;
std::atomic<int64_t> registrations = 0;

// A hook costs most ops a trip through boxed arguments. So after this many calls outside any
// context it tells the dispatcher to pass it by, until the next context opens. Unlike removing it,
// that is safe while other threads dispatch: they take either way, and both lead to the kernel.
constexpr int kCallsBeforeResting = 64;
std::mutex resting_lock;
auto* resting = new std::vector<c10::OperatorHandle>();

void set_resting(const c10::OperatorHandle& op, bool rests) {
  op.operatorDef_->op.dispatchKeyExtractor_.setOperatorHasFallthroughForKey(
      c10::DispatchKey::BackendSelect, rests);
}

void rest(const c10::OperatorHandle& op) {
  // A handle to an op of another library could outlive the op.
  if (!op.operator_name().name.starts_with("aten::")) return;
  std::unique_lock guard(resting_lock, std::try_to_lock);
  if (!guard || recorder->active) return;
  set_resting(op, true);
  resting->push_back(op);
}

void activate() {
  std::lock_guard guard(resting_lock);
  recorder->active = true;
  for (const c10::OperatorHandle& op : std::exchange(*resting, {})) set_resting(op, false);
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
    bool leaves_cpu = false;
    for (const c10::IValue& value : torch::jit::last(*stack, traits->written.size())) {
      leaves_cpu |= value.isDevice() && !value.toDevice().is_cpu();
      for_each_tensor(value, [&](const at::Tensor& tensor) { passage.argument(at, tensor); });
      ++at;
    }
    if (!passage.begin(op, stack, leaves_cpu)) return;
    run();
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size()))
      for_each_tensor(value, [&](const at::Tensor& tensor) { passage.result(tensor); });
    passage.end();
  }

  // An op with this signature is boxed only to be recorded: that takes a microsecond.
  template <typename Result, typename... Args>
  void offer(Result (*)(Args...), c10::KernelFunction& kernel) {
    const auto& entry = op_.operatorDef_->op;
    const auto& own = entry.sym_cpp_signature_ ? entry.sym_cpp_signature_ : entry.cpp_signature_;
    if (!own || !(own->signature == c10::impl::CppSignature::make<Result(Args...)>())) return;
    boxed_ = kernel.boxed_kernel_func_;
    (entry.sym_cpp_signature_ ? kernel.sym_unboxed_kernel_func_ : kernel.unboxed_kernel_func_) =
        reinterpret_cast<void*>(&unboxed<Result, Args...>);
  }

 private:
  static constexpr c10::DispatchKeySet kAfter{c10::DispatchKeySet::FULL_AFTER,
                                              c10::DispatchKey::BackendSelect};

  template <typename Result, typename... Args>
  static Result unboxed(c10::OperatorKernel* self, c10::DispatchKeySet keys, Args... args) {
    Hook& hook = *static_cast<Hook*>(self);
    auto run = [&]() -> Result {
      const c10::KernelFunction& next = hook.op_.operatorDef_->op.lookup(keys & kAfter);
      return next.call<Result, Args...>(hook.op_, keys & kAfter, args...);
    };
    const Traits* traits = hook.watched(hook.op_);
    if (!traits) return run();
    Passage passage(*recorder, *traits);
    size_t at = 0;
    ((for_each_tensor(args, [&](const at::Tensor& tensor) { passage.argument(at, tensor); }), ++at),
     ...);
    if (!passage.begin(hook.op_, nullptr, false))
      return c10::impl::BoxedKernelWrapper<Result(Args...)>::call(hook.boxed_, hook.op_, keys,
                                                                  args...);
    Result result = run();
    for_each_tensor(result, [&](const at::Tensor& tensor) { passage.result(tensor); });
    passage.end();
    return result;
  }

  // Null if this call goes straight on to its kernel.
  [[gnu::noinline]] const Traits* watched(const c10::OperatorHandle& op) {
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
  c10::BoxedKernel boxed_;
  std::optional<c10::SafeKernelFunction> previous_;
};

// The signatures of most calls: elementwise ops, products, copies, lookups and layer norm.
using at::Tensor;
using In = const Tensor&;
using Maybe = const std::optional<Tensor>&;
using Number = const c10::Scalar&;
constexpr std::tuple<
    Tensor (*)(In), Tensor (*)(In, In), Tensor (*)(In, Number), Tensor (*)(In, In, Number),
    Tensor (*)(In, std::string_view), Tensor (*)(In, In, In, Number, Number),
    Tensor& (*)(Tensor&, In, bool), Tensor& (*)(Tensor&, In, Number), Tensor (*)(In, int64_t, In),
    Tensor (*)(In, In, c10::SymInt, bool, bool),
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
bool hook(const std::string& name, const std::string& overload) {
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
  if (!previous && name.starts_with("aten::"))
    std::apply([&](auto... signature) { (own->offer(signature, kernel), ...); }, kCommon);
  new c10::RegistrationHandleRAII(
      dispatcher.registerImpl(op->operator_name(), c10::DispatchKey::BackendSelect,
                              std::move(kernel), std::nullopt, nullptr, "ruda_fusion"));
  return true;
}

struct Locked {
  std::lock_guard<Lock> guard{recorder->flusher.lock};
};

// Brings the tensors' memory up to date. `exposure` is as `Exposure` in engine.py.
void compute(const std::string& cause, const std::vector<at::Tensor>& tensors, bool for_writing,
             int exposure) {
  if (inside) return;
  Text text = intern(cause);
  Locked locked;
  Storages storages;
  for (const at::Tensor& tensor : tensors) {
    if (storing(tensor) == Storing::Hidden)
      recorder->flusher.everything(text);
    else
      storages.push_back(storage_of(tensor));
  }
  recorder->flusher.before(text, storages, for_writing ? storages : Storages());
  for (StorageImpl* storage : storages) {
    if (for_writing) recorder->flusher.reusable.erase(storage);
    if (exposure == 1) recorder->addressed.set(storage, true);
    if (exposure == 2) recorder->shared.set(storage, true);
  }
}

// A capsule is far cheaper to make than an instance of a bound class.
template <typename T>
py::capsule wrap(T value) {
  return py::capsule(new auto(std::make_shared<T>(std::move(value))),
                     [](void* pointer) { delete static_cast<std::shared_ptr<T>*>(pointer); });
}

template <typename T>
const std::shared_ptr<T>& unwrap(py::handle capsule) {
  return *static_cast<std::shared_ptr<T>*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

py::tuple take(py::capsule backlog, bool with_events) {
  Log& log = *unwrap<Log>(backlog);
  log.count();
  auto totals = std::exchange(log.totals, {});
  std::vector<std::pair<std::pair<Text, Text>, int64_t>> ran(log.ran.begin(), log.ran.end());
  log.ran.clear();
  py::list events;
  for (const Event& event : with_events ? std::exchange(log.events, {}) : std::deque<Event>()) {
    py::list storages;
    for (StorageImpl* storage : event.storages) storages.append(reinterpret_cast<size_t>(storage));
    py::object details = py::none();
    if (const auto& flush = event.flush) {
      details = py::make_tuple(recorder->host.trace(*flush), object_of(flush->steps->object),
                               flush->compiled, flush->fused_ops, flush->discarded_ops);
    }
    events.append(
        py::make_tuple(int(event.type), event.name, event.reason, storages, event.read, details));
  }
  return py::make_tuple(totals, ran, events, with_events ? std::exchange(log.forgotten, 0) : 0);
}

// A mode is None, or a tuple that starts with a scope.
py::object swap_mode(py::object mode) {
  Mode* old = thread_mode();
  py::object before =
      old ? py::reinterpret_borrow<py::object>(old->ptr(getPyInterpreter())) : py::none();
  std::shared_ptr<Mode> held;
  if (!mode.is_none()) {
    held = std::make_shared<Mode>(mode.inc_ref().ptr(), getPyInterpreter());
    held->scope = unwrap<Scope>(PyTuple_GET_ITEM(mode.ptr(), 0));
  }
  ThreadObjects::set(kModeName, std::move(held));
  return before;
}

}  // namespace

PYBIND11_MODULE(_ruda_fusion_recorder, module) {
  module.def("start", [](py::object host, std::vector<std::variant<int64_t, double>> edges,
                         const std::string& too_small) {
    for (auto edge : edges) std::visit([](auto value) { scalar_edges.push_back(value); }, edge);
    recorder = new Recorder(std::move(host), intern(too_small));
    new c10::RegistrationHandleRAII(
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Counter>()));
  });
  module.def("registrations", [] { return registrations.load(); });
  module.def("hook", &hook);
  module.def("evaluate", [](const Program& program, const std::vector<int64_t>& inputs) {
    Numbers results;
    return evaluate(program, inputs, results) ? std::optional(Host::list(results)) : std::nullopt;
  });
  module.def("make_log", [](size_t capacity) { return wrap(Log{capacity}); });
  module.def("make_scope", [](int64_t options, py::list logs) {
    Scope scope{options};
    for (py::handle log : logs) scope.logs.push_back(unwrap<Log>(log));
    return wrap(std::move(scope));
  });
  module.def("swap_mode", &swap_mode);

  auto locked = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<Locked>());
  };
  locked("take", &take);
  locked("forget", [] { recorder->forget(); });
  locked("open", [](const std::array<size_t, sizeof limits / sizeof(size_t)>& numbers) {
    limits = std::bit_cast<Limits>(numbers);
    activate();
    return registrations.load();
  });
  locked("close", [] {
    recorder->active = false;
    // Another thread may have recorded since its own context last flushed.
    recorder->flusher.everything("the end of the context");
    recorder->addressed.clear();
    recorder->flusher.reusable.clear();
    recorder->flusher.failures.sweep();
  });
  locked("set_everywhere", [](py::handle scope) {
    recorder->everywhere = scope.is_none() ? nullptr : unwrap<Scope>(scope);
  });
  module.def("compute", &compute);
  module.def("everything", [](py::str cause, bool replay) {
    if (inside) return;
    Locked locked;
    Flusher& flusher = recorder->flusher;
    if (!flusher.pending.items.empty())
      flusher.everything(intern(cause), replay ? "a flush failed" : nullptr);
    flusher.reusable.clear();
  });
  module.def("lock", [] { recorder->flusher.lock.lock(); });
  module.def("unlock", [] { recorder->flusher.lock.unlock(); });
  // A mutex knows its holder by a number, which the child's thread does not have.
  module.def("after_fork", [] {
    new (&recorder->flusher.lock) Lock();
    new (&resting_lock) std::mutex();
  });
}

}  // namespace ruda
