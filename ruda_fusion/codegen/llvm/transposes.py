"""Copies a transposed load to a scratch array, in squares of up to 16 by 16 elements.

Each square is loaded as vectors, transposed in registers by shuffles, and stored as vectors. Left
to itself, LLVM would load each element of a vector separately.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import NO_UNROLL, FunctionBuilder, vector_width
from ruda_fusion.codegen.llvm.values import ScratchArray, ValueEmitter
from ruda_fusion.ir.dtypes import BOOL
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import Var, affine, hint, power_below

# The side of a square, in elements. A larger square would not fit in the registers.
MIN_LANES, MAX_LANES = 4, 16


class Square(NamedTuple):
    """The two axes that a transposing copy swaps, and the side of its squares in elements."""

    # The axis that is contiguous in the source.
    read: Var
    # The axis that is contiguous in the scratch array.
    written: Var
    lanes: int


def square_for(node: Node, axes: Sequence[Var], blocks: Mapping[Var, int]) -> Square | None:
    """Return the square for a plain load that is contiguous along another axis than the last."""
    if node.op != "load" or node.inputs or node.detail.mask or node.dtype is BOOL:
        return None
    steps = affine(node.detail.at)
    read = next((axis for axis in axes if steps.get(axis) == 1), None)
    if read is None or steps.get(axes[-1], 1) == 1:
        return None
    sides = (min(hint(axis.size), blocks.get(axis, MAX_LANES)) for axis in (read, axes[-1]))
    lanes = power_below(min(*sides, MAX_LANES, toolchain.vector_bytes() // node.dtype.itemsize))
    return Square(read, axes[-1], lanes) if lanes >= MIN_LANES else None


def copy_transposed(
    code: FunctionBuilder, values: ValueEmitter, load: Node, array: ScratchArray, square: Square
) -> None:
    """Write the loops over the square's two axes. The caller has opened those over the others.

    The last square along a side overlaps the one before it. A tile that is thinner than a square is
    copied element by element.
    """
    read, written, lanes = square
    spare = {
        axis: code.assign(f"sub nsw i64 {stop}, {code.assign(f'add nsw i64 {start}, {lanes}')}")
        for axis in (written, read)
        for start, stop in [values.ranges[axis]]
    }
    least = code.call("llvm.smin.i64", "i64", *spare.values())

    def place(axis: Var, step: str) -> None:
        offset = code.assign(f"mul nsw i64 {step}, {lanes}")
        offset = code.call("llvm.smin.i64", "i64", offset, spare[axis])
        code.names[axis] = code.assign(f"add nsw i64 {values.ranges[axis][0]}, {offset}")

    with code.when(code.assign(f"icmp sge i64 {least}, 0")):
        down, across = (
            code.assign(f"udiv i64 {code.assign(f'add i64 {room}, {2 * lanes - 1}')}, {lanes}")
            for room in spare.values()
        )
        with code.loop(written.name, "0", down, NO_UNROLL) as row:
            place(written, row)
            with code.loop(read.name, "0", across, NO_UNROLL) as column:
                place(read, column)
                _copy_square(code, values, load, array, square)
    with (
        code.when(code.assign(f"icmp slt i64 {least}, 0")),
        code.loop(written.name, *values.ranges[written], NO_UNROLL) as row,
        code.loop(read.name, *values.ranges[read], NO_UNROLL, vector_width(1)) as column,
    ):
        code.names.update({written: row, read: column})
        values.put(load.dtype, values.value(load), values.place(array))


def _copy_square(
    code: FunctionBuilder, values: ValueEmitter, load: Node, array: ScratchArray, square: Square
) -> None:
    (value, at, _), (read, written, lanes) = load.detail, square
    vector, half = f"<{lanes} x {array.kind}>", lanes // 2
    source, pitch = values.address(value, load.dtype, at), values.index(affine(at)[written])
    rows = [
        code.load(vector, code.offset(array.kind, source, code.assign(f"mul i64 {pitch}, {row}")))
        for row in range(lanes)
    ]
    # Each round rotates the bits of an element's position by one, until row and column are swapped.
    for _ in range(half.bit_length()):
        rows = [
            code.shuffle(vector, a, b, [start + i // 2 + i % 2 * lanes for i in range(lanes)])
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    corner = values.place(array)
    for row, name in enumerate(rows):
        code.store(
            vector, name, code.offset(array.kind, corner, values.index(row * array.steps[read]))
        )
