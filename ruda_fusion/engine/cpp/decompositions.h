// Calls that are recorded as several simpler ones. Those go through the dispatcher again.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "ops.h"

namespace ruda {

// Before an op sees a lazily conjugated or negated view, PyTorch clones it. The compiler knows no
// such views, so the clone becomes one of the memory as it is, and an op in place.
inline at::Tensor clone_of_lazy_view(Arguments values) {
  const at::Tensor& view = values[0].toTensor();
  at::Tensor plain = tensor_on(share(storage_of(view)), view.scalar_type(), view.sizes(),
                               view.strides(), view.storage_offset());
  at::Tensor copy = plain.clone(values[1].toOptional<c10::MemoryFormat>());
  if (view.is_conj()) copy.conj_physical_();
  if (view.is_neg()) copy.neg_();
  return copy;
}

// The result of a `cat` or a `stack`, written by groups of a fixed number of pieces. The last group
// may repeat some. So no plan or kernel depends on the number of pieces. `flush` ends each group.
class GroupedCat {
 public:
  GroupedCat(Arguments values, bool stacks)
      : pieces_(values[0].toTensorVector()), dim_(values[1].toInt()) {
    int64_t rank = pieces_[0].dim() + stacks;
    if (dim_ < -rank || dim_ >= rank) return;
    dim_ += dim_ < 0 ? rank : 0;
    // With one row-major piece, the result is row-major.
    if (!is_row_major(pieces_[0])) return;
    for (at::Tensor& piece : pieces_) {
      if (piece.dim() + stacks != rank) return;
      if (stacks) piece = piece.unsqueeze(dim_);
      if (!is_like_the_first(piece)) return;
      ends_.push_back(ends_.back() + piece.size(dim_));
    }
  }

  // Anything unusual, such as a bad shape, is left to the ordinary way.
  bool is_regular() const { return ends_.size() > pieces_.size() && is_row_major(pieces_[0]); }

  at::Tensor write(c10::function_ref<void(const at::Tensor&)> flush) const {
    at::DimVector shape(pieces_[0].sizes());
    shape[dim_] = ends_.back();
    at::Tensor result = at::empty(shape, pieces_[0].options());
    size_t count = limits.cat_group_pieces;
    for (size_t next = 0; next < pieces_.size(); next += count) {
      size_t first = std::min(next, pieces_.size() - count);
      at::Tensor part = result.narrow(dim_, ends_[first], ends_[first + count] - ends_[first]);
      at::cat_out(part, at::TensorList(pieces_).slice(first, count), dim_);
      flush(result);
    }
    return result;
  }

 private:
  static bool is_row_major(const at::Tensor& tensor) {
    return tensor.suggest_memory_format() == c10::MemoryFormat::Contiguous;
  }

  bool is_like_the_first(const at::Tensor& piece) const {
    const at::Tensor& first = pieces_[0];
    for (int64_t axis = 0; axis < piece.dim(); ++axis)
      if (axis != dim_ && piece.size(axis) != first.size(axis)) return false;
    return piece.numel() && piece.dtype() == first.dtype() && piece.device() == first.device();
  }

  std::vector<at::Tensor> pieces_;
  int64_t dim_;
  // Where each piece begins, and where the last one ends.
  std::vector<int64_t> ends_{0};
};

}  // namespace ruda
