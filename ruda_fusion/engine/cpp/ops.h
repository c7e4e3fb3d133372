// What Python has said about an operator, and about one call of it.
#pragma once

#include <algorithm>

#include "operand_check.h"
#include "support.h"

namespace ruda {

// How the recorder treats an operator. kinds.py explains each kind.
enum class OpKind { Free, Allocates, Composite, Opaque, Library, Uncounted, Computes };

// The calls of an operator that may be recorded as simpler ones. kinds.py has the same list.
enum class Decomposition { None, Clone, Cat, Stack, Draw };

// The facts about an operator that hold for all of its calls.
struct OpTraits {
  OpKind kind;
  Text name;
  PyRef func;
  // For each argument: whether it may be written, and whether a number there is a scalar or a size.
  std::vector<bool> is_written, is_scalar, is_size;
  bool has_lowering;
  // Whether the exact values of its scalars decide the shape of its result, as for `arange`.
  bool shaped_by_scalars;
  // Whether it writes all of its first operand, and reads none of it.
  bool overwrites;
  Decomposition decomposition;
};

// A tensor's shape, strides and type. `span` is the bytes from its first element past its last.
struct Layout {
  size_t rank;
  c10::ScalarType dtype;
  c10::IntArrayRef shape, strides;
  int64_t span;

  int64_t itemsize() const { return c10::elementSize(dtype); }
  bool operator==(const Layout&) const = default;
};

// An integer that an op returns: the size of an axis of one of its operands.
struct ReturnedSize {
  size_t position, operand, axis;
};

// A call that can be deferred, with the layouts of its operands and results. `Op` in trace/ops.py
// explains the fields that both have.
struct Op {
  // Equal for ops that differ only in their numbers.
  int64_t shape_free_id;
  // Python's `Op`. If this op came from a shape program, that one still has other numbers, and it
  // is brought up to date only when Python needs it.
  PyRef object;
  bool object_is_outdated = false;
  Text name;
  c10::Device device = c10::kCPU;
  c10::Allocator* allocator;
  // The operands' layouts, then the results'.
  c10::SmallVector<Layout, 3> layouts;
  size_t size_count, operand_count, scalar_count;
  Positions written, outputs, undefined;
  PooledVector<OperandCheck> checks;
  bool elementwise, counts_writes, library;
  std::optional<size_t> unpacked;
  PooledVector<ReturnedSize> integers;

  // The rest changes with the sizes. limits.py explains the last two.
  PooledVector<int64_t> numbers;
  bool flushes_immediately;
  int64_t max_snapshot_bytes;

  // Takes the numbers that `shape_data` in shape_programs.py lists. The layouts point into
  // `numbers`, so a copy of an op needs this call too.
  void resize(c10::ArrayRef<int64_t> shape_data) {
    flushes_immediately = shape_data[0];
    max_snapshot_bytes = shape_data[1];
    const int64_t* span = shape_data.begin() + 2;
    numbers.assign(span + layouts.size(), shape_data.end());
    const int64_t* next = numbers.data() + size_count;
    for (Layout& layout : layouts) {
      layout.shape = {next, layout.rank};
      layout.strides = {next + layout.rank, layout.rank};
      layout.span = *span++;
      next += 2 * layout.rank;
    }
  }

  bool has_a_huge_result() const {
    auto is_huge = [](const Layout& own) { return size_t(own.span) >= limits.line_noting_bytes; };
    return std::any_of(layouts.begin() + operand_count, layouts.end(), is_huge);
  }

  // Whether it moves too few bytes to be worth recording. A lookup touches little of its table, so
  // only its indices and its result count, and only fresh pages cost more than checking them.
  bool is_too_small(int64_t min_bytes) const {
    int64_t largest = 0;
    for (size_t at = 0; at < layouts.size(); ++at)
      if (at >= operand_count || checks.empty() ||
          std::ranges::count(checks, at, &OperandCheck::position))
        largest = std::max(largest, layouts[at].span);
    return largest < (checks.empty() ? min_bytes : int64_t(limits.fresh_bytes));
  }
};

// The answer about a call: the op to record, or else why it runs in PyTorch.
struct OpInference {
  std::shared_ptr<Op> op;
  Text eager_reason;
};

// How a tensor keeps its elements. `TensorKind` in dispatcher.py explains each way.
enum class TensorKind { Plain, Encoded, Hidden };

inline TensorKind kind_of(const at::Tensor& tensor) {
  static const auto ignored =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  uint64_t functionality = (tensor.key_set() - ignored).raw_repr() >> c10::num_backends;
  if (functionality == c10::DispatchKeySet(c10::DispatchKey::Dense).raw_repr() >> c10::num_backends)
    return tensor.has_storage() ? TensorKind::Plain : TensorKind::Hidden;
  bool encoded = tensor.is_neg() || tensor.is_conj() || tensor.is_quantized();
  return encoded && tensor.has_storage() && tensor.layout() == c10::kStrided ? TensorKind::Encoded
                                                                             : TensorKind::Hidden;
}

// Visits each defined tensor in an argument or a result, boxed or not.
template <typename T, typename Visit>
void for_each_tensor(const T& value, Visit&& visit) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (std::is_same_v<T, at::ITensorListRef>) {
    for (const at::Tensor& item : value) for_each_tensor(item, visit);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](const auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    if (value.isTensor()) return for_each_tensor(value.toTensor(), visit);
    if (!value.isList() || value.isIntList()) return;
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

}  // namespace ruda
