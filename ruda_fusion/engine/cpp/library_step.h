// Calls one op of PyTorch's, and takes its results into a plan's buffers.
#pragma once

#include "callbacks.h"

namespace ruda {

inline at::Tensor tensor_at(const BufferView& view, c10::ArrayRef<int64_t> numbers,
                            StrongStorage storage) {
  c10::SmallVector<int64_t, 6> shape, strides;
  for (size_t at : view.shape) shape.push_back(numbers[at]);
  for (size_t at : view.strides) strides.push_back(numbers[at]);
  return tensor_on(std::move(storage), view.dtype, shape, strides, numbers[view.offset]);
}

inline c10::IValue make_argument(const ArgumentRecipe& recipe, const LibraryStep& step,
                                 const PlanInputs& inputs) {
  switch (recipe.kind) {
    case ArgumentRecipe::Constant:
      return recipe.constant;
    case ArgumentRecipe::Operand: {
      const BufferView& view = step.operands[recipe.position];
      return tensor_at(view, inputs.numbers, inputs.buffers[view.buffer]);
    }
    case ArgumentRecipe::Size:
      return inputs.numbers[recipe.position];
    case ArgumentRecipe::Scalar:
      return inputs.scalars[recipe.position];
    case ArgumentRecipe::WrappedScalar:
      return wrapped_number(inputs.scalars[recipe.position]);
    case ArgumentRecipe::HostScalar:
      return host_scalar(inputs.scalars[recipe.position], recipe.dtype);
    case ArgumentRecipe::List:
      break;
  }
  c10::impl::GenericList list(recipe.item_type);
  for (const ArgumentRecipe& item : recipe.items) list.push_back(make_argument(item, step, inputs));
  return list;
}

// The bytes from a tensor's first element past its last.
inline size_t span_of(const at::Tensor& tensor) {
  if (!tensor.numel()) return 0;
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return (last + 1) * tensor.itemsize();
}

// Makes a buffer hold a result that PyTorch computed. The buffer takes over the result's memory if
// that is laid out as the plan expects and is nobody else's, and else gets a copy.
inline void adopt(const at::Tensor& made, const BufferView& view, c10::ArrayRef<int64_t> numbers,
                  StrongStorage& buffer) {
  bool is_shared = made.storage().use_count() > 1;
  at::Tensor result = tensor_at(view, numbers, share(storage_of(made)));
  if (!result.numel()) {
    if (!buffer) buffer = share(storage_of(made));
    return;
  }
  bool fits = !is_shared && made.sizes() == result.sizes() && !made.storage_offset() &&
              made.dtype() == result.dtype() && made.storage().nbytes() == span_of(result);
  for (int64_t axis = 0; fits && axis < made.dim(); ++axis)
    fits = made.size(axis) == 1 || made.stride(axis) == result.stride(axis);
  if (!fits)
    result = made.new_empty_strided(result.sizes(), result.strides(), result.options()).copy_(made);
  if (buffer)
    std::swap(memory_of(*buffer), memory_of(*storage_of(result)));
  else
    buffer = share(storage_of(result));
}

// A guard under which the default type is what it was when the op was recorded.
class DefaultDtypeGuard {
 public:
  explicit DefaultDtypeGuard(c10::ScalarType dtype) {
    if (c10::get_default_dtype_as_scalartype() == dtype) return;
    before_ = c10::get_default_dtype();
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(dtype));
  }
  ~DefaultDtypeGuard() {
    if (before_) c10::set_default_dtype(*before_);
  }

 private:
  std::optional<caffe2::TypeMeta> before_;
};

inline void call_library(const LibraryStep& step, const PlanInputs& inputs,
                         c10::SmallVectorImpl<StrongStorage>& buffers) {
  Stack stack;
  stack.reserve(step.arguments.size());
  for (const ArgumentRecipe& recipe : step.arguments)
    stack.push_back(make_argument(recipe, step, inputs));
  {
    DefaultDtypeGuard as_recorded(step.default_dtype);
    step.op.callBoxed(stack);
  }
  // The results that the plan wants come first. An op in place has none.
  auto wanted = step.results.begin();
  for (const c10::IValue& returned : stack) {
    for_each_tensor(returned, [&](const at::Tensor& made) {
      if (wanted == step.results.end()) return;
      if (std::ranges::count(step.copied_results, wanted->buffer))
        tensor_at(*wanted, inputs.numbers, buffers[wanted->buffer]).copy_(made);
      else
        adopt(made, *wanted, inputs.numbers, buffers[wanted->buffer]);
      ++wanted;
    });
  }
}

}  // namespace ruda
