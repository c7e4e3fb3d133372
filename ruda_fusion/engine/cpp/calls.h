// Offers the calls of modules and of decorated functions to replay/offers.py.
//
// This is C++ for two reasons. A call that is not replayed runs with no frame of ours above it, so
// tracebacks and the stack levels of warnings are eager's. And a module that is not worth replaying
// pays only for one lookup in a table.
#pragma once

#include <unordered_map>

#include "engine.h"
#include "replay_bindings.h"

namespace ruda {

class CallHook {
 public:
  // `decide` is `offers.decide`. Instances of `descriptor` become attributes that give a
  // module's hooked call while the code `caller` runs, and otherwise None.
  static void install(py::handle decide, py::type descriptor, py::handle caller) {
    decide_ = decide.inc_ref(), caller_ = caller.inc_ref();
    reinterpret_cast<PyTypeObject*>(descriptor.ptr())->tp_descr_get = get_from_module;
  }

  // A callable that offers each call of `function`, or else `function` where nothing is replayed.
  static py::object around(py::object function) {
    return applies_to(function.ptr()) ? hooked(function, kOfAFunction) : function;
  }

  // So many of this callable's next calls are not offered, if they have these options and the
  // present grad mode. Each is counted as this `Miss`.
  static void rest(py::handle callable, int64_t options, int64_t calls, py::handle miss) {
    static py::handle misses = py::dict().release();
    PyObject* kept = misses.attr("setdefault")(miss, miss).ptr();
    auto [owner, function] = parts_of(callable.ptr());
    resting_[owner] = {function, options, c10::GradMode::is_enabled(), calls, kept};
  }

  // The owner of a callable has died, and another may get its address.
  static void forget(uintptr_t address) { resting_.erase(reinterpret_cast<PyObject*>(address)); }

 private:
  struct Rest {
    const PyObject* function;
    int64_t options;
    bool grad_mode;
    int64_t calls;
    PyObject* miss;
  };

  // A bound method is made anew for each call, so it is known by its object and its function.
  static std::pair<PyObject*, PyObject*> parts_of(PyObject* callable) {
    if (!PyMethod_Check(callable)) return {callable, nullptr};
    return {PyMethod_GET_SELF(callable), PyMethod_GET_FUNCTION(callable)};
  }

  static bool applies_to(PyObject* callable) {
    if (!engine::is_active || passing_through) return false;
    std::lock_guard locked(engine::lock());
    ScopeRef scope = engine::current_scope();
    if (!scope || !scope->replays) return false;
    ++engine::work.calls;
    auto [owner, function] = parts_of(callable);
    auto found = resting_.find(owner);
    if (found == resting_.end()) return true;
    Rest& rest = found->second;
    if (!rest.calls || rest.function != function || rest.options != scope->options ||
        rest.grad_mode != c10::GradMode::is_enabled())
      return true;
    --rest.calls;
    scope->for_each_listener([&](const Scope& own) { own.log->count_miss(rest.miss); });
    return false;
  }

  static PyObject* get_from_module(PyObject*, PyObject* module, PyObject*) {
    return reporting_errors([&]() -> py::object {
      if (!module || !is_in_caller() || !applies_to(module)) return py::none();
      return hooked(module, kOfAModule);
    });
  }

  // Other code reads the attribute to learn whether a module has been compiled.
  static bool is_in_caller() {
    PyFrameObject* frame = engine::is_active ? PyEval_GetFrame() : nullptr;
    return frame && steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))).is(caller_);
  }

  static py::object hooked(py::handle callable, PyMethodDef& definition) {
    return steal(PyCFunction_New(&definition, callable.ptr()));
  }

  template <bool is_module>
  static PyObject* entry(PyObject* callable, PyObject* args, PyObject* kwargs) {
    py::object keywords = kwargs ? py::reinterpret_borrow<py::object>(kwargs) : py::dict();
    py::object decision = py::reinterpret_steal<py::object>(reporting_errors([&] {
      return decide_(py::handle(callable), is_module, py::handle(args), keywords, options(),
                     is_held_back_);
    }));
    if (!decision) return nullptr;
    // The fields of `Decision`.
    auto field = [&](int at) { return PyTuple_GET_ITEM(decision.ptr(), at); };
    PyObject *result = field(0), *function = field(1), *report = field(2), *holds_back = field(3);
    if (function == Py_None) return Py_NewRef(result);

    engine::Work &work = engine::work, before = work;
    bool was_held_back = std::exchange(is_held_back_, is_held_back_ || holds_back == Py_True);
    work.largest_deferred_bytes = 0;
    py::object returned = py::reinterpret_steal<py::object>(PyObject_Call(function, args, kwargs));
    is_held_back_ = was_held_back;
    int64_t largest = work.largest_deferred_bytes;
    work.largest_deferred_bytes = std::max(largest, before.largest_deferred_bytes);
    if (!returned || report == Py_None) return returned.release().ptr();
    return reporting_errors([&] {
      py::handle{report}(returned, work.ops - before.ops, work.library_ops - before.library_ops,
                         work.calls - before.calls, work.replays - before.replays,
                         work.backward_passes - before.backward_passes, largest);
      return returned;
    });
  }

  static int64_t options() {
    std::lock_guard locked(engine::lock());
    ScopeRef scope = engine::current_scope();
    return scope && scope->replays ? scope->options : Scope::kNotRecording;
  }

  template <typename Body>
  static PyObject* reporting_errors(Body&& body) {
    try {
      return body().release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
    }
    return nullptr;
  }

  static PyMethodDef defining(PyCFunctionWithKeywords function) {
    return {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
            METH_VARARGS | METH_KEYWORDS};
  }

  inline static PyMethodDef kOfAModule = defining(entry<true>);
  inline static PyMethodDef kOfAFunction = defining(entry<false>);
  inline static py::handle decide_, caller_;
  // The GIL guards it.
  inline static auto& resting_ = *new std::unordered_map<PyObject*, Rest>();
  // Whether this thread is within a call that may itself be replayed soon.
  inline static thread_local bool is_held_back_ = false;
};

// The journals of the contexts that count what this thread does.
inline py::list journals() {
  py::list found;
  std::lock_guard locked(engine::lock());
  ScopeRef scope = engine::current_scope();
  if (!scope) return found;
  scope->for_each_listener([&](const Scope& own) {
    if (own.records()) found.append(to_python(own.journal));
  });
  return found;
}

// Leaves the running op out of the logs. Returns the journals that the caller is to tell of it, and
// whether their context notes lines.
inline py::tuple claim_op() {
  std::lock_guard locked(engine::lock());
  ScopeRef scope = engine::current_scope();
  is_op_claimed = true;
  return py::make_tuple(journals(), scope && scope->notes_lines);
}

// The number of the range of this thread's latest `call_in_range`, until an event takes it.
inline thread_local int64_t latest_range = 0;

// Calls the function within a `ProfileRange`, which the next event that Python tells will have.
inline py::object call_in_range(py::handle name, py::handle function) {
  ProfileRange range(intern(name));
  py::object result = function();
  latest_range = range.number;
  return result;
}

inline void tell(py::object event) {
  int64_t range = std::exchange(latest_range, 0);
  std::lock_guard locked(engine::lock());
  if (ScopeRef scope = engine::current_scope())
    scope->tell({.type = Event::FromPython, .line = hold(std::move(event)), .range = range});
}

inline void note_replay(py::object event, int64_t ops) {
  engine::work.ops += ops, ++engine::work.replays;
  tell(std::move(event));
}

inline void bind_calls(py::module_& module) {
  module.def("hook_calls", &CallHook::install);
  module.def("hooked", &CallHook::around);
  module.def("rest", &CallHook::rest);
  module.def("forget_rest", &CallHook::forget);
  module.def("journals", &journals);
  module.def("claim_op", &claim_op);
  module.def("disclaim_op", [] { is_op_claimed = false; });
  module.def("call_in_range", &call_in_range);
  module.def("tell", &tell);
  module.def("note_replay", &note_replay);
  module.def("note_backward_pass", [] { ++engine::work.backward_passes; });
}

}  // namespace ruda
