// The native recorder's face to Python.
#include <variant>

#include "fingerprint.h"
#include "hooks.h"

namespace ruda {
namespace {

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

void everything(const py::str& cause, Text replay) {
  if (inside) return;
  Locked locked;
  Flusher& flusher = recorder->flusher;
  if (!flusher.pending.items.empty()) flusher.everything(intern(cause), replay);
  flusher.reusable.clear();
}

// A capsule is far cheaper to make than an instance of a bound class.
template <typename T>
py::capsule wrap(T&& value) {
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
    events.append(py::make_tuple(int(event.type), event.name, event.reason, storages, event.read,
                                 details, object_of(event.line)));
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
  module.def("make_scope", [](int64_t options, bool lines, py::sequence listeners) {
    static PyObject* backlog = PyUnicode_InternFromString("backlog");
    Scope scope{options, lines};
    for (py::handle listener : listeners) {
      py::object log = listener.attr(backlog);
      if (log.is_none()) listener.attr(backlog) = log = wrap(Log());
      scope.logs.push_back(unwrap<Log>(log));
    }
    return wrap(std::move(scope));
  });
  module.def("swap_mode", &swap_mode);

  auto locked = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<Locked>());
  };
  locked("take", &take);
  locked("start_afresh", [](const std::array<size_t, sizeof limits / sizeof(size_t)>& numbers) {
    limits = std::bit_cast<Limits>(numbers);
    recorder->forget();
  });
  locked("open", [] { return activate(), registrations.load(); });
  locked("close", [] {
    recorder->active = false;
    // Another thread may have recorded since its own context last flushed.
    recorder->flusher.everything("the end of the context");
    recorder->addressed.clear();
    recorder->flusher.reusable.clear();
    recorder->flusher.failures.sweep();
    // The hooks stay awake for the op that overwrites a failed result.
    if (!recorder->flusher.failures.empty()) activate();
  });
  locked("set_everywhere", [](py::handle scope) {
    recorder->set_everywhere(scope.is_none() ? nullptr : unwrap<Scope>(scope));
  });
  locked("fail", [](const std::vector<c10::Storage>& storages, py::object error) {
    for (const c10::Storage& storage : storages)
      recorder->flusher.mark_failed(*storage.unsafeGetStorageImpl(), hold(error));
  });
  module.def("compute", &compute);
  module.def("fingerprint", &fingerprint);
  module.def("may_hold_gradients", &may_hold_gradients);
  module.def("everything", [](py::str cause) { everything(cause, nullptr); });
  module.def("abandon", [] { everything("an error", "a flush failed"); });
  module.def("lock", [] { recorder->flusher.lock.lock(); });
  module.def("unlock", [] { recorder->flusher.lock.unlock(); });
  // A mutex knows its holder by a number, which the child's thread does not have.
  module.def("after_fork", [] {
    new (&recorder->flusher.lock) Lock();
    new (&resting_lock) std::mutex();
  });
}

}  // namespace ruda
