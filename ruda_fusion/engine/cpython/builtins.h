// Puts a barrier inside a function that is written in C, such as `Tensor.tolist`.
//
// The function stays the same object, with the same hash. So the barrier stands however early the
// function was looked up, and TorchScript, `torch.compile` and tables of overrides still know it.
#pragma once

#include "../cpp/engine.h"
#include "../cpp/to_python.h"

namespace ruda {

class PatchedBuiltins {
 public:
  // From now on `function(...)` is `make_wrapper(original)(...)`, while the engine is watching or
  // else `always`. Returns `original`: a callable like `function` that passes no barrier.
  static py::object patch(py::handle function, py::handle make_wrapper, bool always) {
    static py::dict& originals = *new py::dict();  // by the addresses of the patched functions
    py::int_ key(reinterpret_cast<uintptr_t>(function.ptr()));
    if (originals.contains(key)) return originals[key];
    PyObject* own = function.inc_ref().ptr();
    Patch& patch = *new Patch{.always = always};
    auto wrap = [&](PyObject* original) {
      if (!original) throw py::error_already_set();
      patch.original = original;
      patch.wrapper = make_wrapper(py::handle(original)).release().ptr();
    };
    if (Py_IS_TYPE(own, &PyMethodDescr_Type)) {
      // Every bound method points to this one definition.
      PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(own)->d_method;
      TORCH_CHECK(method_count_ < kMaxMethods && !(definition.ml_flags & METH_METHOD),
                  "cannot patch ", definition.ml_name);
      wrap(PyDescr_NewMethod(PyDescr_TYPE(own), &(patch.definition = definition)));
      methods_[method_count_] = &patch;
      MethodEntry entry = method_entries(std::make_index_sequence<kMaxMethods>())[method_count_++];
      definition.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry));
    } else if (Py_IS_TYPE(own, &PyGetSetDescr_Type)) {
      // Of an attribute, it is the setter that is patched, or the getter if it has no setter.
      PyGetSetDef& definition = *reinterpret_cast<PyGetSetDescrObject*>(own)->d_getset;
      py::object copy = py::reinterpret_steal<py::object>(
          PyDescr_NewGetSet(PyDescr_TYPE(own), new PyGetSetDef(definition)));
      wrap(PyObject_GetAttrString(copy.ptr(), definition.set ? "__set__" : "__get__"));
      TORCH_CHECK(!definition.closure, "cannot patch ", definition.name);
      if (definition.set)
        patch.set = std::exchange(definition.set, set_entry);
      else
        patch.get = std::exchange(definition.get, get_entry);
      definition.closure = &patch;
    } else {
      // A function's hash comes from its C pointer, so that stays. With no calling convention among
      // the flags, CPython takes no short cut to that pointer, and calls through `vectorcall`.
      TORCH_CHECK(PyCFunction_Check(own), "not a function written in C");
      auto& plain = *reinterpret_cast<PyCFunctionObject*>(own);
      wrap(PyCMethod_New(plain.m_ml, plain.m_self, plain.m_module, PyCFunction_GET_CLASS(own)));
      patch.definition = *std::exchange(plain.m_ml, &patch.definition);
      patch.definition.ml_flags &= METH_STATIC;
      plain.vectorcall = function_entry;
    }
    originals[key] = py::handle(patch.original);
    return originals[key];
  }

 private:
  static constexpr size_t kMaxMethods = 64;

  struct Patch {
    // For a method, a copy from before it was patched. For a function, its new definition.
    PyMethodDef definition;
    getter get;
    setter set;
    bool always;
    PyObject *original, *wrapper;

    bool applies() const { return always || (engine::is_active && !passing_through); }
  };

  // CPython's calling conventions pass up to four words. Those that one does not use are ignored.
  using MethodEntry = PyObject* (*)(PyObject* self, void*, void*, void*);

  // CPython does not tell a method which definition it was called through, so each has its own.
  template <size_t... numbers>
  static std::array<MethodEntry, kMaxMethods> method_entries(std::index_sequence<numbers...>) {
    return {&method_entry<numbers>...};
  }

  template <size_t number>
  static PyObject* method_entry(PyObject* self, void* first, void* second, void* third) {
    return call_method(*methods_[number], self, first, second, third);
  }

  static PyObject* function_entry(PyObject* function, PyObject* const* args, size_t count,
                                  PyObject* names) {
    auto* patch = reinterpret_cast<Patch*>(reinterpret_cast<PyCFunctionObject*>(function)->m_ml);
    return PyObject_Vectorcall(patch->applies() ? patch->wrapper : patch->original, args, count,
                               names);
  }

  static PyObject* get_entry(PyObject* self, void* closure) {
    const Patch& patch = *static_cast<Patch*>(closure);
    return patch.applies() ? PyObject_CallOneArg(patch.wrapper, self) : patch.get(self, nullptr);
  }

  static int set_entry(PyObject* self, PyObject* value, void* closure) {
    const Patch& patch = *static_cast<Patch*>(closure);
    if (!value || !patch.applies()) return patch.set(self, value, nullptr);
    auto result = py::reinterpret_steal<py::object>(
        PyObject_CallFunctionObjArgs(patch.wrapper, self, value, nullptr));
    return result ? 0 : -1;
  }

  static PyObject* call_method(const Patch& patch, PyObject* self, void* first, void* second,
                               void* third) {
    if (!patch.applies()) {
      auto original =
          reinterpret_cast<MethodEntry>(reinterpret_cast<void*>(patch.definition.ml_meth));
      return original(self, first, second, third);
    }
    int flags = patch.definition.ml_flags;
    auto* object = static_cast<PyObject*>(first);
    PyObject *wrapper = PyMethod_New(patch.wrapper, self), *result;
    if (!wrapper) return nullptr;
    if (flags & METH_FASTCALL) {
      auto* names = flags & METH_KEYWORDS ? static_cast<PyObject*>(third) : nullptr;
      result = PyObject_Vectorcall(wrapper, static_cast<PyObject**>(first),
                                   reinterpret_cast<size_t>(second), names);
    } else if (flags & METH_VARARGS) {
      auto* keywords = flags & METH_KEYWORDS ? static_cast<PyObject*>(second) : nullptr;
      result = PyObject_Call(wrapper, object, keywords);
    } else {
      result = flags & METH_O ? PyObject_CallOneArg(wrapper, object) : PyObject_CallNoArgs(wrapper);
    }
    Py_DECREF(wrapper);
    return result;
  }

  inline static Patch* methods_[kMaxMethods];
  inline static size_t method_count_ = 0;
};

}  // namespace ruda
