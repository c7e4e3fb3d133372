// The engine's face to Python.
#include <c10/util/ScopeExit.h>

#include "../cpython/builtins.h"
#include "../cpython/thresholds.h"
#include "calls.h"
#include "replay_bindings.h"

namespace ruda {
namespace {

using engine::Access;

// Makes sure that an enum has the same value for each name on both sides.
template <typename Enum>
void require_same_values(py::handle python,
                         std::initializer_list<std::pair<const char*, Enum>> members) {
  bool same = py::len(python.attr("__members__")) == members.size();
  for (auto [name, value] : members) same &= python.attr(name).template cast<int>() == int(value);
  TORCH_CHECK(same, "the engine and Python disagree about ", std::string(py::str(python)));
}

void start(py::object own_callbacks, Fields shared) {
  callbacks = own_callbacks.release();
  engine::define_kernels();
  shared["float_edges"].into(float_edges);
  shared["integer_edges"].into(integer_edges);
  require_same_values<Opcode>(shared["opcodes"].value, {{"MATCH", Opcode::Match},
                                                        {"CONSTANT", Opcode::Constant},
                                                        {"INPUT", Opcode::Input},
                                                        {"ADD", Opcode::Add},
                                                        {"SUBTRACT", Opcode::Subtract},
                                                        {"MULTIPLY", Opcode::Multiply},
                                                        {"DIVIDE", Opcode::Divide},
                                                        {"MODULO", Opcode::Modulo},
                                                        {"EQUAL", Opcode::Equal},
                                                        {"UNEQUAL", Opcode::Unequal},
                                                        {"AT_LEAST", Opcode::AtLeast}});
  require_same_values<OpKind>(shared["op_kinds"].value, {{"FREE", OpKind::Free},
                                                         {"ALLOCATES", OpKind::Allocates},
                                                         {"COMPOSITE", OpKind::Composite},
                                                         {"OPAQUE", OpKind::Opaque},
                                                         {"LIBRARY", OpKind::Library},
                                                         {"UNCOUNTED", OpKind::Uncounted},
                                                         {"COMPUTES", OpKind::Computes}});
  require_same_values<Access>(
      shared["accesses"].value,
      {{"READ", Access::Read}, {"WRITE", Access::Write}, {"TAKE_ADDRESS", Access::TakeAddress}});
  require_same_values<SlotState>(shared["slot_states"].value,
                                 {{"REAL", kReal}, {"ALIVE", kAlive}, {"DEMANDED", kDemanded}});
}

bool is_storage(py::handle object) {
  static py::handle type = py::module_::import("torch").attr("UntypedStorage");
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// ---- Contexts. Each has a `Journal`, whose attribute `log` is None or holds its `Log`.

const std::shared_ptr<Log>& log_of(py::handle journal) {
  static py::handle name = PyUnicode_InternFromString("log");
  if (journal.attr(name).is_none()) journal.attr(name) = to_capsule(std::make_shared<Log>());
  return from_capsule<Log>(journal.attr(name));
}

void enter(py::handle journal, int64_t options, bool notes_lines, bool replays, py::handle dry_run,
           bool is_pause, bool everywhere) {
  auto scope = std::make_shared<Scope>();
  scope->log = log_of(journal);
  if (options != Scope::kNotRecording)
    scope->journal = hold(py::reinterpret_borrow<py::object>(journal));
  scope->options = options;
  scope->notes_lines = notes_lines;
  scope->replays = replays;
  scope->is_pause = is_pause;
  scope->begins_dry_run = !dry_run.is_none();
  if (scope->begins_dry_run) scope->dry_run = hold(py::reinterpret_borrow<py::object>(dry_run));
  engine::enter(scope, everywhere);
}

void leave_scope(const ScopeRef& scope) {
  std::exception_ptr error;
  try {
    engine::leave(scope);
  } catch (...) {
    error = std::current_exception();
  }
  if (scope->begins_dry_run) to_python(scope->dry_run).attr("end")();
  if (error) std::rethrow_exception(error);
}

// This is a context's `__exit__`. No Python runs before the scope is closed, so that no signal
// handler can raise first and leave it open.
void leave(py::handle context, py::args /* the exception, if any */) {
  static py::handle name = PyUnicode_InternFromString("_journal");
  py::object journal = context.attr(name);
  if (ScopeRef scope = engine::scope_of(log_of(journal).get())) leave_scope(scope);
  // Whoever holds the stats sees the final counts.
  if (journal.attr("has_handed_out_stats").ptr() == Py_True) context.attr("_update_stats")();
}

py::dict take_counts(py::handle journal) {
  std::lock_guard locked(engine::lock());
  Counts counts = log_of(journal)->take_counts();
  py::dict reasons;
  for (auto [key, count] : counts.eager_reasons) {
    // Equal texts may have different addresses.
    py::tuple both = py::make_tuple(to_python(key.first), to_python(key.second));
    reasons[both] = count + (reasons.contains(both) ? reasons[both].cast<int64_t>() : 0);
  }
  py::dict misses;
  for (auto [miss, count] : counts.misses) misses[py::handle(miss)] = count;
  return py::dict("kernels"_a = counts.kernels, "compiled"_a = counts.compiled,
                  "fused_ops"_a = counts.fused_ops, "discarded_ops"_a = counts.discarded_ops,
                  "library_ops"_a = counts.library_ops, "eager_reasons"_a = reasons,
                  "misses"_a = misses);
}

py::list layouts_of(const std::vector<OpTensors::Tensor>& tensors) {
  py::list layouts;
  for (const auto& [shape, strides, dtype] : tensors)
    layouts.append(py::make_tuple(py::tuple(list_of(shape)), py::tuple(list_of(strides)), dtype));
  return layouts;
}

py::dict fields_of(const Event& event) {
  py::dict fields;
  auto storages = [&](size_t first, size_t last) {
    return py::tuple(
        list_of(c10::ArrayRef<StorageImpl*>(event.storages).slice(first, last - first)));
  };
  if (event.type != Event::Discarded) {
    fields["line"] = to_python(event.line);
    fields["range"] = event.range;
  }
  if (const Flush* flush = event.flush.get()) {
    fields["trace"] = trace_of(*flush);
    fields["template"] = to_python(flush->source->object);
    fields["cause"] = to_python(event.name);
    fields["storages"] = storages(0, event.storages.size());
    return fields;
  }
  fields["name"] = to_python(event.name);
  if (event.type == Event::RanInPyTorch) {
    fields["reason"] = to_python(event.reason);
    fields["read"] = storages(0, event.read_count);
    fields["written"] = storages(event.read_count, event.storages.size());
    fields["is_counted"] = event.is_counted;
  }
  if (const OpTensors* tensors = event.tensors.get()) {
    fields["device"] = tensors->device.str();
    fields["operands"] = layouts_of(tensors->operands);
    fields["results"] = layouts_of(tensors->results);
  }
  return fields;
}

// Returns the new events, as instances of the classes in `types`, and how many were forgotten.
py::tuple take_events(py::handle journal, py::handle types) {
  std::unique_lock locked(engine::lock());
  Events taken = log_of(journal)->take_events();
  size_t forgotten = log_of(journal)->take_forgotten();
  py::list events;
  for (const Event& event : taken) {
    if (event.type == Event::FromPython) {
      py::object own = to_python(event.line);
      events.append(event.range ? own.attr("_replace")("range"_a = event.range) : own);
      continue;
    }
    Text type = event.type == Event::Flushed     ? "Flushed"
                : event.type == Event::Discarded ? "Discarded"
                                                 : "RanInPyTorch";
    events.append(types.attr(type)(**fields_of(event)));
  }
  return py::make_tuple(events, forgotten);
}

// ---- The executor

// An `Execution` for Python, with all that it points to.
class BoundExecution {
 public:
  BoundExecution(py::handle executable, py::handle numbers, py::handle scalars, py::list storages)
      : executable_(from_capsule<Executable>(executable)),
        numbers_(read_all<int64_t>(numbers, [](PyObject* n) { return PyLong_AsLongLong(n); })),
        scalars_(read_all<c10::Scalar>(scalars, read_scalar)),
        execution_(*executable_, numbers_, scalars_) {
    TORCH_CHECK(storages.size() <= execution_.buffers.size(), "more storages than buffers");
    for (size_t at = 0, count = storages.size(); at < count; ++at) {
      PyObject* storage = PyList_GET_ITEM(storages.ptr(), at);
      if (storage == Py_None) continue;
      TORCH_CHECK(is_storage(storage), "not a storage");
      execution_.buffers[at] = share(torch_private::storage_in(storage));
    }
  }

  bool allocate() { return execution_.allocate(); }

  void run_step(size_t position) {
    py::gil_scoped_release released;
    execution_.run_step(position);
  }

  bool run() {
    py::gil_scoped_release released;
    return execution_.run(
        [](const Step&, std::exception_ptr error) -> FailureRef { std::rethrow_exception(error); });
  }

  py::object storage(size_t buffer) { return to_python(buffer_at(buffer)); }
  void collect(py::list storages, py::list buffers) {
    for (py::handle buffer : buffers) storages[buffer] = storage(PyLong_AsSize_t(buffer.ptr()));
  }
  void release(size_t buffer) { buffer_at(buffer).reset(); }

 private:
  template <typename T, typename Read>
  static std::vector<T> read_all(py::handle sequence, Read read) {
    py::tuple items(py::reinterpret_borrow<py::object>(sequence));
    std::vector<T> all(items.size());
    for (size_t at = 0; at < all.size(); ++at) all[at] = read(PyTuple_GET_ITEM(items.ptr(), at));
    if (PyErr_Occurred()) throw py::error_already_set();
    return all;
  }

  StrongStorage& buffer_at(size_t buffer) {
    TORCH_CHECK(buffer < execution_.buffers.size(), "no such buffer");
    return execution_.buffers[buffer];
  }

  std::shared_ptr<const Executable> executable_;
  std::vector<int64_t> numbers_;
  std::vector<c10::Scalar> scalars_;
  Execution execution_;
};

py::object evaluate_program(const SizeProgram& program, const std::vector<int64_t>& inputs) {
  Numbers results;
  if (!evaluate(program, inputs, results)) return py::none();
  return py::tuple(list_of(results));
}

// `used` holds tensors and storages.
void flush_for(py::handle cause, py::list used, int access) {
  Storages storages;
  for (py::handle item : used) {
    if (is_storage(item))
      storages.push_back(torch_private::storage_in(item.ptr()));
    else if (auto tensor = item.cast<at::Tensor>(); kind_of(tensor) != TensorKind::Hidden)
      storages.push_back(storage_of(tensor));
    else
      engine::flush_all(intern(cause));
  }
  engine::flush_for(intern(cause), storages, static_cast<Access>(access));
}

void before_backward(py::list roots) {
  c10::SmallVector<at::Tensor, 2> tensors;
  for (py::handle root : roots) tensors.push_back(root.cast<at::Tensor>());
  flush_where_gradients_change_stream(tensors);
}

py::object call_inside_gate(py::handle function) {
  InsideGate inside;
  return function();
}

bool call_alone(py::handle function, double patience_seconds) {
  if (!gate.close(std::chrono::duration<double>(patience_seconds))) return false;
  auto reopen = c10::make_scope_exit([] { gate.open(); });
  function();
  return true;
}

at::Tensor dry_tensor(py::handle object, c10::Device device) {
  Fields layout(object);
  auto numbers = [&](const char* name) { return layout[name].value.cast<std::vector<int64_t>>(); };
  int64_t span = layout["span"].value.cast<int64_t>();
  return tensor_on(engine::dry_storage(span, device, allocator_of(device)),
                   layout["dtype"].value.cast<c10::ScalarType>(), numbers("shape"),
                   numbers("strides"));
}

void fail(py::list storages, const std::string& why) {
  std::vector<StrongStorage> all;
  for (py::handle storage : storages) all.push_back(read_storage(storage));
  engine::fail(all, why);
}

}  // namespace

PYBIND11_MODULE(_ruda_fusion_engine, module) {
  // Errors keep the types that PyTorch gives them, such as `torch.OutOfMemoryError`.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });

  module.def("start", [](py::object own, py::handle shared) { start(std::move(own), shared); });
  module.def("set_limits", [](py::handle from) { read_limits(from), engine::forget_answers(); });
  module.def("install_hook", &engine::install_hook);
  module.def("hook_new_ops", &engine::hook_new_ops);
  module.def("hook_streams", [](c10::Device device) { engine::hook_streams(device.type()); });
  module.def("patch_builtin", &PatchedBuiltins::patch);
  module.def("threshold_restorer", &threshold_restorer);

  module.def("enter", &enter);
  module.def("leave", &leave);
  module.def("disable", [] {
    if (ScopeRef scope = engine::enabled_scope()) leave_scope(scope);
  });
  module.def("is_watching", [] { return engine::is_active && !passing_through; });
  module.def("take_counts", &take_counts);
  module.def("take_events", &take_events);

  module.def("flush_for", &flush_for);
  module.def("flush_all", [](py::handle cause) { engine::flush_all(intern(cause)); });
  module.def("lend", [](py::handle storage, bool was_resizable) {
    return to_capsule(engine::lend(read_storage(storage).get(), was_resizable));
  });
  module.def("before_backward", &before_backward);
  module.def("call_inside_gate", &call_inside_gate);
  module.def("call_alone", &call_alone);
  module.def("pass_through", [](bool on) { return std::exchange(passing_through, on); });
  module.def("lock", [] { engine::lock().lock(); });
  module.def("unlock", [] { engine::lock().unlock(); });
  module.def("reset_after_fork", &engine::reset_after_fork);

  module.def("current_dry_run", [] { return to_python(engine::current_dry_run()); });
  module.def("dry_tensor", &dry_tensor);
  module.def("give_memory", [](py::handle own) { engine::give_memory(*read_storage(own)); });
  module.def("fail", &fail);

  module.def("evaluator", [](py::handle program) {
    return py::cpp_function([own = read_program(program)](const std::vector<int64_t>& inputs) {
      return evaluate_program(own, inputs);
    });
  });
  module.def("load", [](py::handle plan) { return to_capsule(read_executable(plan)); });
  py::class_<BoundExecution>(module, "Execution", py::module_local())
      .def(py::init<py::handle, py::handle, py::handle, py::list>())
      .def("allocate", &BoundExecution::allocate)
      .def("run", &BoundExecution::run)
      .def("run_step", &BoundExecution::run_step)
      .def("storage", &BoundExecution::storage)
      .def("collect", &BoundExecution::collect)
      .def("release", &BoundExecution::release);

  bind_calls(module);
  bind_replay(module);
}

}  // namespace ruda
