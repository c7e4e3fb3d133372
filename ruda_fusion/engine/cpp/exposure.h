// The memory that something outside PyTorch can see, and so may read or write at any time.
#pragma once

#include "support.h"

namespace ruda {

// Another library holds some memory for as long as this lives. exports.py keeps it alive.
struct Loan {};

class Exposure {
 public:
  bool contains(StorageImpl& storage) const {
    const Loans* loans = lent_.find(&storage);
    // Such memory is from numpy, a buffer, DLPack or a file, or is pinned or shared.
    const at::DataPtr& memory = memory_of(storage);
    if (memory.get() != memory.get_context()) return true;
    if (!storage.resizable() && !(loans && loans->was_resizable)) return true;
    return (loans && !std::ranges::all_of(loans->all, &std::weak_ptr<Loan>::expired)) ||
           addressed_.find(&storage);
  }

  // `Tensor.numpy` makes a storage unresizable for good, and so makes it look like numpy's own.
  // `was_resizable` tells the two apart.
  void lend(StorageImpl* storage, const std::shared_ptr<Loan>& loan, bool was_resizable) {
    const Loans* known = lent_.find(storage);
    Loans loans = known ? *known : Loans();
    std::erase_if(loans.all, [](const auto& old) { return old.expired(); });
    loans.all.push_back(loan);
    loans.was_resizable |= was_resizable;
    lent_.set(storage, std::move(loans));
  }

  // Nothing tells when an address is no longer used, so it counts until the last context ends.
  void note_address_taken(StorageImpl* storage) { addressed_.set(storage, true); }
  void forget_addresses() { addressed_.clear(); }

 private:
  struct Loans {
    std::vector<std::weak_ptr<Loan>> all;
    bool was_resizable = false;
  };

  WeakTable<Loans> lent_;
  WeakTable<bool> addressed_;
};

}  // namespace ruda
