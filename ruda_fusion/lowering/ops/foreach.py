"""The `_foreach_` ops whose items are not computed by the elementwise rule of the same name.

Without `has_foreach_kernels`, eager calls the ordinary op for each item. With it, eager has
multi-tensor kernels, and the rules here follow the formulas in which those differ.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.lowering.array import Array, each, literal, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import arithmetic, factories, layout, logic, reductions  # noqa: F401
from ruda_fusion.lowering.table import RULES, lowers

RULES.update(_foreach_zero=RULES["zero"], _foreach_clone=RULES["clone"])

lowers("_foreach_norm", literal=("ord",))(
    lambda call, x, order, dtype: reductions.norm(call, x, order, None, False, dtype=dtype)
)
lowers("_foreach_addcmul.Tensor", "_foreach_addcdiv.Tensor")(
    lambda call, *args: require(False, "the scalars are packed in a tensor")
)


@lowers("_foreach_max", exact=True)
def largest(call: LoweringCall, x: Array) -> Array:
    """The largest element. The multi-tensor kernel starts from the lowest finite number."""
    top = RULES["amax"].build(call, x)
    if not call.features.has_foreach_kernels or not x.dtype.is_float:
        return top
    return each(lambda a: apply("max", a, torch.finfo(getattr(torch, x.dtype.name)).min), top)


@lowers("_foreach_div.ScalarList", exact=True, elementwise=True)
def div(call: LoweringCall, x: Array, y: Any) -> Array:
    """Division by a list of scalars, for which the multi-tensor kernel takes no reciprocals."""
    if not call.features.has_foreach_kernels or not x.dtype.is_float:
        return arithmetic.div(call, x, y)
    return call.map(operator.truediv, x.dtype, x, y)


@lowers("_foreach_pow", exact=True, elementwise=True, literal=("exponent",))
def power(call: LoweringCall, x: Any, exponent: Any) -> Array:
    """A power. The multi-tensor kernel neither rounds a scalar to 16 bits, nor takes a square root
    for an exponent of 0.5."""
    if not call.features.has_foreach_kernels:
        return arithmetic.power(call, x, exponent)
    dtype = call.promoted(x, exponent)
    require(all(a.dtype.is_float for a in (x, exponent) if isinstance(a, Array)), "integer power")
    call.approximate()
    if literal(exponent) == 2:
        return call.map(lambda a: a * a, dtype, x)
    return call.map(lambda a, b: apply("pow", a, b), dtype, x, exponent)


def _add_bound(name: str, alias: str, keeps: Callable[[Node, Node], Node]) -> None:
    """Register a one-sided clamp, which returns `x` where `keeps(x, bound)` or `x` is NaN."""

    @lowers(f"_foreach_{name}", f"_foreach_{alias}", exact=True, elementwise=True)
    def bound(call: LoweringCall, x: Array, y: Any) -> Array:
        """A one-sided clamp. Of two zeros, the multi-tensor kernel returns the second."""
        if not call.features.has_foreach_kernels or not x.dtype.is_float:
            return RULES[name].build(call, x, y)
        return call.map(lambda a, b: where(logic.isnan(a) | keeps(a, b), a, b), x.dtype, x, y)


_add_bound("clamp_min", "maximum", operator.gt)
_add_bound("clamp_max", "minimum", operator.lt)
