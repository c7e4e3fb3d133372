// A plan's calls of library ops. As `invoke` in execute.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "support.h"

namespace ruda {

// As in plan.py: a buffer and a type, and among the plan's numbers a shape, strides and an offset.
using Positions = std::vector<size_t>;
using Place = std::tuple<size_t, c10::ScalarType, Positions, Positions, size_t>;

// As `Invocation` in plan.py, for an op whose first result alone is wanted.
struct Invocation {
  c10::OperatorHandle op;
  // The constants, and each operand with its position among them.
  torch::jit::Stack arguments;
  std::vector<std::pair<size_t, Place>> operands;
  Place result;
  size_t after;
  Positions frees;
};

inline at::Tensor tensor_at(const Place& place, const Numbers& numbers, Strong storage) {
  const auto& [_, dtype, shape, strides, offset] = place;
  Numbers sizes, steps;
  for (size_t at : shape) sizes.push_back(numbers[at]);
  for (size_t at : strides) steps.push_back(numbers[at]);
  at::Tensor tensor = tensor_on(c10::Storage(std::move(storage)), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, steps, numbers[offset]);
  return tensor;
}

inline void invoke(const Invocation& step, const Numbers& numbers,
                   c10::SmallVectorImpl<Strong>& buffers) {
  Bare unseen;
  for (size_t buffer : step.frees) buffers[buffer].reset();
  torch::jit::Stack stack = step.arguments;
  for (const auto& [at, place] : step.operands)
    stack[at] = tensor_at(place, numbers, buffers[std::get<0>(place)]);
  step.op.callBoxed(stack);

  const at::Tensor& made = stack[0].toTensor();
  at::Tensor result = tensor_at(step.result, numbers, share(storage_of(made)));
  bool alike = !made.storage_offset() && made.storage().nbytes() == result.nbytes();
  for (int64_t axis = 0; axis < made.dim(); ++axis)
    alike &= made.size(axis) == 1 || made.stride(axis) == result.stride(axis);
  if (!alike) result = made.new_empty_strided(result.sizes(), result.strides()).copy_(made);

  size_t buffer = std::get<0>(step.result);
  if (buffer >= buffers.size()) buffers.resize(buffer + 1);
  if (buffers[buffer])
    std::swap(buffers[buffer]->data_ptr_, storage_of(result)->data_ptr_);
  else
    buffers[buffer] = share(storage_of(result));
}

}  // namespace ruda
