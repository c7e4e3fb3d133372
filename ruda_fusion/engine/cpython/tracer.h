// Shows Python each instruction of a call that matters, with its operands, just before it runs.
//
// It also notes which objects are new. An object with a single reference, from the stack or from a
// variable, cannot be part of any older state. Neither can the objects that it alone refers to.
#pragma once

#include <Python.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <frameobject.h>

#include "reports.h"

extern "C" PyObject* ruda_frame_slot(PyFrameObject* frame, int index);
extern "C" void ruda_replace_slot(PyFrameObject* frame, int index, PyObject* value);
extern "C" PyObject* ruda_unshared_int(long value);

namespace ruda {

class Tracer {
 public:
  // `watcher.enter(frame)` returns the frame's listener, which has an attribute `listing`. It may
  // also return True to pass over this frame, or False to pass over all that it calls too. If
  // anything raises, tracing ends, and `watcher.fail(error)` decides whether that error goes on.
  py::object run(py::handle watcher, py::handle function, py::tuple args, py::dict kwargs) {
    watcher_ = watcher;
    auto handler = [&](PyFrameObject* frame, int what, PyObject* value) {
      on_event(frame, what, value);
    };
    Reports reports(handler);
    Tracer* outer = std::exchange(running_, this);
    reports_ = &reports;
    PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
    reports.stop();
    running_ = outer, was_whole = instructions_ && !reports.was_replaced;
    {
      py::error_scope pending;
      frames_.clear();
    }
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  // Calls the function. Within a frame that is passed over with all that it calls, Python is told
  // to report nothing meanwhile, since even reports that are ignored make it several times as slow.
  static py::object call_unreported(py::handle function, py::args args) {
    bool is_muted = running_ && running_->muted_;
    if (is_muted) Reports::pause(true);
    PyObject* result = PyObject_Call(function.ptr(), args.ptr(), nullptr);
    if (is_muted) Reports::pause(false);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  // Whether this thread is within `run`, as a signal handler or a custom op may be.
  static bool is_running() { return running_; }

  // Whether it saw all of the latest call.
  bool was_whole = false;

  bool is_new(py::handle object) const { return new_.count(object.ptr()); }

  // A dead object's address can only pass to another new object, so no reference is needed.
  void note_new(py::handle object) {
    new_.insert(object.ptr());
    PyTypeObject* type = Py_TYPE(object.ptr());
    if (!PyObject_IS_GC(object.ptr()) || !type->tp_traverse || PyGen_Check(object.ptr())) return;
    auto visit = [](PyObject* part, void* self) {
      return static_cast<Tracer*>(self)->note_if_new(part), 0;
    };
    type->tp_traverse(object.ptr(), visit, this);
  }

  // An equal number that nothing else refers to, so that its identity says where it came from.
  // Every instruction that uses it is reported. The caller keeps it alive until tracing ends.
  py::object mark(py::handle number) {
    PyObject* copy = PyFloat_CheckExact(number.ptr())
                         ? PyFloat_FromDouble(PyFloat_AS_DOUBLE(number.ptr()))
                         : ruda_unshared_int(number.cast<long>());
    if (!copy) throw py::error_already_set();
    marked_.insert(copy);
    return py::reinterpret_steal<py::object>(copy);
  }

  // Has `finish` called when the running instruction ends. It gets the top of the stack, or None
  // if there is nothing or the instruction has raised. It may return another object for that place.
  void after_instruction(py::object finish) {
    auto own = std::find_if(frames_.rbegin(), frames_.rend(), [](auto& f) { return !!f.listener; });
    if (own == frames_.rend()) return void(finish(py::none()));
    if (!own->finish) return void(own->finish = std::move(finish));
    // Only one of them could be about the result.
    std::exchange(own->finish, {})(py::none()), finish(py::none());
  }

 private:
  // The fields of `Listing` and of `Event` in bytecode.py.
  enum { kEvents, kTops, kFlows, kVariableCount };
  enum { kMethod, kArgument, kFirst, kCount, kIgnoresAtoms };
  enum Flow { kGoesOn, kJumps, kCalls, kStoresTwo };
  static constexpr size_t kMaxInstructions = 20'000'000;
  static constexpr int kMaxNesting = 64;
  static constexpr int kMaxCaches = 9;
  static constexpr const char* kMissed = "Python did not report one of its instructions";

  struct Frame {
    // Null for a frame that is passed over.
    py::object listener, listing;
    PyFrameObject* frame = nullptr;
    // The position of the latest instruction, or -1 where any may come next.
    int previous = -1;
    // What is to be called with that instruction's result.
    py::object on_result;
    // What `after_instruction` was given during that instruction.
    py::object finish;
  };

  void on_event(PyFrameObject* frame, int what, PyObject* value) {
    if (muted_) return void(muted_ += (what == PyTrace_CALL) - (what == PyTrace_RETURN));
    try {
      handle(frame, what, value);
    } catch (py::error_already_set& error) {
      reports_->stop();
      frames_.clear();
      watcher_.attr("fail")(error.value(), error.trace() ? error.trace() : py::none());
    }
  }

  void handle(PyFrameObject* frame, int what, PyObject* value) {
    if (what == PyTrace_CALL && !frames_.empty()) check_in_step(frames_.back());
    if (what == PyTrace_CALL) return enter(frame);
    if (frames_.empty()) return;
    Frame& own = frames_.back();
    if (what == PyTrace_RETURN ? value != nullptr : what == PyTrace_EXCEPTION && own.previous >= 0)
      check_in_step(own);
    if (own.finish && what != PyTrace_OPCODE) std::exchange(own.finish, {})(py::none());
    if (what == PyTrace_RETURN) {
      py::object listener = own.listener;
      frames_.pop_back();
      if (listener) call_method(listener, leave_name_, value ? value : Py_None);
    } else if (what == PyTrace_EXCEPTION) {
      if (own.on_result) own.listener.attr("interrupt")();
      own.previous = -1, own.on_result = {};
    } else if (what == PyTrace_OPCODE && own.listener) {
      step(own, frame);
    }
  }

  void enter(PyFrameObject* frame) {
    py::object listener = call_method(watcher_, enter_name_, reinterpret_cast<PyObject*>(frame));
    if (listener.ptr() == Py_False) return void(muted_ = 1);
    if (listener.ptr() == Py_True) return void(frames_.emplace_back());
    py::object listing = listener.attr(listing_name_);
    note_new_variables(frame, listing.ptr());
    frames_.push_back({listener, listing, frame, std::max(position(frame), 0)});
    Reports::ask_for_instructions(frame);
  }

  void step(Frame& own, PyFrameObject* frame) {
    if (++instructions_ > kMaxInstructions) give_up("it runs too much Python");
    int at = position(frame);
    PyObject* listing = own.listing.ptr();
    if (own.previous >= 0 && has_skipped(own, at)) give_up(kMissed);
    PyObject* top = PyList_GET_ITEM(PyTuple_GET_ITEM(listing, kTops), at);
    if (own.finish) finish_instruction(own, top);
    if (top != Py_None) {
      PyObject* result = ruda_frame_slot(frame, PyLong_AsLong(top));
      if (result && (!is_new(result) || (own.previous >= 0 && flow(own) == kCalls)))
        note_if_new(result);
      if (own.on_result) std::exchange(own.on_result, {})(py::handle(result ? result : Py_None));
    }
    // The second of the two values was never at the top of the stack.
    if (own.previous >= 0 && flow(own) == kStoresTwo) note_new_variables(frame, listing);
    own.previous = at;
    PyObject* event = PyList_GET_ITEM(PyTuple_GET_ITEM(listing, kEvents), at);
    if (event == Py_None) return;

    c10::SmallVector<PyObject*, 8> words{own.listener.ptr(), PyTuple_GET_ITEM(event, kArgument)};
    for (int first = number(event, kFirst), count = number(event, kCount); count--; ++first)
      if (PyObject* operand = ruda_frame_slot(frame, first)) words.push_back(operand);
    auto is_quiet = [&](PyObject* word) { return is_atom(word) && !marked_.count(word); };
    if (PyTuple_GET_ITEM(event, kIgnoresAtoms) == Py_True &&
        std::all_of(words.begin() + 2, words.end(), is_quiet))
      return;
    PyObject* method = PyTuple_GET_ITEM(event, kMethod);
    PyObject* answer = PyObject_VectorcallMethod(method, words.data(), words.size(), nullptr);
    if (!answer) throw py::error_already_set();
    own.on_result = py::reinterpret_steal<py::object>(answer);
    if (answer == Py_None) own.on_result = {};
  }

  static void finish_instruction(Frame& own, PyObject* top) {
    PyObject* result = top == Py_None ? nullptr : ruda_frame_slot(own.frame, PyLong_AsLong(top));
    py::object other = std::exchange(own.finish, {})(py::handle(result ? result : Py_None));
    if (result && !other.is_none()) ruda_replace_slot(own.frame, PyLong_AsLong(top), other.ptr());
  }

  // From 3.12 on, another tool can turn the reports off, as a profiler does in some releases. They
  // stay off until the frame calls or ends, which is when this is checked.
  void check_in_step(const Frame& own) {
    if (PY_MINOR_VERSION < 12 || !own.listener) return;
    // 3.12 reports unwinding as a return, from the place where the error first arose.
    if (PY_MINOR_VERSION == 12 && (own.previous < 0 || flow(own) == kJumps)) return;
    int at = position(own.frame);
    // A frame that yields is one instruction further on. In 3.12, a caller is past its caches.
    int furthest = own.previous + (PY_MINOR_VERSION == 12 ? kMaxCaches : 1);
    bool is_next = own.previous >= 0 && at > own.previous && at <= furthest && flow(own) != kJumps;
    if (at != own.previous && (!is_next || has_skipped(own, at + 1))) give_up(kMissed);
  }

  // Whether an instruction that matters lies between the latest one and this one, unreported.
  static bool has_skipped(const Frame& own, int at) {
    PyObject* events = PyTuple_GET_ITEM(own.listing.ptr(), kEvents);
    if (flow(own) == kJumps) return false;
    while (--at > own.previous)
      if (PyList_GET_ITEM(events, at) != Py_None) return true;
    return false;
  }

  void note_new_variables(PyFrameObject* frame, PyObject* listing) {
    for (int at = 0, count = number(listing, kVariableCount); at < count; ++at)
      note_if_new(ruda_frame_slot(frame, at));
  }

  void note_if_new(PyObject* object) {
    if (!object || Py_REFCNT(object) != 1 || is_atom(object) || nesting_ == kMaxNesting) return;
    ++nesting_, note_new(object), --nesting_;
  }

  static py::object call_method(py::handle object, py::handle name, PyObject* argument) {
    PyObject* answer = PyObject_CallMethodOneArg(object.ptr(), name.ptr(), argument);
    if (!answer) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer);
  }

  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  static bool is_atom(PyObject* object) {
    return object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
           PyUnicode_CheckExact(object) || PyFloat_CheckExact(object);
  }

  // Instructions take two bytes each.
  static int position(PyFrameObject* frame) {
#if PY_MINOR_VERSION >= 11
    return PyFrame_GetLasti(frame) >> 1;
#else
    return frame->f_lasti;
#endif
  }

  static Flow flow(const Frame& own) {
    return Flow(PyBytes_AS_STRING(PyTuple_GET_ITEM(own.listing.ptr(), kFlows))[own.previous]);
  }

  static int number(PyObject* tuple, int field) {
    return PyLong_AsLong(PyTuple_GET_ITEM(tuple, field));
  }

  [[noreturn]] void give_up(Text why) {
    watcher_.attr("refuse")(why);
    throw std::logic_error("refusing must raise");
  }

  py::handle watcher_;
  // Python caches the lookups of interned names alone.
  py::object enter_name_ = interned("enter"), leave_name_ = interned("leave");
  py::object listing_name_ = interned("listing");
  // A listener cannot add to this while it runs, since nothing is traced then.
  std::vector<Frame> frames_;
  ska::flat_hash_set<const PyObject*> new_, marked_;
  Reports* reports_ = nullptr;
  inline static thread_local Tracer* running_ = nullptr;
  // The depth within a frame that is passed over with all that it calls.
  int muted_ = 0;
  int nesting_ = 0;
  size_t instructions_ = 0;
};

// A number that changes whenever the class or one of its bases does. It is 0 if there is none.
inline unsigned version_of_class(PyTypeObject* type) {
  static PyObject* name = PyUnicode_InternFromString("__doc__");
  _PyType_Lookup(type, name);  // this gives it one
  return type->tp_version_tag;
}

// The attribute as the class or a base defines it, or else `missing`. It runs no descriptor.
inline py::handle member_of_class(py::type type, py::str name, py::handle missing) {
  PyObject* found = _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type.ptr()), name.ptr());
  return found ? found : missing;
}

}  // namespace ruda
