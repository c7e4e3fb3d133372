"""How much arithmetic a matmul, a convolution or an attention needs at the least."""

import math
from collections.abc import Sequence

from ruda_fusion.trace.ops import Layout

# The position of each product's left factor, whose last axis is summed over.
_LEFT_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def flops_of(name: str, operands: Sequence[Layout], results: Sequence[Layout]) -> int:
    """A multiply-add counts as two. It is 0 for any other op, whose floor is the bytes it moves."""
    # A sparse operand is not among them.
    if len(operands) < 2 + _LEFT_FACTORS.get(name, 0) or not results:
        return 0
    first, second, made = operands[0].shape, operands[1].shape, math.prod(results[0].shape)
    if name in _LEFT_FACTORS:
        return 2 * made * operands[_LEFT_FACTORS[name]].shape[-1]
    if name == "convolution":
        # A plain one has a filter for each channel of its result, a transposed one of its input.
        sizes = (math.prod(own) for own in (results[0].shape, first) if own[1:2] == second[:1])
        return 2 * min(sizes, default=0) * math.prod(second[1:])
    if name.startswith("_scaled_dot_product") and not name.endswith("backward"):
        # It has two products, of which a causal mask spares half.
        return 2 * math.prod(first) * second[-2]
    return 0
