"""Convolutions. Each is generated, or is given better operands, or else runs eagerly.

- If each filter reads one channel or a few, it is a plain sum, and so are its gradients
  (`depthwise.py`, `grouped.py`).
- A pointwise one may be a generated matmul (`products.py`), or plain sums (`single_pixels.py`).
- A library that multiplies on matrix units wants channels-last operands, and would otherwise
  convert them itself at each call. The rule copies them into that layout and the result out of it,
  and the passes fuse those copies into the neighbouring kernels. In 16 bits so do the gradients.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.lowering import probe
from ruda_fusion.lowering.array import Array, Operand, Shape, each, require, same_shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import grouped, products, single_pixels
from ruda_fusion.lowering.ops.depthwise import WindowAxis
from ruda_fusion.lowering.ops.layout import may_be_channels_last
from ruda_fusion.lowering.ops.libraries import is_aligned, laid_out, padded
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import (
    Int,
    decide,
    equal,
    favours,
    floordiv,
    hint,
    is_same,
    is_zero,
    mod,
    product,
)
from ruda_fusion.trace.features import DeviceFeatures

aten = torch.ops.aten

# With this many bytes of input and result, a convolution takes a GPU longer than its launch.
LARGE_BYTES = 2**22
# With a wider window, cuDNN leaves the matrix units idle, and takes some fifty times as long.
MAX_LIBRARY_WIDTH = 32


def per_axis(numbers: Sequence[Int], rank: int) -> tuple[int, ...]:
    """One constant for each of `rank` axes. A single number serves every axis."""
    require(len(numbers) in (1, rank) and all(equal(number, hint(number)) for number in numbers))
    return tuple(map(hint, numbers)) * (rank // len(numbers))


def _geometry(
    x: Array, weight: Array, settings: Sequence[Shape], groups: Int
) -> tuple[list[WindowAxis], Shape]:
    """The windows, and the shape of the result. `settings` are strides, paddings and dilations."""
    require(x.dtype.is_float and x.rank == weight.rank > 2 and 0 not in x.shape + weight.shape)
    columns = (per_axis(own, x.rank - 2) for own in (weight.shape[2:], *settings))
    axes = list(map(WindowAxis, *columns))
    require(
        all(min(a.stride, a.dilation) > 0 and a.padding >= 0 for a in axes) and decide(1, groups)
    )
    require(equal(x.shape[1], weight.shape[1] * groups) and is_zero(mod(weight.shape[0], groups)))
    rooms = [
        n + a.padding - 1 - a.source(0, a.width - 1) for n, a in zip(x.shape[2:], axes, strict=True)
    ]
    require(all(decide(0, room) for room in rooms))
    counts = (floordiv(room, axis.stride) + 1 for room, axis in zip(rooms, axes, strict=True))
    return axes, (x.shape[0], weight.shape[0], *counts)


def _is_depthwise(named: dict[str, Any]) -> bool:
    return named["weight"].shape[1:2] == (1,) and not named["transposed"]


def _may_gain(named: dict[str, Any], features: DeviceFeatures) -> bool:
    is_pointwise = all(size == 1 for size in named["weight"].shape[2:])
    is_changed = features.convolution_prefers_channels_last or is_pointwise
    return _is_depthwise(named) or (is_changed and not named["transposed"])


_lowers_convolution = functools.partial(lowers, library=True, admits=_may_gain, checks_sizes=True)


def _small_convolution(named: dict[str, Any]) -> None:
    x, weight = named["input"], named["weight"]
    ones = [1] * (x.ndim - 2)
    named.update(stride=ones, dilation=ones, padding=list(weight.shape[2:]))
    if named["groups"] > 1 and weight.shape[1] == 1:
        filters = slice(channels := x.shape[1])
        named.update(groups=channels, weight=weight[filters])
        if named.get("bias") is not None:
            named["bias"] = named["bias"][filters]
    elif named["groups"] > 1:
        named.update(input=x[:, : weight.shape[1]], groups=1)


@_lowers_convolution("convolution.default", shrink=_small_convolution)
def convolution(
    call: LoweringCall,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Int,
) -> Array:
    axes, shape = _geometry(x, weight, (stride, padding, dilation), groups)
    require(is_zero(sum(output_padding)))
    require(bias is None or (same_shape(bias.shape, weight.shape[:1]) and bias.dtype is x.dtype))
    per_channel = bias and bias.unsqueeze(1, x.rank - 2)
    if single_pixels.fits(call, x, weight, axes):
        sums = single_pixels.convolution(call, x, weight)
        return each(operator.add, sums, per_channel.widened()) if per_channel else sums
    # Eager's strides then depend on which kernel it picks, and a probe has other sizes.
    is_clear = not may_be_channels_last(x)
    call.defer_only_if(lambda: is_clear or decide(2, product(shape[2:])), "stride order")
    if grouped.fits(weight, axes) and _outruns_library(call, x, weight, shape):
        sums = call.built_later(shape, lambda: grouped.filtered(call, x, weight, axes, shape))
        return each(operator.add, sums, per_channel.widened()) if per_channel else sums

    (count,) = per_axis([groups], 1)
    is_pointwise = count == 1 and all(axis[:3] == (1, 1, 0) for axis in axes)
    result = products.pointwise_convolution(call, x, weight) if is_pointwise else None
    if x.rank == 3 and axes[0].width > MAX_LIBRARY_WIDTH:
        result = products.wide_convolution(call, x, weight, axes[0], shape)
    result = result or _by_library(call, x, weight, axes, shape, count, has_bias=bias is not None)
    return call.map(Node.__add__, x.dtype, result, per_channel) if per_channel else result


def _outruns_library(call: LoweringCall, x: Operand, weight: Operand, shape: Shape) -> bool:
    """Whether to generate a convolution whose filters read few channels.

    cuDNN has good depthwise kernels for large 16-bit images that are channels-last. One that only
    this trace sees can be given that layout for nothing.
    """
    if weight.shape[1] != 1:
        is_grouped = not is_same(x.shape[1], weight.shape[1])
        return is_grouped and call.features.convolution_prefers_channels_last
    if call.is_backend_named:
        return True
    if not call.features.convolution_prefers_channels_last:
        return False
    is_large = favours(LARGE_BYTES, (x.numel + product(shape)) * x.dtype.itemsize)
    suits = may_be_channels_last(x) or (x.rank == 4 and call.is_private(x) and x.shape[1] != 1)
    return not (x.dtype.is_half and is_large and suits)


def _by_library(
    call: LoweringCall,
    x: Operand,
    weight: Operand,
    axes: Sequence[WindowAxis],
    shape: Shape,
    groups: int,
    has_bias: bool,
) -> Array:
    """The library's result without the bias, on channels-last operands where those are faster."""
    call.defer_only_if(lambda: call.features.convolution_prefers_channels_last, "nothing to gain")
    # Leave out the calls that may not reach cuDNN: grouped volumes, and huge tensors.
    call.defer_only_if(lambda: groups == 1 or x.rank < 5, "nothing to gain")
    call.defer_only_if(lambda: decide(x.numel + product(shape), 2**31 - 1), "nothing to gain")
    converts = not may_be_channels_last(x) and decide(2, x.shape[1])
    converts = converts and (x.dtype.is_half or _rounds_to_tf32(call, x, weight, axes, groups))
    call.defer_only_if(lambda: converts or has_bias, "nothing to gain")
    if _suits_any_layout(x, axes, shape):
        converts &= call.is_private(x) and call.is_private()

    operands, wanted = [x.place, weight.place], shape
    strides = None if call.is_inferring else call.results[0].strides
    if converts:
        filters = _aligned_filters(x, weight) if groups == 1 else shape[1]
        shape = (shape[0], filters, *shape[2:])
        operands, strides = _converted(call, x, weight, filters), _channels_last(shape)
    if is_line := converts and x.rank == 3:
        # PyTorch takes only images as channels-last.
        operands, axes = list(map(_as_image, operands)), [WindowAxis(1, 1, 0, 1), *axes]
        shape = (*shape[:2], 1, shape[2])
        strides = _channels_last(shape)
    _, *settings = zip(*axes, strict=True)
    arguments = [*operands, None, *settings, False, (0,) * len(axes), groups]
    result = call.library(aten.convolution.default, arguments, shape, strides)
    return Array.of(wanted, (result.squeeze([2]) if is_line else result).__getitem__)


def _aligned_filters(x: Operand, weight: Operand) -> Int:
    """Enough filters to fill whole vectors. cuDNN would pad and crop with launches of its own."""
    filters, lanes = weight.shape[0], VECTOR_BYTES // x.dtype.itemsize
    is_padded = isinstance(filters, int) and is_aligned(x.shape[1], x)
    return floordiv(filters + lanes - 1, lanes) * lanes if is_padded else filters


def _suits_any_layout(x: Array, axes: Sequence[WindowAxis], shape: Shape) -> bool:
    """A pointwise convolution of aligned planes is as fast either way, and worth no copy."""
    return all(axis[:2] == (1, 1) for axis in axes) and is_aligned(product(shape[2:]), x)


def _channels_last(shape: Shape) -> Shape:
    return laid_out(shape, [0, *range(2, len(shape)), 1])


def _converted(call: LoweringCall, x: Operand, weight: Operand, filters: Int) -> list[View]:
    """Both channels-last, with so many filters. A weight of one channel or tap is so already."""
    image, shape = call.stored(x, _channels_last(x.shape)), (filters, *weight.shape[1:])
    if not is_same(filters, weight.shape[0]):
        return [image, call.stored(padded(weight, shape), _channels_last(shape))]
    if 1 in (weight.shape[1], product(weight.shape[2:])):
        return [image, weight.place]
    return [image, call.stored(weight, _channels_last(weight.shape))]


def _rounds_to_tf32(
    call: LoweringCall, x: Operand, weight: Operand, axes: Sequence[WindowAxis], groups: int
) -> bool:
    """Whether eager's own call is known to round to TF32, as one that is channels-last does.

    Where TF32 is allowed, cuDNN still keeps to fp32 for about half of all channels-first shapes, by
    no rule that we know. So it is asked, which takes constant sizes.
    """
    if x.dtype is not FLOAT32 or not call.convolves_in_tf32:
        return False
    if not (is_aligned(x.place.offset, x) and is_aligned(weight.place.offset, x)):
        return False
    layouts = tuple((own.shape, own.strides) for own in (x, weight))
    is_constant = all(isinstance(n, int) for own in layouts for numbers in own for n in numbers)
    _, *settings = zip(*axes, strict=True)
    return call.is_inferring or (
        is_constant and probe.convolves_in_tf32(call.device, layouts, tuple(settings), groups)
    )


def _as_image(line: View) -> View:
    (*outer, length), (*steps, step) = line.shape, line.strides
    return line._replace(shape=(*outer, 1, length), strides=(*steps, length * step, step))


def _small_backward(named: dict[str, Any]) -> None:
    _small_convolution(named)
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    result = aten.convolution(named["input"], named["weight"], None, *map(named.get, names))
    named["grad_output"] = result.to(named["grad_output"].dtype)
    named["bias_sizes"] = named["bias_sizes"] and result.shape[1:2]


# cuDNN takes up to half a second to load kernels that only probes need. The layout that it would
# choose shows in the gradient, which the shrinker makes with a forward call.
@_lowers_convolution(
    "convolution_backward.default",
    shrink=_small_backward,
    is_slow_to_probe=lambda features: features.convolution_prefers_channels_last,
)
def convolution_backward(
    call: LoweringCall,
    grad: Operand,
    x: Operand,
    weight: Operand,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Int,
    wanted: Sequence[bool],
) -> list[Array | None]:
    """A generated gradient that is not wanted is dead code."""
    axes, shape = _geometry(x, weight, (stride, padding, dilation), groups)
    require(same_shape(grad.shape, shape) and is_zero(sum(output_padding)))
    others = [0, *range(2, grad.rank)]
    later = call.built_later
    of_bias = later(shape[1:2], lambda: total(call, grad.widened(), others).squeeze(others))
    if single_pixels.fits(call, x, weight, axes):
        return [*single_pixels.gradients(call, grad, x, weight), of_bias]
    is_generated = grouped.has_gradients(weight, axes, groups)
    if weight.shape[1] == 1:
        require(is_generated, "nothing to gain")
        call.defer_only_if(lambda: _outruns_library(call, x, weight, shape), "nothing to gain")
    if is_generated and (weight.shape[1] == 1 or _outruns_library(call, x, weight, shape)):
        of_input = functools.partial(grouped.input_gradient, call, grad, weight, axes, x.shape)
        of_weight = functools.partial(grouped.weight_gradient, call, grad, x, weight, axes)
        return [later(x.shape, of_input), later(weight.shape, of_weight), of_bias]

    def gains() -> bool:
        is_plain = x.dtype.is_half and x.rank == 4 and decide(x.numel + grad.numel, 2**31 - 1)
        is_converted = call.features.convolution_prefers_channels_last and not may_be_channels_last(
            x
        )
        return is_plain and is_converted and not _suits_any_layout(x, axes, shape)

    call.defer_only_if(gains, "nothing to gain")
    operands = [call.stored(grad, _channels_last(shape)), *_converted(call, x, weight, shape[1])]
    _, *settings = zip(*axes, strict=True)
    arguments = [*operands, None, *settings, False, (0,) * len(axes), *per_axis([groups], 1)]

    def gradient(at: int, like: Shape) -> Array | None:
        mask, func = tuple(own == at for own in range(3)), aten.convolution_backward.default
        return (
            call.library(func, [*arguments, mask], like, _channels_last(like))
            if wanted[at]
            else None
        )

    return [gradient(0, x.shape), gradient(1, weight.shape), of_bias]
