// Puts a barrier inside a function that is written in C, such as `Tensor.tolist`.
//
// The function stays the same object, with the same hash. So the barrier stands however early the
// function was looked up, and TorchScript, `torch.compile` and tables of overrides still know it.
#pragma once

#include "engine.h"
#include "to_python.h"

namespace ruda {

class PatchedBuiltins {
 public:
  // From now on `function(...)` is `make_wrapper(original)(...)`, while the engine is watching or
  // else `always`. Returns `original`: a callable like `function` that passes no barrier.
  static py::object patch(py::handle function, py::handle make_wrapper, bool always) {
    bool is_method = Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type);
    TORCH_CHECK(is_method || PyCFunction_Check(function.ptr()), "not a function written in C");
    auto* method = reinterpret_cast<PyMethodDescrObject*>(function.ptr());
    auto* plain = reinterpret_cast<PyCFunctionObject*>(function.ptr());
    PyMethodDef* definition = is_method ? method->d_method : plain->m_ml;
    for (const Patch& done : c10::ArrayRef<Patch>(patches_, count_))
      if (done.function == function.ptr()) return py::reinterpret_borrow<py::object>(done.original);
    TORCH_CHECK(count_ < kMaxPatches && !(definition->ml_flags & METH_METHOD), "cannot patch ",
                definition->ml_name);

    Patch& own = patches_[count_] = {function.inc_ref().ptr(), *definition, always};
    own.original = is_method ? PyDescr_NewMethod(PyDescr_TYPE(method), &own.definition)
                             : PyCFunction_NewEx(&own.definition, plain->m_self, plain->m_module);
    own.wrapper = make_wrapper(py::handle(own.original)).release().ptr();
    MethodEntry entry = method_entries(std::make_index_sequence<kMaxPatches>())[count_++];
    if (is_method) {
      // Every bound method points to this one definition.
      definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry));
    } else {
      // A function's hash comes from its C pointer, so that stays. With no calling convention among
      // the flags, CPython takes no short cut to that pointer, and calls through `vectorcall`.
      plain->m_ml = new PyMethodDef(*definition);
      plain->m_ml->ml_flags &= METH_STATIC;
      plain->vectorcall = function_entry;
    }
    return py::reinterpret_borrow<py::object>(own.original);
  }

 private:
  static constexpr size_t kMaxPatches = 128;

  struct Patch {
    PyObject* function;
    // A copy, from before it was patched.
    PyMethodDef definition;
    bool always;
    PyObject *original, *wrapper;

    bool applies() const { return always || (engine::is_active && !passing_through); }
  };

  // CPython's calling conventions pass up to four words. Those that one does not use are ignored.
  using MethodEntry = PyObject* (*)(PyObject* self, void*, void*, void*);

  // CPython does not tell a method which definition it was called through, so each has its own.
  template <size_t... numbers>
  static std::array<MethodEntry, kMaxPatches> method_entries(std::index_sequence<numbers...>) {
    return {&method_entry<numbers>...};
  }

  template <size_t number>
  static PyObject* method_entry(PyObject* self, void* first, void* second, void* third) {
    return call_method(patches_[number], self, first, second, third);
  }

  static PyObject* function_entry(PyObject* function, PyObject* const* args, size_t count,
                                  PyObject* names) {
    const Patch* patch = patches_;
    while (patch->function != function) ++patch;
    return PyObject_Vectorcall(patch->applies() ? patch->wrapper : patch->original, args, count,
                               names);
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

  inline static Patch patches_[kMaxPatches];
  inline static size_t count_ = 0;
};

}  // namespace ruda
