"""Gradients of `slice` and `select`: zeros, with the incoming gradient in the slice's place."""

from typing import Any

from ruda_fusion.lowering.array import Array, Shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.factories import full
from ruda_fusion.lowering.ops.placement import select_scatter, slice_scatter
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int


def _small_slice(named: dict[str, Any]) -> None:
    shape, dim = list(named["grad_output"].shape), named["dim"]
    named.update(start=0, end=shape[dim], step=1)
    if named["input_sizes"][dim] > 1:
        shape[dim] += 1
    named["input_sizes"] = shape


def _small_selection(named: dict[str, Any]) -> None:
    shape, sizes = list(named["grad_output"].shape), named["input_sizes"]
    shape.insert(named["dim"] % (len(shape) + 1), min(sizes[named["dim"]], 2))
    named.update(input_sizes=shape, index=0)


@lowers("slice_backward.default", exact=True, shrink=_small_slice)
def slice_backward(call: LoweringCall, grad: Array, shape: Shape, dim: int, *bounds: Int) -> Array:
    return slice_scatter(call, full(call, shape, 0), grad, dim, *bounds)


@lowers("select_backward.default", exact=True, shrink=_small_selection)
def select_backward(
    call: LoweringCall, grad: Array, shape: Shape, dim: int, position: Int
) -> Array:
    return select_scatter(call, full(call, shape, 0), grad, dim, position)
