// The native recorder's place under PyTorch's dispatcher, and its face to Python.
#include "recorder.h"

namespace ruda {
namespace {

// Never destroyed, and the hooks are never removed: another thread may be inside one.
Recorder* recorder;
std::atomic<int64_t> registrations = 0;

// A hook costs its op a trip through boxed arguments. So after this many calls outside any context
// it tells the dispatcher to pass it by, until the next context opens. Unlike removing it, that is
// safe while other threads dispatch: they take either way, and both lead to the kernel.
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
  explicit Hook(std::optional<c10::SafeKernelFunction> previous) : previous_(std::move(previous)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto run = [&] {
      if (previous_) return previous_->callBoxed(op, keys, stack);
      constexpr c10::DispatchKeySet after(c10::DispatchKeySet::FULL_AFTER,
                                          c10::DispatchKey::BackendSelect);
      op.redispatchBoxed(keys & after, stack);
    };
    if (!recorder->active.load(std::memory_order_relaxed)) {
      if (!previous_ && ++idle_calls_ % kCallsBeforeResting == 0) rest(op);
      return run();
    }
    // A kernel's worker threads are inside it too.
    if (inside || at::in_parallel_region()) return run();
    const Traits* traits = traits_.load(std::memory_order_acquire);
    // An op of a library that was unloaded may come back with another schema.
    if (!traits || traits->written.size() != op.schema().arguments().size()) {
      recorder->host.slowly(
          [&] { traits = new Traits(recorder->host.traits(op.operator_name())); });
      traits_.store(traits, std::memory_order_release);
    }
    if (traits->kind == Kind::Free || traits->kind == Kind::Composite) return run();
    recorder->handle(*traits, op.schema(), *stack, run);
  }

 private:
  std::optional<c10::SafeKernelFunction> previous_;
  std::atomic<const Traits*> traits_ = nullptr;
  std::atomic<unsigned> idle_calls_ = 0;
};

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
  auto kernel =
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Hook>(std::move(previous)));
  new c10::RegistrationHandleRAII(
      dispatcher.registerImpl(op->operator_name(), c10::DispatchKey::BackendSelect,
                              std::move(kernel), std::nullopt, nullptr, "ruda_fusion"));
  return true;
}

// Brings the tensors' memory up to date. `exposure` is as `Exposure` in engine.py.
void compute(const std::string& cause, const std::vector<at::Tensor>& tensors, bool for_writing,
             int exposure) {
  if (inside) return;
  Text text = intern(cause);
  std::lock_guard guard(recorder->flusher.lock);
  Storages storages;
  for (const at::Tensor& tensor : tensors) {
    if (storing(tensor) == Storing::Hidden)
      recorder->flusher.everything(text);
    else
      storages.push_back(storage_of(tensor));
  }
  recorder->flusher.before(text, storages, for_writing ? storages : Storages());
  for (StorageImpl* storage : storages) {
    if (exposure == 1) recorder->addressed.set(storage, true);
    if (exposure == 2) recorder->shared.set(storage, true);
  }
}

py::tuple take_counts(Log& log) {
  std::lock_guard guard(recorder->flusher.lock);
  py::dict reasons;
  for (auto [key, count] : std::exchange(log.eager_reasons, {})) {
    py::tuple pair = py::make_tuple(key.first, key.second);
    reasons[pair] = count + (reasons.contains(pair) ? reasons[pair].cast<int64_t>() : 0);
  }
  auto take = [](int64_t& count) { return std::exchange(count, 0); };
  return py::make_tuple(take(log.kernels), take(log.compiled), take(log.fused_ops),
                        take(log.discarded_ops), take(log.library_ops), reasons);
}

py::tuple take_events(Log& log) {
  std::lock_guard guard(recorder->flusher.lock);
  py::list events;
  for (const Event& event : std::exchange(log.events, {})) {
    py::list scalars;
    for (const c10::Scalar& scalar : event.scalars) scalars.append(python_number(scalar));
    py::object flush = py::none();
    if (event.plan) {
      flush = py::make_tuple(object_of(event.plan->trace), object_of(event.plan->object), scalars,
                             event.compiled, event.fused_ops, event.discarded_ops);
    }
    std::vector<int64_t> storages(event.storages.begin(), event.storages.end());
    events.append(py::make_tuple(static_cast<int>(event.type), event.name, event.reason, storages,
                                 event.read, flush));
  }
  return py::make_tuple(events, std::exchange(log.forgotten, 0));
}

py::object swap_mode(py::object mode) {
  PyObject* old = thread_mode();
  py::object before = old ? py::reinterpret_borrow<py::object>(old) : py::none();
  std::shared_ptr<c10::SafePyObject> held;
  if (!mode.is_none())
    held = std::make_shared<c10::SafePyObject>(mode.release().ptr(), getPyInterpreter());
  ThreadObjects::set(kModeName, std::move(held));
  return before;
}

py::capsule make_scope(int64_t options, std::vector<std::shared_ptr<Log>> logs) {
  auto* scope = new std::shared_ptr<Scope>(new Scope{options, std::move(logs)});
  return py::capsule(scope,
                     [](void* pointer) { delete static_cast<std::shared_ptr<Scope>*>(pointer); });
}

}  // namespace

PYBIND11_MODULE(_ruda_fusion_recorder, module) {
  module.def("start", [](py::object host, std::vector<py::object> edges) {
    for (const py::object& edge : edges) {
      bool whole = py::isinstance<py::int_>(edge);
      scalar_edges.push_back(whole ? static_cast<long double>(edge.cast<int64_t>())
                                   : edge.cast<double>());
    }
    recorder = new Recorder(std::move(host));
    new c10::RegistrationHandleRAII(
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Counter>()));
  });
  module.def("registrations", [] { return registrations.load(); });
  module.def("hook", &hook);
  module.def("evaluate", [](const Program& program, const std::vector<int64_t>& inputs) {
    std::vector<int64_t> results;
    return evaluate(program, inputs, results) ? std::optional(results) : std::nullopt;
  });
  module.def("make_scope", &make_scope);
  module.def("swap_mode", &swap_mode);
  module.def("compute", &compute);

  module.def("everything", [](const std::string& cause, bool replay) {
    if (inside) return;
    Text text = intern(cause);
    std::lock_guard guard(recorder->flusher.lock);
    recorder->flusher.everything(text, replay ? "a flush failed" : nullptr);
  });
  module.def("open", [](const std::array<size_t, sizeof limits / sizeof(size_t)>& numbers) {
    std::lock_guard guard(recorder->flusher.lock);
    limits = std::bit_cast<Limits>(numbers);
    activate();
  });
  module.def("forget", [] {
    std::lock_guard guard(recorder->flusher.lock);
    recorder->forget();
  });
  module.def("close", [] {
    std::lock_guard guard(recorder->flusher.lock);
    recorder->active = false;
    // Another thread may have recorded since its own context last flushed.
    recorder->flusher.everything("the end of the context");
    recorder->addressed.clear();
    recorder->flusher.failures.sweep();
  });
  module.def("set_everywhere", [](std::optional<py::capsule> scope) {
    std::lock_guard guard(recorder->flusher.lock);
    recorder->everywhere = scope ? *scope->get_pointer<std::shared_ptr<Scope>>() : nullptr;
  });
  // The thread that held the lock does not exist in the child.
  module.def("after_fork", [] {
    new (&recorder->flusher.lock) Lock();
    new (&resting_lock) std::mutex();
  });

  py::class_<Log, std::shared_ptr<Log>>(module, "Log")
      .def(py::init([](size_t capacity) { return std::make_shared<Log>(Log{capacity}); }))
      .def("take_counts", &take_counts)
      .def("take_events", &take_events);
}

}  // namespace ruda
