// Checks that all which a recorded call read is as it was. replay/guards/program.py writes these
// programs, and explains each load and each check.
//
// An instruction loads one object, from the result of an earlier one, and checks it. The program
// holds no reference to the user's objects: it finds them anew from the call's arguments.
#pragma once

#include "../cpython/footprint.h"
#include "../cpython/remembered_item.h"
#include "size_program.h"

namespace ruda {

enum class Load : uint8_t { Root, Constant, InstanceDict, Item, Index, Attribute, Apply, Ask };
enum class Demand : uint8_t { Nothing, Is, Equal, Same, Type, Class, Integer, Alike };

// It is small, since a model has thousands and a run's time goes to cache misses.
struct GuardInstruction {
  Load load;
  Demand check;
  // Whether the next of the program's `signatures` is checked too.
  bool has_signature;
  uint32_t source;
  union {
    PyObject* operand;
    Py_ssize_t position;
  };
  // This and the operand are borrowed. The program keeps them alive, or an earlier check proves
  // that.
  PyObject* expected;
  // For `Same` and `Alike` a register, and for `Class` a version.
  uint32_t number;
  // A container's length, unless it is negative.
  int32_t length;
};

// An input tensor's place in a window. Those of one family share a version counter.
struct WindowMember {
  size_t source;
  int64_t offset_bytes, family;
};

// The bytes of a storage that some input tensors view. It is one slot of the recorded graph.
struct Window {
  size_t slot;
  bool is_written;
  std::vector<WindowMember> members;
};

// So many words of a tensor's description come before its sizes and strides.
inline constexpr size_t kFixedWords = 5;

// All that a recorded graph depends on of an input tensor, other than where it lies.
inline void describe_tensor(const at::Tensor& tensor, Numbers& words) {
  const c10::TensorImpl& own = *tensor.unsafeGetTensorImpl();
  bool requires_grad = own.requires_grad();
  words.assign({int64_t(own.key_set().raw_repr()), int64_t(own.dtype().toScalarType()),
                own.device().index(), requires_grad, requires_grad && tensor.is_leaf()});
  if (!own.has_storage() || own.key_set().has(c10::DispatchKey::NestedTensor)) return;
  words.append(own.sizes().begin(), own.sizes().end());
  words.append(own.strides().begin(), own.strides().end());
}

class GuardProgram {
 public:
  std::vector<GuardInstruction> instructions;
  // A negative size or stride may be any number, and was `~word` in the recorded call.
  std::vector<std::vector<int64_t>> signatures;
  std::vector<Window> windows;
  // The number of `Type` checks.
  size_t distinct_count = 0;
  // What a load gives if there is nothing, and what stands for an argument that is not known.
  PyObject *missing, *unknown;

  // The objects of one run. It holds a reference to each.
  struct Registers : std::vector<PyObject*> {
    ~Registers();
  };

  // Returns the position of the first instruction that fails, or else -1. It collects the numbers
  // that may vary: the free words of signatures, and those of `Integer` checks.
  int64_t run(c10::ArrayRef<PyObject*> roots, Registers& registers, Numbers& varying) const;

  // A storage for each window, or none if one does not fit, or overlaps another that is written.
  std::optional<std::vector<StrongStorage>> find_windows(const Registers& registers,
                                                         c10::ArrayRef<int64_t> sizes) const;

 private:
  PyObject* load(const GuardInstruction& own, c10::ArrayRef<PyObject*> roots,
                 const Registers& registers) const;

  // For each instruction, its object in the latest run. The GIL guards it.
  mutable std::vector<Footprint> footprints_;
  // For each instruction, what it last found in a dict.
  mutable std::vector<RememberedItem> items_;
};

}  // namespace ruda
