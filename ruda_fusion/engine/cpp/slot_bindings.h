// What a replay does to many of its storages at once. `slots` are positions in the list of those.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "to_python.h"

namespace ruda {

inline PyObject* in_slot(const py::list& storages, py::handle slot) {
  return PyList_GET_ITEM(storages.ptr(), PyLong_AsSsize_t(slot.ptr()));
}

inline py::bytes addresses(py::list storages, py::list slots) {
  std::string bytes;
  for (py::handle slot : slots) {
    const void* address = torch_private::storage_in(in_slot(storages, slot))->data();
    bytes.append(reinterpret_cast<const char*>(&address), sizeof address);
  }
  return py::bytes(bytes);
}

inline py::list unaligned_slots(py::list storages, py::list slots, uintptr_t alignment) {
  py::list found;
  for (py::handle slot : slots) {
    const void* address = torch_private::storage_in(in_slot(storages, slot))->data();
    if (reinterpret_cast<uintptr_t>(address) % alignment) found.append(slot);
  }
  return found;
}

// Gives each of these slots new memory, as large as it has among the others.
inline void allocate_like(py::list storages, py::list others, py::list slots) {
  for (py::handle slot : slots) {
    const StorageImpl& other = *torch_private::storage_in(in_slot(others, slot));
    c10::DeviceGuard on(other.device());
    c10::Allocator* allocator = allocator_of(other.device());
    StrongStorage made = storage_without_memory(other.nbytes(), other.device(), allocator);
    made->set_data_ptr_noswap(allocator->allocate(other.nbytes()));
    storages[slot] = to_python(made);
  }
}

// For each slot, copies as many bytes as the smaller of its two storages has.
inline void copy_slots(py::list targets, py::list sources, py::list slots) {
  for (py::handle slot : slots) {
    StorageImpl* target = torch_private::storage_in(in_slot(targets, slot));
    StorageImpl* source = torch_private::storage_in(in_slot(sources, slot));
    int64_t count = std::min(target->nbytes(), source->nbytes());
    auto bytes_of = [&](StorageImpl* own) { return tensor_on(share(own), at::kByte, count, 1); };
    bytes_of(target).copy_(bytes_of(source));
  }
}

inline void bind_slots(py::module_& module) {
  module.def("addresses", &addresses);
  module.def("unaligned_slots", &unaligned_slots);
  module.def("allocate_like", &allocate_like);
  module.def("copy_slots", &copy_slots);
  module.def("sizes_of", [](py::list storages) {
    py::list sizes;
    for (py::handle own : storages) sizes.append(torch_private::storage_in(own.ptr())->nbytes());
    return sizes;
  });
  module.def("storages_of", [](py::list tensors) {
    py::list storages;
    for (py::handle own : tensors)
      storages.append(to_python(share(storage_of(torch_private::tensor_in(own.ptr())))));
    return storages;
  });
}

}  // namespace ruda
