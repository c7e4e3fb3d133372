"""The cross product."""

from typing import Any

from ruda_fusion.ir.node import Node, inside, where
from ruda_fusion.lowering.array import Array, Index, broadcast_shapes, replaced, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import equal


def _three_components(named: dict[str, Any]) -> None:
    named.update({name: named[name].narrow(named["dim"], 0, 3) for name in ("self", "other")})


@lowers("linalg_cross", shrink=_three_components)
def cross(call: LoweringCall, x: Array, y: Array, *, dim: int) -> Array:
    dim = x.axis(dim)
    require(equal(x.shape[dim], 3) and equal(y.shape[dim], 3))
    x, y = x.widened(), y.widened()

    def element(at: Index) -> Node:
        a, b = ([v[replaced(at, dim, k)] for k in range(3)] for v in (x, y))
        first, second, third = (a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1)))
        # Unlike indices modulo 3, a selection lets the components share their loads.
        return where(inside([-at[dim]]), first, where(inside([1 - at[dim]]), second, third))

    return Array.of(replaced(broadcast_shapes(x.shape, y.shape), dim, 3), element)
