// The quick part of the test that an op on a CPU will not raise for a bad index.
//
// To ask Python takes longer than most lookups do, so the engine scans short indices itself.
#pragma once

#include "support.h"

namespace ruda {

// `OperandCheck` in trace/ops.py, with the ends of its safe range.
struct OperandCheck {
  size_t position;
  int64_t start, stop;

  // Whether all of a computed operand lies in the safe range. If that is not so, or the operand is
  // unusual or long, Python decides.
  bool is_plainly_passed_by(const at::Tensor& operand) const {
    if (start >= stop || !operand.is_cpu() || !operand.numel()) return false;
    size_t distinct = 1;
    for (int64_t axis = 0; axis < operand.dim(); ++axis) distinct *= steps_along(operand, axis);
    if (distinct > limits.max_scanned_indices || !lies_within_its_storage(operand)) return false;
    c10::ScalarType type = operand.scalar_type();
    if (type == at::kLong) return holds(operand, operand.const_data_ptr<int64_t>());
    return type == at::kInt && holds(operand, operand.const_data_ptr<int32_t>());
  }

 private:
  // An index that was expanded along an axis, as for `scatter_add`, is read only once.
  static int64_t steps_along(const at::Tensor& operand, int64_t axis) {
    return operand.strides()[axis] ? operand.sizes()[axis] : 1;
  }

  // Whether the range holds the elements from `first` on, along this axis and the later ones.
  template <typename Index>
  bool holds(const at::Tensor& operand, const Index* first, int64_t axis = 0) const {
    int64_t last = operand.dim() - 1;
    while (last >= axis && steps_along(operand, last) == 1) --last;
    if (last < axis) return start <= *first && *first < stop;
    bool all = true;
    int64_t stride = operand.strides()[axis], steps = steps_along(operand, axis);
    for (const Index* at = first; steps--; at += stride)
      all &= axis == last ? start <= *at && *at < stop : holds(operand, at, axis + 1);
    return all;
  }
};

}  // namespace ruda
