// The two ops that keep a key-value cache on a CPU: a `cat` that appends, and a repeating `clone`.
//
// They only copy long blocks, which no generated kernel does faster than `memcpy`. And if they were
// deferred, the program would allocate in another order, after which `malloc` is slower to reuse
// the growing blocks. So they run at once. PyTorch spends most of a small one on preparing it, so
// the engine makes those copies itself.
#pragma once

#include <ATen/EmptyTensor.h>

#include <cstring>

#include "ops.h"

namespace ruda {

// Whether the two pieces of a `cat`, of so many bytes, are a cache and its new end.
inline bool is_an_append(size_t first, size_t second) {
  auto [small, large] = std::minmax(first, second);
  return small * limits.appended_parts <= large && small + large < limits.fresh_bytes;
}

// A tensor as contiguous blocks, one for each index of its outer axes.
class Blocks {
 public:
  // The blocks are as long as they can be, but leave at least `min_outer_rank` axes outside.
  Blocks(const at::Tensor& tensor, int64_t min_outer_rank)
      : outer_rank(tensor.dim()), bytes(tensor.itemsize()), tensor_(tensor) {
    c10::IntArrayRef shape = tensor.sizes(), strides = tensor.strides();
    for (int64_t count = 1; outer_rank > min_outer_rank; --outer_rank) {
      int64_t size = shape[outer_rank - 1];
      if (size != 1 && strides[outer_rank - 1] != count) break;
      count *= size, bytes *= size;
    }
  }

  int64_t outer_rank;
  size_t bytes;

  // Whether they are long, and lie within a broadcast axis.
  bool are_repeated() const {
    return outer_rank && tensor_.strides()[outer_rank - 1] == 0 &&
           bytes >= limits.min_block_bytes && tensor_.nbytes() < limits.fresh_bytes;
  }

  // Whether there are any, and they can be read.
  // PyTorch's copy of other types than these may change the bytes, or raise.
  bool can_be_copied() const {
    c10::ScalarType type = tensor_.scalar_type();
    bool is_plain = type == at::kFloat || type == at::kDouble || type == at::kHalf ||
                    type == at::kBFloat16 || c10::isIntegralType(type, /*includeBool=*/false);
    return is_plain && tensor_.numel() && lies_within_its_storage(tensor_);
  }

  // Copies them in order, with `step` bytes from the start of one to that of the next.
  void copy_to(char* destination, size_t step) const {
    copy(static_cast<const char*>(tensor_.const_data_ptr()), 0, destination, step);
  }

 private:
  void copy(const char* source, int64_t axis, char*& destination, size_t step) const {
    if (axis == outer_rank) {
      std::memcpy(destination, source, bytes);
      destination += step;
      return;
    }
    int64_t stride = tensor_.strides()[axis] * tensor_.itemsize();
    for (int64_t at = 0, size = tensor_.sizes()[axis]; at < size; ++at)
      copy(source + at * stride, axis + 1, destination, step);
  }

  const at::Tensor& tensor_;
};

// `copy_blocks` takes the arguments of an op that has passed `is_an_append` or `are_repeated`, and
// returns eager's result. For all that is unusual or invalid it returns an undefined tensor, and
// the op is left to PyTorch. The hooks of all other signatures compile against the first overload.

template <typename... Args>
at::Tensor copy_blocks(const Args&...) {
  return {};
}

// For a `cat` of two pieces.
inline at::Tensor copy_blocks(const at::ITensorListRef& pieces, const int64_t& given_axis) {
  const at::Tensor &first = *pieces.begin(), &second = *++pieces.begin();
  int64_t rank = first.dim(), axis = given_axis < 0 ? given_axis + rank : given_axis;
  if (axis < 0 || axis >= rank || second.dim() != rank || second.dtype() != first.dtype() ||
      first.nbytes() + second.nbytes() > limits.max_copied_bytes ||
      first.suggest_memory_format() != c10::MemoryFormat::Contiguous)
    return {};
  at::DimVector shape(first.sizes());
  shape[axis] = second.size(axis);
  if (!second.sizes().equals(shape)) return {};
  shape[axis] += first.size(axis);

  Blocks heads(first, axis), tails(second, axis);
  size_t step = heads.bytes + tails.bytes;
  if (heads.outer_rank != axis || tails.outer_rank != axis || step < limits.min_block_bytes ||
      !heads.can_be_copied() || !tails.can_be_copied())
    return {};
  at::Tensor result = at::detail::empty_cpu(shape, first.scalar_type());
  char* start = static_cast<char*>(result.mutable_data_ptr());
  heads.copy_to(start, step);
  tails.copy_to(start + heads.bytes, step);
  return result;
}

// For `clone`.
inline at::Tensor copy_blocks(const at::Tensor& source,
                              const std::optional<c10::MemoryFormat>& format) {
  Blocks blocks(source, 0);
  if (format != c10::MemoryFormat::Contiguous || source.nbytes() > limits.max_copied_bytes ||
      !blocks.can_be_copied())
    return {};
  at::Tensor result = at::detail::empty_cpu(source.sizes(), source.scalar_type());
  blocks.copy_to(static_cast<char*>(result.mutable_data_ptr()), blocks.bytes);
  return result;
}

}  // namespace ruda
