// Takes a call apart: its operands, its scalars, and a key that stands for everything else.
#pragma once

#include <bit>
#include <cmath>

#include "ops.h"

namespace ruda {

// Scalars are kernel arguments, so a key holds only the range that each lies in. All the values of
// one range are accepted or refused alike by every type, and each edge is a range of its own.
// Integers have edges of their own, because a double cannot hold every int64.
inline std::vector<double> float_edges;
inline std::vector<int64_t> integer_edges;

template <typename Number>
int64_t range_among(const std::vector<Number>& edges, Number value) {
  auto [low, high] = std::equal_range(edges.begin(), edges.end(), value);
  return (low - edges.begin()) + (high - edges.begin());
}

// An op on another device reads a 0-dim CPU tensor as a number.
inline bool may_be_host_scalar(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0 && !tensor.is_complex();
}

// Calls with equal keys get the same answer from inference. calls.py makes the same split for the
// calls that go to Python.
class ParsedCall {
 public:
  // The key ends with the call's sizes and strides, which are also in `sizes`.
  Key key;
  Numbers sizes;
  c10::SmallVector<const at::Tensor*, 4> operands;
  c10::SmallVector<c10::Scalar, 2> scalars;
  // The positions of the arguments that do not have their default values.
  c10::SmallVector<size_t, 8> given;
  // False if an argument is of a kind that no key can hold, such as a symbolic size.
  bool is_readable = true;

  ParsedCall(const OpTraits& traits, const c10::FunctionSchema& schema, Arguments values,
             int64_t options, bool has_host_scalars, int64_t switches)
      : traits_(traits), has_host_scalars_(has_host_scalars) {
    const auto& arguments = schema.arguments();
    bool trailing = true;
    for (size_t at = values.size(); at-- > 0;) {
      bool omitted =
          (trailing || arguments[at].kwarg_only()) && is_default(arguments[at], values[at]);
      if (!omitted) given.insert(given.begin(), at);
      trailing &= omitted || arguments[at].kwarg_only();
    }
    auto dtype = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
    key.append(
        {reinterpret_cast<int64_t>(&traits), options, dtype, switches, int64_t(given.size())});
    for (size_t at : given) {
      key.push_back(at);
      read(values[at], at);
    }
    key.append(sizes);
  }

 private:
  enum Tag : int64_t { None = -100, Tensor, Scalar, Size, Integer, Float, List, Device, String };
  static constexpr int64_t kNoDtype = -1, kNanRange = -1;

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
    } else if (value.isInt() && traits_.is_size[at]) {
      key.push_back(Size);
      sizes.push_back(value.toInt());
    } else if (traits_.is_scalar[at] && value.isScalar() && !value.toScalar().isSymbolic()) {
      read(value.toScalar(), kNoDtype);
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
      is_readable = false;
    }
  }

  void read(const at::Tensor& tensor) {
    if (!tensor.defined()) return key.push_back(None);
    auto dtype = static_cast<int64_t>(tensor.scalar_type());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return read(number_in(tensor), kNoDtype);
    if (has_host_scalars_ && may_be_host_scalar(tensor)) return read(tensor.item(), dtype);
    operands.push_back(&tensor);
    c10::Device device = tensor.device();
    key.append({Tensor, dtype, static_cast<int64_t>(device.type()), device.index(), tensor.dim()});
    sizes.append(tensor.sizes().begin(), tensor.sizes().end());
    sizes.append(tensor.strides().begin(), tensor.strides().end());
  }

  void read(const c10::Scalar& number, int64_t dtype) {
    auto kind = number.type();
    if (kind != c10::kDouble && kind != c10::kLong && kind != c10::kBool && !number.isComplex()) {
      is_readable = false;
      return;
    }
    scalars.push_back(number);
    key.append({Scalar, static_cast<int64_t>(kind), dtype});
    if (kind == c10::kDouble) return read(number.toDouble());
    if (number.isComplex())
      return read(number.toComplexDouble().real()), read(number.toComplexDouble().imag());
    int64_t value = number.toLong();
    key.push_back(traits_.shaped_by_scalars ? value : range_among(integer_edges, value));
  }

  void read(double value) {
    if (traits_.shaped_by_scalars) return key.push_back(std::bit_cast<int64_t>(value));
    key.push_back(std::isnan(value) ? kNanRange : range_among(float_edges, value));
  }

  // The value of a wrapped number. `item()` would go through the dispatcher.
  static c10::Scalar number_in(const at::Tensor& tensor) {
    if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == c10::kLong) return *tensor.const_data_ptr<int64_t>();
    return tensor.item();
  }

  const OpTraits& traits_;
  bool has_host_scalars_;
};

}  // namespace ruda
