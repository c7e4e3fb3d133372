// Reads the variables and the stack of a frame that is being traced.
//
// This is C, since CPython's internal headers are not valid C++. On a version that is not listed
// here it reads nothing, and bytecode.py sees to it that no frame is traced.
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <frameobject.h>

#define MINOR PY_MINOR_VERSION

#if MINOR > 14 || defined(Py_GIL_DISABLED)
PyObject* ruda_frame_slot(PyFrameObject* frame, int index) { return NULL; }
#else

#if MINOR >= 11
#include <internal/pycore_frame.h>
#endif
#if MINOR >= 14
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#endif

// A borrowed reference, or null for an empty slot. The variables come first, and then the stack. A
// negative index counts from the top of the stack, which 3.12 and 3.13 do not store for a tracer.
PyObject* ruda_frame_slot(PyFrameObject* frame, int index) {
#if MINOR == 10
  return index < 0 ? frame->f_valuestack[frame->f_stackdepth + index] : frame->f_localsplus[index];
#elif MINOR == 11
  return frame->f_frame->localsplus[index < 0 ? frame->f_frame->stacktop + index : index];
#elif MINOR < 14
  return index < 0 ? NULL : frame->f_frame->localsplus[index];
#else
  _PyInterpreterFrame* data = frame->f_frame;
  _PyStackRef slot = index < 0 ? data->stackpointer[index] : data->localsplus[index];
  if (PyStackRef_IsNull(slot) || PyStackRef_IsTaggedInt(slot)) return NULL;
  return PyStackRef_AsPyObjectBorrow(slot);
#endif
}

#endif
