// Reads and writes the variables and the stack of a frame that is being traced.
//
// This is C, since CPython's internal headers are not valid C++. On a version that is not listed
// here it reads nothing, and bytecode.py sees to it that no frame is traced.
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <frameobject.h>

#define MINOR PY_MINOR_VERSION

#if MINOR > 14 || defined(Py_GIL_DISABLED)
PyObject* ruda_frame_slot(PyFrameObject* frame, int index) { return NULL; }
void ruda_replace_slot(PyFrameObject* frame, int index, PyObject* value) {}
PyObject* ruda_unshared_int(long value) { return PyLong_FromLong(value); }
#else

#if MINOR >= 11
#include <internal/pycore_frame.h>
#endif
#if MINOR >= 14
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#endif

#if MINOR >= 14
typedef _PyStackRef Slot;
#else
typedef PyObject* Slot;
#endif

// The variables come first, and then the stack. A negative index counts from the top of the stack,
// which 3.12 and 3.13 do not store for a tracer.
static Slot* slot_at(PyFrameObject* frame, int index) {
#if MINOR == 10
  return (index < 0 ? frame->f_valuestack + frame->f_stackdepth : frame->f_localsplus) + index;
#elif MINOR == 11
  return frame->f_frame->localsplus + (index < 0 ? frame->f_frame->stacktop : 0) + index;
#elif MINOR < 14
  return index < 0 ? NULL : frame->f_frame->localsplus + index;
#else
  return (index < 0 ? frame->f_frame->stackpointer : frame->f_frame->localsplus) + index;
#endif
}

// A borrowed reference, or null for an empty slot.
PyObject* ruda_frame_slot(PyFrameObject* frame, int index) {
  Slot* slot = slot_at(frame, index);
#if MINOR >= 14
  if (PyStackRef_IsNull(*slot) || PyStackRef_IsTaggedInt(*slot)) return NULL;
  return PyStackRef_AsPyObjectBorrow(*slot);
#else
  return slot ? *slot : NULL;
#endif
}

// The slot must not be empty.
void ruda_replace_slot(PyFrameObject* frame, int index, PyObject* value) {
  Slot *slot = slot_at(frame, index), old = *slot;
#if MINOR >= 14
  *slot = PyStackRef_FromPyObjectNew(value);
  PyStackRef_CLOSE(old);
#else
  *slot = Py_NewRef(value);
  Py_DECREF(old);
#endif
}

// A new object for an integer other than 0. CPython hands out one shared object for each small
// integer, so this makes a larger one of the same sign, and overwrites its only digit.
PyObject* ruda_unshared_int(long value) {
  if (value < -1000 || value > 1000) return PyLong_FromLong(value);
  PyLongObject* made = (PyLongObject*)PyLong_FromLong(value < 0 ? -1000 : 1000);
#if MINOR >= 12
  if (made) made->long_value.ob_digit[0] = labs(value);
#else
  if (made) made->ob_digit[0] = labs(value);
#endif
  return (PyObject*)made;
}

#endif
