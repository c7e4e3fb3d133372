// Small things that the whole engine uses: limits, locks, Python references and storages.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "gate.h"
#include "torch_private.h"

// Marks a function that every op passes through. Small ops run with cold caches, so these
// functions lie together, each in one piece.
#define EVERY_OP [[gnu::hot, gnu::noinline, gnu::flatten]]
#define RARELY [[gnu::cold, gnu::noinline]]

namespace ruda {

inline auto& pool =
    *new std::pmr::synchronized_pool_resource({.largest_required_pool_block = 4096});

// An allocator for the small objects that caches and logs keep. `malloc` would scatter them among
// the program's tensors. Each would then keep two freed tensors from merging, so that a tensor that
// grows step by step, as a key-value cache does, would leave a hole at every size.
template <typename T>
struct Pooled {
  using value_type = T;
  Pooled() = default;
  template <typename Other>
  explicit(false) Pooled(const Pooled<Other>&) {}
  bool operator==(const Pooled&) const = default;

  T* allocate(size_t count) { return static_cast<T*>(pool.allocate(count * sizeof(T))); }
  void deallocate(T* items, size_t count) { pool.deallocate(items, count * sizeof(T)); }
};

template <typename T, typename... Args>
std::shared_ptr<T> make_pooled(Args&&... args) {
  return std::allocate_shared<T>(Pooled<T>(), std::forward<Args>(args)...);
}

template <typename T>
using PooledVector = std::vector<T, Pooled<T>>;

using c10::StorageImpl;
using StrongStorage = c10::intrusive_ptr<StorageImpl>;
using WeakStorage = c10::weak_intrusive_ptr<StorageImpl>;
// A log keeps these. A list that outgrows this many is too large for the gaps between tensors.
using Storages = c10::SmallVector<StorageImpl*, 16>;
using Numbers = c10::SmallVector<int64_t, 24>;
using Positions = PooledVector<size_t>;
using Arguments = c10::ArrayRef<c10::IValue>;
using Stack = std::vector<c10::IValue>;
using torch_private::allow_access;
using torch_private::forbid_access;
using torch_private::memory_of;

// A name or a reason. There are few, so they are kept for good and compared as pointers.
using Text = const char*;

// The constants of limits.py, which explains each.
struct Limits {
  size_t flush_window, max_flush_window, window_slack, max_pending_library_calls;
  size_t min_orphan_bytes, min_orphans, max_orphans, sizable_orphan_bytes, max_orphan_bytes;
  size_t max_parked_ops, max_parked_ratio, min_donated_bytes, line_noting_bytes, fresh_bytes;
  size_t max_cached_answers, max_templates, inferences_per_tape, kernel_alignment, max_events;
  size_t cat_group_pieces, appended_parts, min_block_bytes, max_copied_bytes, min_drawn_elements;
  size_t max_scanned_indices;
};
inline Limits limits;

// The key of a cache: some words that describe a call or a trace.
using Key = c10::SmallVector<int64_t, 64>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = key.size();
    for (int64_t word : key) hash = ((hash << 5 | hash >> 59) ^ word) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
  }
};

// A reference to a Python object that can be copied and dropped without holding the GIL.
using PyRef = std::shared_ptr<PyObject>;

// The engine's one lock. Its holder may call Python, so nobody waits for it with the GIL held.
class Lock {
 public:
  void lock() {
    gate.enter();
    if (!mutex_.try_lock()) wait();
  }
  void unlock() {
    mutex_.unlock();
    gate.leave();
  }

 private:
  RARELY void wait() {
    WithoutGil waiting;
    mutex_.lock();
  }

  std::recursive_mutex mutex_;
};

// Sets a flag until the end of a C++ scope.
class ScopedFlag {
 public:
  explicit ScopedFlag(bool& flag) : flag_(flag), before_(flag) { flag = true; }
  ~ScopedFlag() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

// While this is set, the thread's ops and barriers go straight through: it is inside a kernel, or
// inside the engine.
inline thread_local bool passing_through = false;
// The kernel of a lazy device sets this, if that device tells the contexts of the op by itself.
inline thread_local bool is_op_claimed = false;

// A guard under which ops reach their kernels unseen by the engine, modes, autograd and autocast.
// A kernel may still make a view that is conjugated or negated, and pass that to other ops.
struct BelowDispatch {
  ScopedFlag unseen{passing_through};
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
          c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) -
          c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                               c10::DispatchKey::ZeroTensor})};
};

inline StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline StrongStorage share(StorageImpl* storage) {
  return StrongStorage::unsafe_reclaim_from_nonowning(storage);
}

inline at::Tensor tensor_on(StrongStorage storage, c10::ScalarType dtype, c10::IntArrayRef shape,
                            c10::IntArrayRef strides, int64_t offset = 0) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage->device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

// A storage that has its size but no memory yet. This is what a pending result lies in.
inline StrongStorage storage_without_memory(int64_t nbytes, c10::Device device,
                                            c10::Allocator* allocator) {
  return c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), nbytes,
                                          at::DataPtr(nullptr, device), allocator,
                                          /*resizable=*/allocator != nullptr);
}

// A 0-dim CPU tensor.
inline at::Tensor host_scalar(const c10::Scalar& number, c10::ScalarType dtype) {
  return at::detail::scalar_tensor_static(number, dtype, c10::kCPU);
}

// The tensor that PyTorch makes of a Python number, where a schema takes a tensor.
inline at::Tensor wrapped_number(const c10::Scalar& number) {
  at::Tensor tensor = host_scalar(number, number.type());
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

// A note for each of some storages. It keeps no storage alive, and forgets those that have died.
template <typename Note>
class WeakTable {
 public:
  bool empty() const { return notes_.empty(); }
  void clear() {
    if (!empty()) notes_.clear(), sweep_at_ = 0;
  }
  void erase(StorageImpl* storage) { notes_.erase(storage); }

  const Note* find(StorageImpl* storage) const {
    auto found = empty() ? notes_.end() : notes_.find(storage);
    return found == notes_.end() ? nullptr : &found->second.second;
  }

  void set(StorageImpl* storage, Note note) {
    if (notes_.size() >= sweep_at_) sweep();
    notes_.insert_or_assign(storage, std::pair(WeakStorage(share(storage)), std::move(note)));
  }

  // A weak reference keeps a small chunk of the heap, often beside the dead storage's memory. Then
  // `malloc` cannot merge the free blocks around it, and a loop over growing tensors faults in new
  // pages at every step. So sweeps are frequent.
  void sweep() {
    std::erase_if(notes_, [](const auto& item) { return item.second.first.expired(); });
    sweep_at_ = notes_.size() + notes_.size() / 8;
  }

 private:
  // The weak reference also keeps the storage's address from being used again.
  using Entry = std::pair<WeakStorage, Note>;
  std::unordered_map<StorageImpl*, Entry, std::hash<StorageImpl*>, std::equal_to<StorageImpl*>,
                     Pooled<std::pair<StorageImpl* const, Entry>>>
      notes_;
  size_t sweep_at_ = 0;
};

// A program may have shrunk the storage. The engine must ask this before it reads elements itself.
inline bool lies_within_its_storage(const at::Tensor& tensor) {
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
  return end <= tensor.storage().nbytes();
}

}  // namespace ruda
