// For the guards of a captured function. Python could not list an item without touching it.
#pragma once

#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "support.h"

namespace ruda {

inline const c10::TensorImpl& tensor_in(py::handle object) {
  return *THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl();
}

// Equal for as long as the containers hold the very same objects, and the tensors and storages
// behind the weak references keep their layouts and addresses. Of a longer container only the
// length counts.
inline py::bytes fingerprint(const py::list& containers, size_t longest, const py::list& tensors,
                             const py::list& storages) {
  std::vector<int64_t> words;
  words.reserve(8 * (containers.size() + tensors.size()));
  auto add = [&](const void* pointer) { words.push_back(reinterpret_cast<intptr_t>(pointer)); };
  auto add_address = [&](const c10::Storage& own) {
    add(own.unsafeGetStorageImpl()->data_ptr_.get());
  };

  for (py::handle container : containers) {
    bool is_dict = PyDict_Check(container.ptr());
    size_t length = is_dict ? PyDict_GET_SIZE(container.ptr()) : py::len(container);
    words.push_back(length);
    if (!length || length > longest) continue;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; is_dict && PyDict_Next(container.ptr(), &at, &key, &value);)
      add(key), add(value);
    // An OrderedDict has an order of its own.
    if (!PyDict_CheckExact(container.ptr()))
      for (py::handle item : container) add(item.ptr());
  }

  for (py::handle reference : tensors) {
    py::object object = reference();
    add(Py_TYPE(object.ptr()));
    if (object.is_none()) continue;
    const c10::TensorImpl& tensor = tensor_in(object);
    words.push_back(tensor.key_set().raw_repr());
    if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::NestedTensor)) continue;
    add_address(tensor.unsafe_storage());
    words.insert(words.end(), {tensor.storage_offset(), int64_t(tensor.dtype().toScalarType()),
                               tensor.requires_grad(), tensor.dim()});
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
    words.insert(words.end(), tensor.strides().begin(), tensor.strides().end());
  }

  for (py::handle reference : storages) {
    py::object object = reference();
    object.is_none() ? add(Py_None) : add_address(THPStorage_Unpack(object.ptr()));
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), sizeof(int64_t) * words.size());
}

// Of the tensors behind the weak references. A subclass may keep its gradient anywhere.
inline bool may_hold_gradients(const py::list& tensors) {
  for (py::handle reference : tensors) {
    py::object object = reference();
    if (object.is_none()) continue;
    if (!THPVariable_CheckExact(object.ptr()) || tensor_in(object).grad().defined()) return true;
  }
  return false;
}

}  // namespace ruda
