// What Python has said about ops and calls, and the key that a call is looked up by.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "support.h"

namespace ruda {

// As `Kind` in kinds.py.
enum class Kind { Free = 1, Composite, Opaque, Library, Uncounted, Computes };

struct Traits {
  Kind kind;
  Text name;
  Held func;
  // For each argument: whether it may be written, and whether a number there is a scalar or a size.
  std::vector<bool> written, scalar, size;
  bool fusible, shaped_by_scalars, overwrites;
};

struct Layout {
  size_t rank;
  c10::ScalarType dtype;
  c10::IntArrayRef shape, strides;
  int64_t span;

  int64_t itemsize() const { return c10::elementSize(dtype); }
  bool operator==(const Layout&) const = default;
};

// As `Op` in trace.py.
struct Op {
  // Ops that differ only in their numbers have one family.
  int64_t family;
  // A stand-in is another op of the family. It serves until Python needs this one.
  Held object;
  bool stand_in = false;
  Text name;
  c10::Device device = c10::kCPU;
  c10::Allocator* allocator;
  c10::SmallVector<Layout, 3> layouts;
  size_t sizes, operands, scalars;
  std::vector<size_t> written, outputs, undefined, checked;
  bool elementwise, counts_writes, library, urgent;
  std::optional<size_t> unpacked;
  std::vector<std::tuple<size_t, size_t, size_t>> integers;
  int64_t snapshot_bytes;
  std::vector<int64_t> numbers;

  // From `figures` in resizing.py. The layouts point into `numbers`, so a copy needs this too.
  void resize(c10::ArrayRef<int64_t> figures) {
    numbers.assign(figures.begin(), figures.end() - layouts.size() - 2);
    const int64_t *next = numbers.data() + sizes, *rest = figures.begin() + numbers.size();
    for (Layout& layout : layouts) {
      layout.shape = {next, layout.rank};
      layout.strides = {next + layout.rank, layout.rank};
      layout.span = *rest++;
      next += 2 * layout.rank;
    }
    urgent = rest[0];
    snapshot_bytes = rest[1];
  }

  // As in limits.py.
  bool has_a_huge_result() const {
    auto is_huge = [](const Layout& layout) { return size_t(layout.span) >= limits.lined_bytes; };
    return std::any_of(layouts.begin() + operands, layouts.end(), is_huge);
  }

  bool is_too_small(int64_t least_bytes) const {
    int64_t most = 0;
    for (size_t at = 0; at < layouts.size(); ++at)
      if (at >= operands || checked.empty() || std::ranges::count(checked, at))
        most = std::max(most, layouts[at].span);
    return most < (checked.empty() ? least_bytes : int64_t(limits.fresh_bytes));
  }
};

// An op, or else why the call runs at once.
struct Verdict {
  std::shared_ptr<Op> op;
  Text reason;
};

// The edges of `scalar_range` in request.py. A long double holds every int64 on x86 and Linux Arm.
inline std::vector<long double> scalar_edges;

inline int64_t scalar_range(long double value) {
  if (std::isnan(value)) return -1;
  auto [low, high] = std::equal_range(scalar_edges.begin(), scalar_edges.end(), value);
  return (low - scalar_edges.begin()) + (high - scalar_edges.begin());
}

// As `Storing` in dispatcher.py.
enum class Storing { Plain, Encoded, Hidden };

inline Storing storing(const at::Tensor& tensor) {
  static const auto ignored =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  uint64_t functions = (tensor.key_set() - ignored).raw_repr() >> c10::num_backends;
  if (functions == c10::DispatchKeySet(c10::DispatchKey::Dense).raw_repr() >> c10::num_backends)
    return tensor.has_storage() ? Storing::Plain : Storing::Hidden;
  bool encoded = tensor.is_neg() || tensor.is_conj() || tensor.is_quantized();
  return encoded && tensor.has_storage() && tensor.layout() == c10::kStrided ? Storing::Encoded
                                                                             : Storing::Hidden;
}

// In an argument or a result, boxed or not.
template <typename T, typename Visit>
void for_each_tensor(const T& value, Visit&& visit) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](const auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    if (value.isTensor()) return for_each_tensor(value.toTensor(), visit);
    if (!value.isList() || value.isIntList()) return;
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// As `Call` in calls.py: the operands, the scalars, and a key for everything else.
class Call {
 public:
  // It ends with the call's sizes and strides, which are also in `sizes`.
  Key key;
  Numbers sizes;
  c10::SmallVector<const at::Tensor*, 4> operands;
  c10::SmallVector<c10::Scalar, 2> scalars;
  // The arguments that do not have their default values, as a dispatch mode would be given them.
  c10::SmallVector<size_t, 8> given;
  bool readable = true;

  Call(const Traits& traits, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values,
       int64_t options, bool host_scalars)
      : traits_(traits), host_scalars_(host_scalars) {
    const auto& arguments = schema.arguments();
    bool trailing = true;
    for (size_t at = values.size(); at-- > 0;) {
      bool omitted =
          (trailing || arguments[at].kwarg_only()) && is_default(arguments[at], values[at]);
      if (!omitted) given.insert(given.begin(), at);
      trailing &= omitted || arguments[at].kwarg_only();
    }
    auto dtype = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
    key.append({reinterpret_cast<int64_t>(&traits), options, dtype, int64_t(given.size())});
    if (traits.kind == Kind::Library) key.push_back(at::globalContext().userEnabledCuDNN());
    for (size_t at : given) {
      key.push_back(at);
      read(values[at], at);
    }
    key.append(sizes);
  }

  static bool is_host_scalar(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() == 0 && !tensor.is_complex();
  }

 private:
  enum Tag : int64_t { None = -100, Tensor, Scalar, Size, Integer, Float, List, Device, String };

  static bool is_default(const c10::Argument& argument, const c10::IValue& value) {
    const auto& preset = argument.default_value();
    if (!preset) return false;
    if (preset->isNone())
      return value.isNone() || (value.isTensor() && !value.toTensor().defined());
    return !value.isTensor() && *preset == value;
  }

  void read(const c10::IValue& value, size_t at) {
    if (value.isTensor()) {
      read(value.toTensor());
    } else if (value.isNone()) {
      key.push_back(None);
    } else if (value.isInt() && traits_.size[at]) {
      key.push_back(Size);
      sizes.push_back(value.toInt());
    } else if (traits_.scalar[at] && (value.isInt() || value.isDouble() || value.isBool())) {
      read(value.toScalar(), -1);
    } else if (value.isInt() || value.isBool()) {
      key.append({Integer, value.isInt() ? value.toInt() : value.toBool()});
    } else if (value.isDouble()) {
      key.append({Float, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isList()) {
      key.append({List, static_cast<int64_t>(value.toListRef().size())});
      for (const c10::IValue& item : value.toListRef()) read(item, at);
    } else if (value.isDevice()) {
      c10::Device device = value.toDevice();
      if (device.is_cuda() && !device.has_index())
        device = c10::impl::getDeviceGuardImpl(device.type())->getDevice();
      key.append({Device, static_cast<int64_t>(device.type()), device.index()});
    } else if (value.isString()) {
      key.append({String, static_cast<int64_t>(value.toStringRef().size())});
      key.append(value.toStringRef().begin(), value.toStringRef().end());
    } else {
      readable = false;
    }
  }

  void read(const at::Tensor& tensor) {
    if (!tensor.defined()) return key.push_back(None);
    auto dtype = static_cast<int64_t>(tensor.scalar_type());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return read(number_in(tensor), -1);
    if (host_scalars_ && is_host_scalar(tensor)) return read(tensor.item(), dtype);
    operands.push_back(&tensor);
    c10::Device device = tensor.device();
    key.append({Tensor, dtype, static_cast<int64_t>(device.type()), device.index(), tensor.dim()});
    sizes.append(tensor.sizes().begin(), tensor.sizes().end());
    sizes.append(tensor.strides().begin(), tensor.strides().end());
  }

  void read(const c10::Scalar& number, int64_t dtype) {
    auto kind = number.type();
    if (kind != c10::kDouble && kind != c10::kLong && kind != c10::kBool) {
      readable = false;
      return;
    }
    scalars.push_back(number);
    int64_t bits =
        kind == c10::kDouble ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong();
    long double value = kind == c10::kDouble ? static_cast<long double>(number.toDouble()) : bits;
    key.append({Scalar, static_cast<int64_t>(kind), dtype});
    key.push_back(traits_.shaped_by_scalars ? bits : scalar_range(value));
  }

  // `item()` would go through the dispatcher.
  static c10::Scalar number_in(const at::Tensor& tensor) {
    if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == c10::kLong) return *tensor.const_data_ptr<int64_t>();
    return tensor.item();
  }

  const Traits& traits_;
  bool host_scalars_;
};

}  // namespace ruda
