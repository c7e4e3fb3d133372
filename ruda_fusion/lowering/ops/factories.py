"""Ops that make a tensor from nothing, or fill one. Their result types come from the probe."""

import math
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT64, INT64
from ruda_fusion.ir.node import Node, apply, index, inside, where
from ruda_fusion.lowering.array import Array, Index, Scalar, Shape, convert, number, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.probe import capped
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide


@lowers("full", exact=True, shrink=capped("size"))
def full(call: LoweringCall, size: Shape, value: Any, **_: Any) -> Array:
    return Array(tuple(size), number(value, call.dtype))


@lowers("full_like", "fill", exact=True)
def full_like(call: LoweringCall, x: Array, value: Any, **_: Any) -> Array:
    if isinstance(value, Array):
        require(call.dtype.holds(value.dtype), "the value may overflow")
        return value.to(call.dtype).expand(x.shape)
    # In deterministic mode `empty` fills its memory with this op. C++ code such as `torch.tensor`
    # then writes to that memory directly, so the fill must have run.
    if call.overload_name == "aten.fill_.Scalar":
        require(not call.is_deterministic, "deterministic mode")
    return full(call, x.shape, value)


_sized = {"exact": True, "shrink": capped("size")}
lowers("new_full", **_sized)(lambda call, x, size, value, **_: full(call, size, value))
lowers("zeros", **_sized)(lambda call, size, **_: full(call, size, 0))
lowers("ones", **_sized)(lambda call, size, **_: full(call, size, 1))
lowers("new_zeros", **_sized)(lambda call, x, size, **_: full(call, size, 0))
lowers("new_ones", **_sized)(lambda call, x, size, **_: full(call, size, 1))
lowers("zeros_like", "zero", exact=True)(lambda call, x, **_: full(call, x.shape, 0))
lowers("ones_like", exact=True)(lambda call, x, **_: full(call, x.shape, 1))
lowers("scalar_tensor", exact=True)(lambda call, value, **_: full(call, (), value))


def _two_steps(named: dict[str, Any]) -> None:
    for name, value in {"start": 0, "end": 2, "step": 1}.items():
        if name in named:
            named[name] = type(named[name])(value)


@lowers("arange", exact=True, shaped_by_scalars=True, shrink=_two_steps)
def arange(call: LoweringCall, *bounds: Any, step: Any = 1, **_: Any) -> Array:
    # The overloads take (end), (start, end) or (start, end, step).
    start, end, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    first, last, stride = (x.sample if isinstance(x, Scalar) else x for x in (start, end, step))
    whole = all(isinstance(x, int) for x in (first, last, stride))
    require(stride != 0 and all(abs(x) < 2**52 for x in (first, last, stride)))
    require(whole or call.dtype.is_float, "fractional bounds of an integer range")
    low, high = call.dtype.lowest, call.dtype.highest
    require(all(low <= x <= high for x in (first, last, stride)), "scalar out of range")
    if call.dtype.is_float and not (whole and max(abs(first), abs(last)) <= 2**24):
        call.approximate()
    if call.features.half_arange_rounds_per_vector:
        require(not call.dtype.is_half, "eager's result depends on the vector width")
    # A kernel serves other scalars than these samples, so its length is the trace's.
    length = math.ceil((last - first) / stride) if call.is_inferring else call.results[0].shape[0]
    call.defer_only_if(lambda: decide(1, length), "the result is empty")
    floating = FLOAT64 if call.features.accumulates_in_float64 else call.dtype.compute
    inner = INT64 if whole else floating
    return Array.of(
        [length],
        lambda at: convert(
            number(start, inner) + number(step, inner) * index(at[0]).to(inner), call.dtype
        ),
    )


def _few_steps(named: dict[str, Any]) -> None:
    named["steps"] = min(named["steps"], 2)


@lowers("linspace.default", sizes=("steps",), shrink=_few_steps)
def linspace(call: LoweringCall, start: Scalar, end: Scalar, steps: Int, **_: Any) -> Array:
    dtype = call.dtype
    require(dtype.is_float and not dtype.is_half, "eager rounds each step in its own way")
    require(decide(2, steps), "too few elements")
    first, last = start.node(dtype), end.node(dtype)
    step = (last - first) / index(steps - 1).to(dtype)

    def element(at: Index) -> Node:
        # Start from the nearer end, so that both ends are exact.
        early = inside([steps - 2 - 2 * at[0]])
        distance = where(early, index(at[0]), index(at[0] + 1 - steps)).to(dtype)
        return apply("fma", step, distance, where(early, first, last))

    return Array.of([steps], element)
