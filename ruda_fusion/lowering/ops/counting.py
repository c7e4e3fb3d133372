"""Sums that leave some elements out."""

from typing import Any

from ruda_fusion.ir.dtypes import BOOL
from ruda_fusion.ir.node import where
from ruda_fusion.lowering.array import Array, each
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.logic import isnan
from ruda_fusion.lowering.ops.reductions import Dims, sum_
from ruda_fusion.lowering.table import lowers


@lowers("nansum")
def nansum(call: LoweringCall, x: Array, dim: Dims, keepdim: bool, *, dtype: Any) -> Array:
    known = each(lambda a: where(isnan(a), 0, a), x.widened())
    return sum_(call, known, dim, keepdim, dtype=dtype)


@lowers("count_nonzero", exact=True)
def count_nonzero(call: LoweringCall, x: Array, dim: Dims) -> Array:
    return sum_(call, x.to(BOOL), dim, dtype=None)
