"""Orthogonal polynomials of a degree that is a Python integer, by their three-term recurrences."""

from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.node import Node, const
from ruda_fusion.lowering.array import Array, Scalar, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import decide, hint, is_zero

# The recurrence is unrolled, so each degree has a kernel of its own.
MAX_DEGREE = 16

# From `x`, a degree `k`, and the polynomials of the degrees `k` and `k - 1`, to that of `k + 1`.
Step = Callable[[Node, int, Node, Node], Node]


def _register(name: str, linear: Callable[[Node], Node], step: Step, shifted: bool = False) -> None:
    """`linear` is the polynomial of degree 1. A `shifted` one is a function of `2 * x - 1`."""
    name = f"special_{'shifted_' * shifted}{name}"

    @lowers(f"{name}.n_scalar", f"{name}.n_scalar_out", elementwise=True, sizes=("n",))
    def polynomial(call: LoweringCall, x: Array, n: Any) -> Array:
        require(
            not isinstance(n, Scalar) and decide(0, n) and decide(n, MAX_DEGREE), "a high order"
        )
        require(is_zero(n - hint(n)))

        def formula(a: Node) -> Node:
            a = a + a - 1 if shifted else a
            values = [const(1, a.dtype), linear(a)]
            for k in range(1, hint(n)):
                values.append(step(a, k, values[k], values[k - 1]))
            return values[hint(n)]

        return call.map(formula, call.floating(x), x)


_CHEBYSHEV: dict[str, Callable[[Node], Node]] = {
    "t": lambda x: x,
    "u": lambda x: x + x,
    "v": lambda x: x + x - 1,
    "w": lambda x: x + x + 1,
}
for _kind, _linear in _CHEBYSHEV.items():
    for _shifted in (False, True):
        _name = f"chebyshev_polynomial_{_kind}"
        _register(_name, _linear, lambda x, k, a, b: (x + x) * a - b, _shifted)

_register("hermite_polynomial_h", lambda x: x + x, lambda x, k, a, b: (x + x) * a - 2 * k * b)
_register("hermite_polynomial_he", lambda x: x, lambda x, k, a, b: x * a - k * b)
_register(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, a, b: ((2 * k + (1 - x)) * a - k * b) / (k + 1),
)
_register(
    "legendre_polynomial_p",
    lambda x: x,
    lambda x, k, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1),
)
