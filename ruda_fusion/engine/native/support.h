// Locks, references to Python objects, and the private state of a storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

// Small ops run with cold caches, so what each one passes through lies together, in one piece.
#define EVERY_OP [[gnu::hot, gnu::noinline, gnu::flatten]]

namespace ruda {

using c10::StorageImpl;
using Strong = c10::intrusive_ptr<StorageImpl>;
using Weak = c10::weak_intrusive_ptr<StorageImpl>;
using Storages = c10::SmallVector<StorageImpl*, 6>;
using Numbers = c10::SmallVector<int64_t, 24>;
using Key = c10::SmallVector<int64_t, 64>;

// As limits.py.
struct Limits {
  size_t window, longest_window, slack;
  size_t orphans, orphan_bytes, most_orphan_bytes, least_reused_bytes, most_answers, alignment;
  size_t asks_per_tape, most_orphans, most_kept, kept_ratio, fresh_bytes, huge_paged_bytes;
  size_t most_calls, lined_bytes, most_events;
};
inline Limits limits;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = key.size();
    for (int64_t word : key) hash = ((hash << 5 | hash >> 59) ^ word) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
  }
};

// A Python object that can be copied and dropped without holding the interpreter's lock.
using Held = std::shared_ptr<PyObject>;

inline Held hold(py::object object) {
  return Held(object.release().ptr(), [](PyObject* pointer) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(pointer);
  });
}

inline py::object object_of(const Held& held) {
  return held ? py::reinterpret_borrow<py::object>(held.get()) : py::none();
}

// Fills the fields from the items of a tuple, in order.
template <typename... Fields>
void unpack(py::handle tuple, Fields&... fields) {
  py::iterator item = py::iter(tuple);
  ((fields = item->cast<Fields>(), ++item), ...);
}

// Names and reasons are few, so they are kept for good and passed as pointers.
using Text = const char*;

inline Text intern(const std::string& text) {
  static auto* texts = new std::unordered_set<std::string>();  // guarded by the interpreter's lock
  return texts->insert(text).first->c_str();
}

// The holder of this lock may call Python, so nobody waits for it while holding Python's.
class Lock {
 public:
  void lock() {
    if (!mutex_.try_lock()) wait();
  }
  void unlock() { mutex_.unlock(); }

 private:
  [[gnu::cold, gnu::noinline]] void wait() {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check()) released.emplace();
    mutex_.lock();
  }

  std::recursive_mutex mutex_;
};

// Sets a thread's flag for a scope.
class Raised {
 public:
  explicit Raised(bool& flag) : flag_(flag), before_(flag) { flag = true; }
  ~Raised() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

// Ops that this thread issues go straight to their kernels: it is inside one, or inside us.
inline thread_local bool inside = false;

// Neither we nor a mode, autograd or autocast see the ops of this scope.
struct Bare {
  Raised unseen{inside};
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
          c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python)};
};

// Without a shape yet.
inline at::Tensor tensor_on(c10::Storage&& storage, c10::ScalarType dtype) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  c10::scalarTypeToTypeMeta(dtype));
}

// While a storage is forbidden, asking for its address raises. PyTorch's public call for this
// would also free the memory, so the build turns access control off.
inline void forbid(StorageImpl& storage, const std::string& why) {
  storage.throw_on_immutable_data_ptr_ = true;
  storage.get_extra_meta().custom_data_ptr_error_msg_ = why;
  storage.refresh_has_data_ptr_check();
}

inline void allow(StorageImpl& storage) {
  storage.throw_on_immutable_data_ptr_ = false;
  storage.refresh_has_data_ptr_check();
}

// A storage's Python object, if it ever had one, holds a reference too, and is held in return.
inline bool is_orphan(const Strong& storage) {
  PyObject* object = storage->pyobj_slot()->load_pyobj();
  return object ? storage.use_count() == 2 && Py_REFCNT(object) == 1 : storage.use_count() == 1;
}

// Memory from numpy, a buffer, DLPack or a file, or that is pinned or shared between processes.
inline bool is_foreign(StorageImpl& storage) {
  const at::DataPtr& data = storage._mutable_data_ptr_no_checks();
  return !storage.resizable() || data.get() != data.get_context();
}

inline StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline Strong share(StorageImpl* storage) { return Strong::unsafe_reclaim_from_nonowning(storage); }

}  // namespace ruda
