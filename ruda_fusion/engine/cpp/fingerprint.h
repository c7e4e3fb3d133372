// Fast checks for the guards of a captured function. Python cannot list an item without touching
// it, and a model has thousands.
#pragma once

#include "engine.h"

namespace ruda {

// The object behind a weak reference, or None. The GIL keeps it alive for the caller.
inline PyObject* referent_of(PyObject* reference) {
  PyObject* object = PyObject_CallNoArgs(reference);
  Py_DECREF(object);
  return object;
}

inline c10::ArrayRef<PyObject*> items_of(PyObject* list) {
  return {PySequence_Fast_ITEMS(list), static_cast<size_t>(PyList_GET_SIZE(list))};
}

// Returns bytes that stay equal for as long as the containers hold the very same objects, and the
// tensors and storages behind the weak references keep their layouts and addresses. Of a container
// with more than `max_items` only the length counts.
PyObject* engine::fingerprint(PyObject* containers, size_t max_items, PyObject* tensors,
                              PyObject* storages) {
  std::vector<int64_t> words;
  words.reserve(8 * (items_of(containers).size() + items_of(tensors).size()));
  auto add = [&](const void* pointer) { words.push_back(reinterpret_cast<intptr_t>(pointer)); };

  for (PyObject* container : items_of(containers)) {
    bool is_dict = PyDict_Check(container);
    Py_ssize_t length = is_dict ? PyDict_GET_SIZE(container) : PyObject_Length(container);
    if (length < 0) return nullptr;
    words.push_back(length);
    if (!length || size_t(length) > max_items) continue;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; is_dict && PyDict_Next(container, &at, &key, &value);)
      add(key), add(value);
    if (PyDict_CheckExact(container)) continue;  // an OrderedDict has an order of its own
    PyObject* items = PySequence_List(container);
    if (!items) return nullptr;
    for (PyObject* item : items_of(items)) add(item);
    Py_DECREF(items);
  }

  for (PyObject* reference : items_of(tensors)) {
    PyObject* object = referent_of(reference);
    add(Py_TYPE(object));
    if (object == Py_None) continue;
    const at::Tensor& wrapped = torch_private::tensor_in(object);
    const c10::TensorImpl& tensor = *wrapped.unsafeGetTensorImpl();
    words.push_back(tensor.key_set().raw_repr());
    if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::NestedTensor)) continue;
    add(memory_of(*storage_of(wrapped)).get());
    words.insert(words.end(), {tensor.storage_offset(), int64_t(tensor.dtype().toScalarType()),
                               tensor.requires_grad(), tensor.dim()});
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
    words.insert(words.end(), tensor.strides().begin(), tensor.strides().end());
  }

  for (PyObject* reference : items_of(storages)) {
    PyObject* object = referent_of(reference);
    add(object == Py_None ? object : memory_of(*torch_private::storage_in(object)).get());
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                   sizeof(int64_t) * words.size());
}

// Returns false only if none of the tensors behind the weak references has a gradient. A subclass
// may keep its gradient anywhere.
bool engine::may_hold_gradients(PyObject* tensors, c10::ArrayRef<PyTypeObject*> plain_types) {
  for (PyObject* reference : items_of(tensors)) {
    PyObject* object = referent_of(reference);
    if (object == Py_None) continue;
    if (!std::ranges::count(plain_types, Py_TYPE(object)) ||
        torch_private::tensor_in(object).unsafeGetTensorImpl()->grad().defined())
      return true;
  }
  return false;
}

}  // namespace ruda
