"""Which op of ours stands for a call of PyTorch's, and how far that call advances the generator.

A call that is unusual in any way has none. It runs in PyTorch, which also raises its errors.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ruda_fusion.draws.operators import ops
from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.symbolic import Int, divisor, floordiv, hint, product
from ruda_fusion.trace.ops import Layout

# PyTorch draws a larger tensor in parts, each with a key of its own.
MAX_BYTES = 2**31 - 1
# One call of Philox gives so many numbers. An offset counts numbers, and moves by whole calls.
NUMBERS_PER_CALL = 4
# `bernoulli` of a tensor has a thread for each four elements, and always advances this far.
TRIALS_INCREMENT = 12
_TYPES = torch.float16, torch.bfloat16, torch.float32

Named = Mapping[str, Any]
# By PyTorch's name for it: our op, and that op's two numbers, from the call's arguments.
_FORMS: dict[str, tuple[str, Callable[[Named], tuple[Any, Any]]]] = {
    **dict.fromkeys(("rand", "rand_like"), ("drawn_uniform", lambda _: (0, 1))),
    **dict.fromkeys(("randn", "randn_like"), ("drawn_normal", lambda _: (0, 1))),
    "uniform_": ("drawn_uniform", lambda named: (named["from"], named["to"])),
    **dict.fromkeys(("normal_", "normal"), ("drawn_normal", lambda n: (n["mean"], n["std"]))),
    "exponential_": ("drawn_exponential", lambda named: (named["lambd"], 0)),
    "bernoulli_": ("drawn_bernoulli", lambda named: (named["p"], 0)),
    "bernoulli": ("drawn_trials", lambda _: (0, 0)),
    "native_dropout": ("drawn_dropout_mask", lambda named: (named["p"], 0)),
}
_ARE_VALID: dict[str, Callable[[float, float], bool]] = {
    # These bounds are within the range of every type.
    "drawn_uniform": lambda low, high: -3e4 <= low <= high <= 3e4,
    "drawn_normal": lambda mean, spread: spread >= 0,
    "drawn_exponential": lambda rate, _: rate > 0,
    "drawn_bernoulli": lambda chance, _: 0 <= chance <= 1,
    "drawn_trials": lambda *_: True,
    "drawn_dropout_mask": lambda dropped, _: 0 < dropped < 1,
}


class Draw(NamedTuple):
    """A call of one of our ops, but for its key."""

    name: str
    count: Int  # type: ignore[assignment]
    dtype: torch.dtype
    threads: int
    first: float
    second: float

    @property
    def op(self) -> Any:
        return getattr(ops, self.name).default

    @property
    def is_dropout(self) -> bool:
        return self.name == "drawn_dropout_mask"

    @property
    def scale(self) -> float:
        """The factor of what dropout keeps, rounded as its kernel rounds it."""
        return FLOAT32.convert(1 / FLOAT32.convert(self.first))

    @property
    def increment(self) -> Int:
        if self.name == "drawn_trials":
            return TRIALS_INCREMENT
        at_once = self.threads * NUMBERS_PER_CALL
        return floordiv(self.count + at_once - 1, at_once) * NUMBERS_PER_CALL

    def arguments(self, operand: Any) -> tuple[Any, ...]:
        """Those after the key. `operand` is the call's first tensor, made flat, if it has one."""
        return (operand,) if self.name == "drawn_trials" else self[1:]


def draw_for(func: Any, named: Named, layout: Layout, offset: Int, threads: int) -> Draw | None:
    """`layout` is that of the call's result. `offset` is that of its operand, if it has one.

    The sizes may be symbolic. The answer holds while the result has at most `MAX_BYTES`.
    """
    name, numbers_of = _FORMS[func.overloadpacket.__name__]
    numbers, count, itemsize = numbers_of(named), product(layout.shape), layout.dtype.itemsize
    if named.get("generator") is not None or named.get("train") is False:
        return None
    if not all(type(own) in (int, float) and math.isfinite(own) for own in numbers):
        return None
    is_plain = layout.dtype in _TYPES and 0 < hint(count) * itemsize <= MAX_BYTES
    if not (is_plain and _ARE_VALID[name](*numbers) and is_dense(layout)):
        return None
    first, second = map(float, numbers)
    draw = Draw(name, count, layout.dtype, threads, first, second)
    if not draw.is_dropout:
        return draw
    # Dropout deals its numbers out by vectors, and takes narrower ones where these do not fit.
    fills_vectors = all(divisor(own) * itemsize % VECTOR_BYTES == 0 for own in (count, offset))
    return draw._replace(first=1 - first) if fills_vectors else None


def is_dense(layout: Layout, order: list[int] | None = None) -> bool:
    """Whether its elements lie side by side at any size, with its axes in this order or in any."""
    shape, strides, _ = layout
    axes = order or sorted(range(len(shape)), key=lambda axis: -hint(strides[axis]))
    step: Int = 1
    for axis in reversed(axes):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def suits_operand(draw: Draw, operand: Layout) -> bool:
    """Whether the call's result is known to be laid out as its operand is, where that matters."""
    axes = list(range(len(operand.shape)))
    if draw.is_dropout and len(axes) in (4, 5) and is_dense(operand, [0, *axes[2:], 1]):
        return True
    return is_dense(operand, axes) or not (draw.is_dropout or draw.name == "drawn_trials")
