// The storages whose memory a result may take over, once only pending ops hold them.
#pragma once

#include "support.h"

namespace ruda {

// The allocator ties memory to the stream that it was made on, and may wait for other streams that
// used it. So these are only the storages that we saw being made, and that no other stream, library
// or custom op has seen since.
class Donors {
 public:
  bool contains(StorageImpl* storage) const { return streams_.find(storage); }
  void forget(StorageImpl* storage) { streams_.erase(storage); }
  void forget_all() { streams_.clear(); }

  void note_made(StorageImpl* storage) {
    if (storage->nbytes() >= limits.min_donated_bytes) add(storage);
  }

  void note_used(const Storages& storages) {
    if (!streams_.empty()) forget_those_of_other_streams(storages);
  }

 private:
  [[gnu::noinline]] void add(StorageImpl* storage) {
    streams_.set(storage, current_stream(storage->device()));
  }

  [[gnu::noinline]] void forget_those_of_other_streams(const Storages& storages) {
    for (StorageImpl* storage : storages)
      if (auto* own = streams_.find(storage); own && *own != current_stream(own->device()))
        streams_.erase(storage);
  }

  WeakTable<c10::Stream> streams_;
};

}  // namespace ruda
