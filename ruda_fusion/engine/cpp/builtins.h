// Puts a barrier inside a function that is written in C, such as `Tensor.tolist`.
//
// Every Python object for such a function points to one `PyMethodDef`. Changing the C pointer there
// reaches all of them, however early they were looked up, and leaves their identity alone, which
// is how TorchScript and `torch.compile` know them.
#pragma once

#include "engine.h"
#include "to_python.h"

namespace ruda {

class PatchedBuiltins {
 public:
  // From now on, while the engine is active, `function(...)` is `make_wrapper(original)(...)`.
  // Returns `original`: a callable like `function` that passes no barrier.
  static py::object patch(py::handle function, py::handle make_wrapper) {
    bool is_method = Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type);
    TORCH_CHECK(is_method || PyCFunction_Check(function.ptr()), "not a function written in C");
    auto* method = reinterpret_cast<PyMethodDescrObject*>(function.ptr());
    auto* plain = reinterpret_cast<PyCFunctionObject*>(function.ptr());
    PyMethodDef* definition = is_method ? method->d_method : plain->m_ml;
    for (const Patch& done : c10::ArrayRef<Patch>(patches_, count_))
      if (done.patched == definition) return py::reinterpret_borrow<py::object>(done.original);
    TORCH_CHECK(count_ < kMaxPatches && !(definition->ml_flags & METH_METHOD), "cannot patch ",
                definition->ml_name);

    Patch& own = patches_[count_] = {definition, *definition, is_method};
    own.original = is_method ? PyDescr_NewMethod(PyDescr_TYPE(method), &own.definition)
                             : PyCFunction_NewEx(&own.definition, plain->m_self, plain->m_module);
    own.wrapper = make_wrapper(py::handle(own.original)).release().ptr();
    auto entry = entry_points(std::make_index_sequence<kMaxPatches>())[count_++];
    definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry));
    return py::reinterpret_borrow<py::object>(own.original);
  }

 private:
  static constexpr size_t kMaxPatches = 128;

  struct Patch {
    const PyMethodDef* patched;
    // A copy, from before it was patched.
    PyMethodDef definition;
    bool is_method;
    PyObject *original, *wrapper;
  };

  // CPython's calling conventions pass up to four words. Those that one does not use are ignored.
  using EntryPoint = PyObject* (*)(PyObject* self, void*, void*, void*);

  // CPython does not tell a function which definition it was called through, so each has its own.
  template <size_t... numbers>
  static std::array<EntryPoint, kMaxPatches> entry_points(std::index_sequence<numbers...>) {
    return {&entry_point<numbers>...};
  }

  template <size_t number>
  static PyObject* entry_point(PyObject* self, void* first, void* second, void* third) {
    return call(patches_[number], self, first, second, third);
  }

  static PyObject* call(const Patch& patch, PyObject* self, void* first, void* second,
                        void* third) {
    if (!engine::is_active || passing_through) {
      auto original =
          reinterpret_cast<EntryPoint>(reinterpret_cast<void*>(patch.definition.ml_meth));
      return original(self, first, second, third);
    }
    int flags = patch.definition.ml_flags;
    auto* object = static_cast<PyObject*>(first);
    auto* wrapper = patch.is_method ? PyMethod_New(patch.wrapper, self) : Py_NewRef(patch.wrapper);
    if (!wrapper) return nullptr;
    PyObject* result;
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
