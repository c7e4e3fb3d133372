// Everything that the engine needs of PyTorch's private state. To port it, start here.
//
// No other file can reach a private member, since the compiler's access control stays on.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>

namespace ruda::torch_private {

using c10::StorageImpl;

// C++ does not check access in an explicit instantiation, so one can hand out a member pointer.
// After EXPOSE(Name, Class::member), `object.*member(Name{})` is that member.
template <typename Name, auto pointer>
struct Exposed {
  friend constexpr auto member(Name) { return pointer; }
};
#define EXPOSE(Name, qualified)         \
  struct Name {                         \
    friend constexpr auto member(Name); \
  };                                    \
  template struct Exposed<Name, &qualified>

EXPOSE(ThrowsOnAccess, StorageImpl::throw_on_immutable_data_ptr_);
EXPOSE(RefreshChecks, StorageImpl::refresh_has_data_ptr_check);
EXPOSE(ExtraMeta, StorageImpl::extra_meta_);
EXPOSE(Definition, c10::OperatorHandle::operatorDef_);
EXPOSE(Signature, c10::impl::OperatorEntry::cpp_signature_);
EXPOSE(SymSignature, c10::impl::OperatorEntry::sym_cpp_signature_);
EXPOSE(PythonOp, c10::impl::OperatorEntry::py_cache_);
EXPOSE(UnboxedEntry, c10::KernelFunction::unboxed_kernel_func_);
EXPOSE(SymUnboxedEntry, c10::KernelFunction::sym_unboxed_kernel_func_);
EXPOSE(GuardedKernel, c10::SafeKernelFunction::kernel_);
EXPOSE(ThreadObjects, at::impl::ThreadLocalPythonObjects::obj_dict_);
#undef EXPOSE

// ---- Storages

// The storage's memory, whether or not access to it is forbidden.
inline at::DataPtr& memory_of(StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks();
}

// From now on, asking for the storage's address raises an error with this message.
inline void forbid_access(StorageImpl& storage, const std::string& message) {
  storage.get_extra_meta().custom_data_ptr_error_msg_ = message;
  storage.*member(ThrowsOnAccess{}) = true;
  (storage.*member(RefreshChecks{}))();
}

inline void allow_access(StorageImpl& storage) {
  storage.*member(ThrowsOnAccess{}) = false;
  (storage.*member(RefreshChecks{}))();
}

// The heap block that holds that message. It can be moved to another storage, to save a malloc.
using MessageBlock = std::unique_ptr<c10::StorageExtraMeta>;
inline MessageBlock& message_block_of(StorageImpl& storage) { return storage.*member(ExtraMeta{}); }

// Whether this is the storage's only reference. Its Python object, if it ever had one, holds a
// reference too, and is held in return.
inline bool is_sole_owner(const c10::intrusive_ptr<StorageImpl>& storage) {
  PyObject* object = storage->pyobj_slot()->load_pyobj();
  return object ? storage.use_count() == 2 && Py_REFCNT(object) == 1 : storage.use_count() == 1;
}

// ---- Tensors

// The address of the tensor's version counter, which its views share. An inference tensor has none.
inline uintptr_t version_counter_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  static_assert(sizeof counter == sizeof(uintptr_t));
  return *reinterpret_cast<const uintptr_t*>(&counter);
}

// ---- The dispatcher

inline c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op) {
  return (op.*member(Definition{}))->op;
}

// Empties the entry's cache of the op's Python object, to which it holds no reference.
inline void forget_python_op(const c10::OperatorHandle& op) {
  std::construct_at(&(entry_of(op).*member(PythonOp{})));
}

// The kernel that the dispatcher would call for these keys.
inline const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op,
                                             c10::DispatchKeySet keys) {
  return entry_of(op).lookup(keys);
}

inline const c10::KernelFunction& kernel_in(const c10::SafeKernelFunction& guarded) {
  return guarded.*member(GuardedKernel{});
}

// Makes the dispatcher pass over the op's kernel for this key, or call it again.
inline void set_fallthrough(const c10::OperatorHandle& op, c10::DispatchKey key, bool passes_over) {
  const_cast<c10::DispatchKeyExtractor&>(entry_of(op).dispatchKeyExtractor())
      .setOperatorHasFallthroughForKey(key, passes_over);
}

// Gives a boxed kernel an unboxed entry point too, if the op's C++ signature is the one given.
inline void offer_unboxed(const c10::OperatorHandle& op, const c10::impl::CppSignature& signature,
                          void* function, c10::KernelFunction& kernel) {
  const auto& symbolic = entry_of(op).*member(SymSignature{});
  const auto& own = symbolic ? symbolic : entry_of(op).*member(Signature{});
  if (own && own->signature == signature)
    kernel.*(symbolic ? member(SymUnboxedEntry{}) : member(UnboxedEntry{})) = function;
}

// ---- Threads

// The thread-local object of this name, or null. The public way takes two lookups.
inline const std::shared_ptr<c10::SafePyObject>* thread_object(const std::string& name) {
  const auto& objects = at::impl::ThreadLocalPythonObjects::get_state().*member(ThreadObjects{});
  auto found = objects.find(name);
  return found == objects.end() ? nullptr : &found->second;
}

// ---- Virtual methods, as the Itanium C++ ABI lays them out

// The place of a virtual method in its class's vtable.
template <typename Method>
size_t slot_of(Method method) {
  return std::bit_cast<std::array<size_t, 2>>(method)[0] / sizeof(void*);
}

inline void**& vtable_of(const void* object) {
  return *static_cast<void***>(const_cast<void*>(object));
}

// A copy of the interface's part of the object's vtable, which can be changed. It is never freed.
template <typename Interface>
void** copy_of_vtable(const Interface* object) {
  struct Longer : Interface {
    virtual void after_the_last() = 0;
  };
  constexpr size_t kHeader = 2;  // the offset to the whole object, and its type
  size_t count = kHeader + slot_of(&Longer::after_the_last);
  void** copy = new void*[count];
  std::copy_n(vtable_of(object) - kHeader, count, copy);
  return copy + kHeader;
}

// ---- Python objects

// The start of THPVariable and of THPStorage. Their headers would double the time of the build.
template <typename Wrapped>
struct Wrapper {
  PyObject head;
  Wrapped value;
};

// The caller has checked the object's type.
inline const at::Tensor& tensor_in(PyObject* object) {
  return reinterpret_cast<Wrapper<at::Tensor>*>(object)->value;
}

inline StorageImpl* storage_in(PyObject* object) {
  return reinterpret_cast<Wrapper<c10::Storage>*>(object)->value.unsafeGetStorageImpl();
}

}  // namespace ruda::torch_private

// Functions of PyTorch's whose headers are as slow to compile.
namespace pybind11 {
class handle;
class object;
}  // namespace pybind11

namespace at::detail {
C10_IMPORT Tensor scalar_tensor_static(const Scalar&, std::optional<ScalarType>,
                                       std::optional<Device>);
}  // namespace at::detail

namespace torch::jit {
C10_IMPORT pybind11::object toPyObject(c10::IValue value);
C10_IMPORT c10::IValue toIValue(pybind11::handle, const c10::TypePtr&,
                                std::optional<int32_t> length);
}  // namespace torch::jit

namespace torch {
C10_IMPORT void translate_exception_to_python(const std::exception_ptr&);
}  // namespace torch
