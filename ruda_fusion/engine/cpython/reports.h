// Has Python report one thread's calls and returns, and the instructions of the frames asked for.
//
// Up to 3.11 that takes a trace function. From 3.12 on, such a function would make all code half as
// fast, ours too. So there we are a tool of `sys.monitoring`, which can ask for one code object.
#pragma once

#include <Python.h>
#include <frameobject.h>

#include <unordered_set>

#include "../cpp/to_python.h"

namespace ruda {

// Reports come from its making until `stop`, or until its end. None do if no tool number is free,
// or if this thread gets reports already.
class Reports {
 public:
  // It takes a frame, one of the `PyTrace_` kinds, and what a frame returns, or null if it raises.
  using Handler = c10::function_ref<void(PyFrameObject*, int, PyObject*)>;

  explicit Reports(Handler handler) : handler_(handler) {
    if (!current_ && start()) current_ = this;
  }

  ~Reports() { stop(); }

  void stop() {
    if (current_ != this) return;
    current_ = nullptr;
    py::error_scope pending;
    end();
  }

  // Python makes no reports at all while it takes a thread for being inside a trace function.
  static void pause([[maybe_unused]] bool on) {
#if PY_MINOR_VERSION >= 11
    (on ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(PyThreadState_Get());
#endif
  }

  // Whether the program has put a tracer of its own in our place.
  bool was_replaced = false;

 private:
  static bool report(PyFrameObject* frame, int kind, PyObject* value) {
    try {
      return current_->handler_(frame, kind, value), true;
    } catch (py::error_already_set& error) {
      return error.restore(), false;
    }
  }

  Handler handler_;
  inline static thread_local Reports* current_ = nullptr;

#if PY_MINOR_VERSION < 12

 public:
  static void ask_for_instructions(PyFrameObject* frame) {
    py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_trace_opcodes") = true;
  }

 private:
  static bool start() { return PyEval_SetTrace(trace, nullptr), true; }

  void end() {
    // A debugger that the program has started stays.
    was_replaced = PyThreadState_Get()->c_tracefunc != trace;
    if (!was_replaced) PyEval_SetTrace(nullptr, nullptr);
  }

  static int trace(PyObject*, PyFrameObject* frame, int kind, PyObject* value) {
    return !current_ || kind == PyTrace_LINE || report(frame, kind, value) ? 0 : -1;
  }

#else

 public:
  static void ask_for_instructions(PyFrameObject* frame) {
    auto code = py::reinterpret_steal<py::object>(as_object(PyFrame_GetCode(frame)));
    if (asked_.contains(code.ptr())) return;
    asked_.insert(code.inc_ref().ptr());
    monitoring().attr("set_local_events")(tool_, code, event("INSTRUCTION"));
  }

 private:
  template <int kind, bool has_value = false>
  static PyObject* callback(PyObject*, PyObject* const* arguments, Py_ssize_t) {
    PyFrameObject* frame = current_ ? PyEval_GetFrame() : nullptr;
    if (frame && !report(frame, kind, has_value ? arguments[2] : nullptr)) return nullptr;
    Py_RETURN_NONE;
  }

  // All threads share the tool, which is ours only while one of them gets reports. The GIL
  // guards it.
  static bool start() {
    if (users_) return ++users_;
    py::object tools = monitoring();
    auto is_free = [&](int tool) { return tools.attr("get_tool")(tool).is_none(); };
    // The other numbers are set aside for debuggers, coverage, profilers and optimizers.
    if (!is_free(tool_ = 4) && !is_free(tool_ = 3)) return false;
    tools.attr("use_tool_id")(tool_, "ruda_fusion");
    int events = 0;
    for (PyMethodDef& own : callbacks()) {
      auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&own, nullptr));
      tools.attr("register_callback")(tool_, event(own.ml_name), function);
      events |= event(own.ml_name);
    }
    tools.attr("set_events")(tool_, events & ~event("INSTRUCTION"));
    return ++users_;
  }

  void end() {
    if (--users_) return;
    py::object tools = monitoring();
    py::list codes;
    for (PyObject* code : std::exchange(asked_, {}))
      codes.append(py::reinterpret_steal<py::object>(code));
    was_replaced = !tools.attr("get_tool")(tool_).equal(py::str("ruda_fusion"));
    if (was_replaced) return;
    tools.attr("set_events")(tool_, 0);
    for (py::handle code : codes) tools.attr("set_local_events")(tool_, code, 0);
    for (PyMethodDef& own : callbacks())
      tools.attr("register_callback")(tool_, event(own.ml_name), py::none());
    tools.attr("free_tool_id")(tool_);
  }

  // Each has the name of its event.
  static std::array<PyMethodDef, 9>& callbacks() {
    auto of = [](const char* name, auto function) {
      auto any = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
      return PyMethodDef{name, any, METH_FASTCALL};
    };
    static std::array all{of("PY_START", callback<PyTrace_CALL>),
                          of("PY_RESUME", callback<PyTrace_CALL>),
                          of("PY_THROW", callback<PyTrace_CALL>),
                          of("PY_RETURN", callback<PyTrace_RETURN, true>),
                          of("PY_YIELD", callback<PyTrace_RETURN, true>),
                          of("PY_UNWIND", callback<PyTrace_RETURN>),
                          of("RAISE", callback<PyTrace_EXCEPTION>),
                          of("STOP_ITERATION", callback<PyTrace_EXCEPTION>),
                          of("INSTRUCTION", callback<PyTrace_OPCODE>)};
    return all;
  }

  static PyObject* as_object(PyCodeObject* code) { return reinterpret_cast<PyObject*>(code); }
  static py::object monitoring() {
    return py::reinterpret_borrow<py::object>(PySys_GetObject("monitoring"));
  }
  static int event(const char* name) { return monitoring().attr("events").attr(name).cast<int>(); }

  inline static int tool_ = 0, users_ = 0;
  // The code objects whose instructions are reported. It holds a reference to each.
  inline static auto& asked_ = *new std::unordered_set<PyObject*>();

#endif
};

}  // namespace ruda
