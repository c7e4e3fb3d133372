"""Convert and scale packed integers two at a time, from the two halves of a 32-bit word.

    before:  a = bf16(bits 0..3 of w) * s;  b = bf16(bits 16..19 of w) * s
    after:   p = fma_pair(fma_pair(field(w, ...), 1, -136), twice(s), -0.0)
             a = low half of p;  b = high half of p

A pair is two 16-bit floats in an int32. Each element is rewritten alone, as one half of a pair. If
the other half is needed too, it comes from the same interned node. The bits stay the same, which a
test checks for every integer and every scale.
"""

import struct

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT16, INT32, DType
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.fields import shifted, signed_field

_MANTISSA_BITS = {BFLOAT16: 7, FLOAT16: 10}
# The bits of -0.0 in either 16-bit type. Adding it changes no product, not even a zero's sign.
_NEGATIVE_ZERO = 0x8000


def unpack_in_pairs(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_in_pairs)) if target.half_arithmetic else graph


def _in_pairs(node: Node) -> Node | None:
    if node.op == "mul" and node.dtype.is_half:
        return _scaled(*sorted(node.args, key=lambda factor: _pair_of(factor) is None))
    if node.op == "fma" and (factor := _widened(node.args[0])) is not None:
        return apply("fma", factor, *node.args[1:])
    if node.op != "cast" or not node.dtype.is_half:
        return None
    (source,) = node.args
    if source.op == "cast" and source.dtype is FLOAT32:
        (source,) = source.args
    field = signed_field(source)
    return _unpacked(*field, node.dtype) if field else None


def _unpacked(word: Node, start: int, width: int, dtype: DType) -> Node | None:
    """A signed bit field as a 16-bit float, or None if the field does not fit the mantissa.

    The field goes into the mantissa of a float in which the field's lowest bit is worth 1. With its
    sign bit flipped, the field counts up from its least value. Subtracting a constant leaves the
    integer.
    """
    (is_high, start), mantissa = divmod(start, 16), _MANTISSA_BITS[dtype]
    if width > mantissa or start + width > 16:
        return None
    # Fields that fit into one mantissa share a shift.
    place = start % (mantissa - mantissa % width) // width * width
    sign, unit = 1 << (width - 1), 2 ** (mantissa - place)
    word = apply("shr", word, start - place) if start > place else word
    mask, flips = ((1 << width) - 1) << place, _bits(unit, dtype) | (sign << place)
    pair = apply("field", word, _in_both_halves(mask), _in_both_halves(flips))
    one, offset = _in_both_halves(_bits(1, dtype)), _in_both_halves(_bits(-unit - sign, dtype))
    return _half(apply(f"fma_{dtype}_pair", pair, one, offset), bool(is_high), dtype)


def _scaled(element: Node, scale: Node) -> Node | None:
    """The product as half of a pair. The element must be an unpacked integer, for `_widened`."""
    pair, is_high = _pair_of(element) or (None, False)
    if pair is None or pair.args[0].op != "field":
        return None
    scales = apply("twice", scale.bitcast(INT16).to(INT32))
    return _half(
        apply(pair.op, pair, scales, _in_both_halves(_NEGATIVE_ZERO)), is_high, scale.dtype
    )


def _widened(factor: Node) -> Node | None:
    """The fp32 of a scaled bf16 element, computed without a conversion.

    A bf16 product in the high half of a word, with zeros below it, is its own fp32. A zero loses
    its sign, as it would in any sum.
    """
    if factor.op != "cast" or (factor.args[0].dtype, factor.dtype) != (BFLOAT16, FLOAT32):
        return None
    product, is_high = _pair_of(factor.args[0]) or (None, False)
    if product is None or product.args[1].op != "twice":
        return None
    integers, scales, _ = product.args
    integers = integers if is_high else apply("twice", integers)
    return apply(product.op, integers, apply("shl", scales.args[0], 16), 0).bitcast(FLOAT32)


def _half(pair: Node, is_high: bool, dtype: DType) -> Node:
    return (apply("shr", pair, 16) if is_high else pair).to(INT16).bitcast(dtype)


def _pair_of(element: Node) -> tuple[Node, bool] | None:
    """The pair that an element is half of, and whether it is the high half."""
    if element.op != "bitcast" or element.args[0].op != "cast":
        return None
    pair, shift = shifted(element.args[0].args[0], "shr")
    return (pair, shift == 16) if pair.op == f"fma_{element.dtype}_pair" else None


def _bits(number: int, dtype: DType) -> int:
    """The 16 bits of a number that the type holds exactly."""
    return struct.unpack(">H", struct.pack(">e" if dtype is FLOAT16 else ">f", number)[:2])[0]


def _in_both_halves(bits: int) -> int:
    return int(INT32.convert(bits << 16 | bits))
