"""Random draws. An element's bits are a hash of its position and of the call's key (Threefry).

So a draw is an ordinary formula, and fuses with the ops that use it. Each call gets a new key.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from ruda_fusion.ir.node import Node, apply, check, const, index, where
from ruda_fusion.lowering.array import Array, Shape, each, number, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.generated.sorting import sorted_positions, topk
from ruda_fusion.lowering.ops import ordering, reductions
from ruda_fusion.lowering.table import generates
from ruda_fusion.symbolic import Int, decide, flatten, hint, is_zero

# The constants of Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
# The bits that a type has for a number below 1, if it is not fp32.
_DIGITS = {"float16": 11, "bfloat16": 8}


def _top_bits(word: Node, count: int) -> Node:
    return apply("shr", word, 32 - count) & (2**count - 1)


def threefry(key: tuple[Node, Node], a: Node, b: Node) -> tuple[Node, Node]:
    """Twenty rounds on a counter of two int32 words."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = a + keys[0], b + keys[1]
    for step in range(1, 6):
        for rotation in _ROTATIONS[1 - step % 2]:
            a = a + b
            b = (apply("shl", b, rotation) | _top_bits(b, rotation)) ^ a
        a, b = a + keys[step % 3], b + keys[(step + 1) % 3] + step
    return a, b


def _drawn(call: LoweringCall, shape: Shape, formula: Callable[[Node, Node], Node]) -> Array:
    """The array of `formula` on two random words."""
    key, zero = call.random_key(), const(0, INT32)
    return Array.of(
        shape, lambda at: formula(*threefry(key, index(flatten(at, shape)).to(INT32), zero))
    )


def _fraction(word: Node, dtype: DType = FLOAT32) -> Node:
    """A number from 0 to below 1, which stays below 1 when it is rounded to the type."""
    digits = _DIGITS.get(dtype.name, 24)
    return _top_bits(word, digits).to(FLOAT32) * 2.0**-digits


def _exponential(word: Node) -> Node:
    """A draw of mean 1, which is neither zero nor infinite."""
    return -apply("log", (_top_bits(word, 23).to(FLOAT32) + 0.5) * 2.0**-23)


@generates("uniform.default")
def uniform(call: LoweringCall, x: Array, low: Any, high: Any, *, generator: Any) -> Array:
    require(x.dtype.is_float, "unusual elements")
    start, stop = number(low, FLOAT32), number(high, FLOAT32)

    def formula(word: Node, _: Node) -> Node:
        value = (start + _fraction(word, x.dtype) * (stop - start)).to(x.dtype).to(FLOAT32)
        return where(value.eq(stop), start, value)

    return _drawn(call, x.shape, formula)


@generates("normal.default")
def normal(call: LoweringCall, x: Array, mean: Any, deviation: Any, *, generator: Any) -> Array:
    """Box and Muller's transform."""
    require(x.dtype.is_float, "unusual elements")

    def formula(a: Node, b: Node) -> Node:
        value = apply("sqrt", _exponential(a) * 2) * apply("cos", _fraction(b) * (2 * math.pi))
        return value * number(deviation, FLOAT32) + number(mean, FLOAT32)

    return _drawn(call, x.shape, formula)


@generates("exponential.default")
def exponential(call: LoweringCall, x: Array, rate: Any, *, generator: Any) -> Array:
    require(x.dtype.is_float, "unusual elements")
    return _drawn(call, x.shape, lambda word, _: _exponential(word) / number(rate, FLOAT32))


@generates("bernoulli.float", "bernoulli.Tensor")
def bernoulli(call: LoweringCall, x: Array, p: Any, *, generator: Any = None) -> Array:
    chances = p.to(FLOAT32) if isinstance(p, Array) else Array((), number(p, FLOAT32))
    return each(operator.lt, _drawn(call, x.shape, lambda word, _: _fraction(word)), chances)


@generates("native_dropout.default")
def dropout(call: LoweringCall, x: Array, p: Any, train: bool | None) -> list[Array]:
    require(train is not False and x.dtype.is_float, "nothing is dropped")
    chance = 1 - number(p, FLOAT32)
    kept = _drawn(call, x.shape, lambda word, _: _fraction(word) < chance)
    scale = where(chance.eq(0), 0, 1 / chance)
    return [each(lambda a, keeps: a * keeps.to(FLOAT32) * scale, x.widened(), kept), kept]


@generates("random.from", "random.to", sizes=("from", "to"))
def integers(call: LoweringCall, x: Array, *bounds: Int | None, generator: Any) -> Array:
    low, high = (0, *bounds)[-2:]
    require(high is not None and low is not None, "no upper bound")
    assert high is not None and low is not None
    most = min(
        x.dtype.highest + 1, 2 ** _DIGITS.get(x.dtype.name, 24) if x.dtype.is_float else 2**30
    )
    least = max(x.dtype.lowest, -most)
    require(
        decide(int(least), low) and decide(low + 1, high) and decide(high, int(most)),
        "a wide range",
    )

    def formula(a: Node, b: Node) -> Node:
        # With 62 random bits, the remainder's bias is below one in two billion.
        bits = apply("shl", _top_bits(a, 31).to(INT64), 31) | _top_bits(b, 31).to(INT64)
        return apply("rem", bits, index(high - low)) + index(low)

    return _drawn(call, x.shape, formula)


@generates("randperm.default", "randperm.generator_out")
def permutation(call: LoweringCall, count: Int, **_: Any) -> Array:
    keys = _drawn(call, (count,), lambda a, b: apply("shl", a.to(INT64), 32) ^ b.to(INT64))
    return sorted_positions(call, call.materialized(keys), descending=False)


@generates("multinomial", sizes=("num_samples",))
def multinomial(
    call: LoweringCall, weights: Array, count: Int, replacement: bool, *, generator: Any
) -> Array:
    """Without replacement, the winners of a race whose waiting times are exponential."""
    require(weights.rank in (1, 2) and 0 not in weights.shape and decide(1, count))
    weights, last = weights.widened(), weights.rank - 1
    shape = (*weights.shape[:-1], count)
    if is_zero(count - 1) or not replacement:
        times = _drawn(call, weights.shape, lambda word, _: _exponential(word))
        speeds = call.materialized(each(operator.truediv, weights, times))
        if hint(count) == 1:
            chosen = reductions.first_extreme(call, "max", speeds, last, keepdim=True)[1]
        else:
            chosen = topk(call, speeds, count, last, True, True)[1]
    else:
        sums = call.scan("add", weights, last)
        ends = Array.of(shape, lambda at: sums[(*at[:-1], weights.shape[-1] - 1)])
        points = each(operator.mul, _drawn(call, shape, lambda word, _: _fraction(word)), ends)
        chosen = ordering.searchsorted(call, sums, points, out_int32=False, right=True)
    # Weights that are no distribution make the choice a bad index, which raises.
    sound = each(lambda w: where(w >= 0, w, math.nan), weights)
    whole = call.reduce("add", sound, [last])
    is_valid = each(lambda s: ((s > 0) & (s < math.inf)).to(BOOL), whole)
    return each(lambda at, ok: check(where(ok, at, -1), weights.shape[-1]), chosen, is_valid)
