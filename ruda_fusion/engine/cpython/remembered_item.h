// A dict lookup that the guards repeat at every call, answered from the last time where possible.
//
// Up to Python 3.12, each change gives a dict a version that no dict has had before. So an equal
// version means the same dict with the same items, and its table need not be read at all.
#pragma once

#include <Python.h>

#include <cstdint>

namespace ruda {

class RememberedItem {
 public:
  // As `PyDict_GetItemWithError`. The key must be the same at every call.
  PyObject* find(PyObject* dict, PyObject* key) {
    uint64_t version = version_of(dict);
    if (version && version == version_) return value_;
    PyObject* value = PyDict_GetItemWithError(dict, key);
    if (value || !PyErr_Occurred()) version_ = version, value_ = value;
    return value;
  }

 private:
  // Zero where dicts have no versions.
  static uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
    _Py_COMP_DIAG_PUSH
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
    _Py_COMP_DIAG_POP
#else
    return 0;
#endif
  }

  uint64_t version_ = 0;
  // The dict keeps it alive for as long as it has that version.
  PyObject* value_ = nullptr;
};

}  // namespace ruda
