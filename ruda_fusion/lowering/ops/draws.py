"""Random draws, with the very numbers of PyTorch's GPU kernels. See the package `draws`.

Those kernels give each thread its own sequence of Philox-4x32-10 (Salmon, Moraes, Dror and Shaw,
2011), and deal the elements out to the threads in turn. Here each element finds its thread and its
place in that sequence. The formulas from bits to numbers round as cuRAND's and PyTorch's do.
"""

import math
from typing import Any

import torch

from ruda_fusion.ir.dtypes import FLOAT32, INT32, INT64
from ruda_fusion.ir.node import Node, apply, check, const, index, where
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.lowering.array import Array, Index, Scalar, from_torch, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, divide

# One call of Philox gives so many words.
WORDS = 4
_TWO_PI = FLOAT32.convert(2 * math.pi)


def _small_draw(named: dict[str, Any]) -> None:
    named["key"].zero_()
    if "count" in named:
        named["count"] = 8


def _draws(name: str) -> Any:
    return lowers(name, exact=True, shrink=_small_draw)


def _word(key: Array, thread: Int, call: Int, word: Int) -> Node:
    """A word of the thread's call of Philox, which counts from the key's offset."""

    def halves(wide: Node) -> tuple[Node, Node]:
        return wide.to(INT32), apply("shr", wide, 32).to(INT32)

    counter = (apply("shr", key[1,], 2) & 2**62 - 1) + index(call)
    narrow = (index(own).to(INT32) for own in (thread, word))
    return apply("philox", *halves(key[0,]), *halves(counter), *narrow)


def _place(at: Index, threads: int, width: int = 1) -> tuple[Int, Int, Int]:
    """An element's thread, call and word, if each thread takes `width` elements at a time."""
    vector, within = divide(at[0], width)
    turn, thread = divide(vector, threads)
    if width < WORDS:
        return thread, *divide(turn * width + within, WORDS)
    call, word = divide(within, WORDS)
    return thread, turn * (width // WORDS) + call, word


def _scaled(word: Node, end: float = 1) -> Node:
    """A number above 0 and up to `end`."""
    unsigned, unit = (word.to(INT64) & 2**32 - 1).to(FLOAT32), end * 2**-32
    return apply("fma", unsigned, unit, unit / 2)


def _fraction(key: Array, at: Index, threads: int, width: int = 1) -> Node:
    return _scaled(_word(key, *_place(at, threads, width)))


@_draws("drawn_uniform")
def uniform(
    call: LoweringCall, key: Array, count: Int, _: Any, threads: int, low: Scalar, high: Scalar
) -> Array:
    def rounded(x: Node) -> Node:
        return x.to(call.dtype).to(FLOAT32)

    start, stop = (rounded(own.node(FLOAT32)) for own in (low, high))

    def element(at: Index) -> Node:
        value = rounded(apply("fma", _fraction(key, at, threads), rounded(stop - start), start))
        return where(value.eq(stop), start, value)

    return Array.of((count,), element)


@_draws("drawn_normal")
def normal(
    call: LoweringCall, key: Array, count: Int, _: Any, threads: int, mean: Scalar, spread: Scalar
) -> Array:
    """Box and Muller's transform makes a sine and a cosine of each two words."""

    def element(at: Index) -> Node:
        thread, number, word = _place(at, threads)
        pair, is_second = divide(word, 2)
        first, second = (_word(key, thread, number, 2 * pair + own) for own in range(2))
        radius, angle = apply("sqrt", apply("log", _scaled(first)) * -2), _scaled(second, _TWO_PI)
        wave = where(index(is_second).eq(0), apply("quick_sin", angle), apply("quick_cos", angle))
        return apply("fma", wave * radius, spread.node(FLOAT32), mean.node(FLOAT32))

    return Array.of((count,), element)


@_draws("drawn_exponential")
def exponential(
    call: LoweringCall, key: Array, count: Int, _: Any, threads: int, rate: Scalar, unused: Scalar
) -> Array:
    def element(at: Index) -> Node:
        fraction, least = _fraction(key, at, threads), 2.0**-24
        logarithm = where(fraction >= 1 - least, -least, apply("quick_log", fraction))
        return -1 / rate.node(FLOAT32) * logarithm

    return Array.of((count,), element)


@_draws("drawn_bernoulli")
def bernoulli(
    call: LoweringCall, key: Array, count: Int, _: Any, threads: int, chance: Scalar, unused: Scalar
) -> Array:
    return Array.of((count,), lambda at: _fraction(key, at, threads) < chance.node(FLOAT32))


@_draws("drawn_dropout_mask")
def dropout_mask(
    call: LoweringCall,
    key: Array,
    count: Int,
    dtype: torch.dtype,
    threads: int,
    kept: Scalar,
    unused: Scalar,
) -> Array:
    width = VECTOR_BYTES // from_torch(dtype).itemsize
    return Array.of((count,), lambda at: _fraction(key, at, threads, width) < kept.node(FLOAT32))


@_draws("drawn_trials")
def trials(call: LoweringCall, key: Array, chances: Array) -> Array:
    """As in eager, a chance outside [0, 1] fails an assertion on the device."""
    require(chances.rank == 1)

    def element(at: Index) -> Node:
        (thread, word), chance = divide(at[0], WORDS), chances[at].to(FLOAT32)
        is_valid = (chance >= 0) & (chance <= 1)
        zero = check(where(is_valid, const(0, INT64), 1), 1)
        return (_scaled(_word(key, thread, 0, word)) <= chance) & zero.eq(0)

    return Array.of(chances.shape, element)
