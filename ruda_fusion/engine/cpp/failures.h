// Results that could not be computed. Reading one raises, until something overwrites all of it.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "callbacks.h"

namespace ruda {

// Gives a storage memory if it has none, and lets everyone read its address.
inline void ensure_memory(StorageImpl& storage) {
  c10::DeviceGuard on(storage.device());
  if (!memory_of(storage)) memory_of(storage) = storage.allocator()->allocate(storage.nbytes());
  allow_access(storage);
}

class Failures {
 public:
  bool empty() const { return table_.empty(); }
  bool contains(StorageImpl* storage) const { return table_.find(storage); }
  void sweep() { table_.sweep(); }

  // Raises if one of the storages has failed.
  void check(const Storages& storages) const {
    if (!empty()) raise_first(storages);
  }

  RARELY void add(StorageImpl& storage, const FailureRef& failure) {
    table_.set(&storage, failure);
    forbid_access(storage, "this tensor was never computed: " + message_of(failure->cause));
  }

  // Prepares a failed storage for being overwritten, and returns its failure.
  RARELY FailureRef clear(StorageImpl& storage) {
    ensure_memory(storage);
    FailureRef failure = *table_.find(&storage);
    table_.erase(&storage);
    return failure;
  }

 private:
  RARELY void raise_first(const Storages& storages) const {
    for (StorageImpl* storage : storages)
      if (const FailureRef* failure = table_.find(storage)) python::raise(*FailureRef(*failure));
  }

  static std::string message_of(const std::exception_ptr& cause) {
    try {
      std::rethrow_exception(cause);
    } catch (const c10::Error& error) {
      return error.what_without_backtrace();
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  WeakTable<FailureRef> table_;
};

}  // namespace ruda
