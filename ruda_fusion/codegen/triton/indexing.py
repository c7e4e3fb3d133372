"""The indices of a tile: from the program's number to addresses and masks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.ir.graph import Dim, Kernel
from ruda_fusion.ir.target import STAGED_BYTES, VECTOR_BYTES
from ruda_fusion.symbolic import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Lookup,
    Mask,
    Mod,
    Var,
    affine,
    at_most,
    atoms,
    bounds,
    divisor,
    floordiv,
    hint,
    is_zero,
    linear,
    mod,
    product,
    substitute,
    unflatten,
    variables,
)

# Below 2**31 by more than any block, so that the idle lanes of a last tile do not wrap.
INT32_LIMIT = 2**31 - 2**20
MAX_STEPS_AHEAD = 2
# Peeling doubles the code to compile.
MIN_TILES_TO_PEEL = 256
# Views of one flat buffer share their code, if such offsets are parameters.
FAR_OFFSET = 2**16


class Indexer:
    def __init__(self, kernel: Kernel, arguments: KernelArguments, body: Body, wide: bool) -> None:
        self._kernel, self._arguments, self._body, self.wide = kernel, arguments, body, wide
        self.dims = kernel.tile
        # A dimension with a block of one element is a scalar, and takes no axis of the tensors.
        self.tensor_dims = [dim for dim in self.dims if dim.block > 1]
        self._position = {dim: Var(f"x{at}", dim.size) for at, dim in enumerate(self.dims)}
        self._digits: dict[Atom, Int] = {}
        for dim, position in self._position.items():
            digits = unflatten(position.expr, [axis.size for axis in dim.axes])
            self._digits.update(zip(dim.axes, digits, strict=True))
        # While an unmasked part is written: its dimension, and the index that it aligns.
        self._unmasked: Dim | None = None
        self._aligned: Int | None = None
        # What each offset that is a parameter is a multiple of.
        self._offsets: dict[str, int] = {}

    def spanned(self, axes: Iterable[Var]) -> list[Dim]:
        used = set(axes)
        return [dim for dim in self.dims if not used.isdisjoint(dim.axes)]

    def shape(self, dims: Iterable[Dim]) -> list[int]:
        used = set(dims)
        return [dim.block if dim in used else 1 for dim in self.tensor_dims]

    def tiles(self, program: str) -> Iterator[None]:
        """Yield for each form of the tile's body.

        A mask that ends inside a vector rules out vector loads, so only the last tile takes it.
        """
        starts = self._begin(program)
        if not starts or self.dims[-1] not in starts or not self._only_the_end_is_odd():
            yield
            return
        dim = self.dims[-1]
        with self._body.block(f"if {starts[dim]} < {self._arguments.number(_blocks(dim) - 1)}:"):
            self._unmasked = dim
            yield
            self._unmasked = None
        with self._body.block("else:"):
            yield

    def _only_the_end_is_odd(self) -> bool:
        dim, kernel = self.dims[-1], self._kernel
        if kernel.reductions or hint(dim.size) < MIN_TILES_TO_PEEL * dim.block:
            return False
        position = self._position[dim]
        for stage in kernel.stages:
            width = min(dim.block, VECTOR_BYTES // stage.expr.dtype.itemsize)
            strides, offset = linear(substitute(stage.at, self._digits) - position.expr)
            aligned = not any(hint(n) % width for n in (offset, *strides.values()))
            if aligned and (position,) not in strides and hint(dim.size) % width:
                return True
        return False

    def _begin(self, program: str) -> dict[Dim, str]:
        """Define the positions that no loop steps through. Returns the number of each block."""
        grid = [dim for dim in self.dims if dim.mode == "grid" and _blocks(dim) != 1]
        if grid:
            self._body.add(f"program = {program}{'.to(tl.int64)' * self.wide}")
        starts: dict[Dim, str] = {}
        for dim in reversed(grid):
            starts[dim] = "program"
            if dim is not grid[0]:
                count = self._arguments.number(_blocks(dim))
                starts[dim] = f"block{self.dims.index(dim)}"
                self._body.add(f"{starts[dim]} = program % {count}")
                self._body.add(f"program = program // {count}")
        for dim in self.dims:
            if dim.mode != "loop":
                scale = f" * {dim.block}" * (dim.block > 1)
                self._define(dim, starts[dim] + scale if dim in starts else None)
        return starts

    def steps(self, dim: Dim, in_order: bool) -> Iterator[None]:
        """Write loops that cover the dimension, and yield for the body of each.

        Rows of an odd length start anywhere, which rules out vector loads. So one loop takes the
        whole blocks from the first aligned element on, and another what lies before and after.
        """
        body, size = self._body, self._arguments.number(dim.size)
        row = None if in_order else self._unaligned_row(dim)
        if row is None:
            ahead = self._steps_ahead(dim)
            stages = f", num_stages={ahead + 1}" if ahead else ""
            with body.block(f"for start in tl.range(0, {size}, {dim.block}{stages}):"):
                self._define(dim, "start")
                yield
            return
        position = self._position[dim]
        first = self._arguments.polynomial(row - position.expr, self._atom)
        head = body.assign(f"tl.minimum(-({first}) & {VECTOR_BYTES - 1}, {size})", "head")
        middle = body.assign(f"({size} - {head}) // {dim.block} * {dim.block}", "middle")
        with body.block(f"for start in tl.range({head}, {head} + {middle}, {dim.block}):"):
            self._unmasked, self._aligned = dim, row
            self._define(dim, "start")
            yield
            self._unmasked = self._aligned = None
        with body.block(f"for start in tl.range(0, {size} - {middle}, {dim.block}):"):
            self._define(
                dim, f"tl.where(start + {self._lanes(dim)} < {head}, start, start + {middle})"
            )
            yield

    def _steps_ahead(self, loop: Dim) -> int:
        """A tile of whole rows waits for its reductions, so it loads ahead into shared memory."""
        if all(dim.mode != "whole" for dim in self.dims):
            return 0
        loads = (node for node in self._kernel.loads if loop in self.spanned(node.axes))
        nbytes = sum(math.prod(self.shape(self.spanned(n.axes))) * n.dtype.itemsize for n in loads)
        return min(MAX_STEPS_AHEAD, STAGED_BYTES // max(nbytes, 1))

    def _unaligned_row(self, dim: Dim) -> Int | None:
        """The index of the largest load, if the tile is one row of it that no hint can align."""
        if self.tensor_dims != [dim] or dim.block < VECTOR_BYTES:
            return None
        loads = [
            node for node in self._kernel.loads if dim.axes[0] in node.axes and not node.inputs
        ]
        if not loads:
            return None
        at = substitute(max(loads, key=lambda node: len(node.axes)).detail.at, self._digits)
        position = self._position[dim]
        strides, offset = linear(at - position.expr)
        odd = any(hint(n) % (VECTOR_BYTES // 2) for n in (dim.size, offset, *strides.values()))
        return at if odd and affine(at).get(position) == 1 else None

    def _lanes(self, dim: Dim) -> str:
        axes = ", ".join(":" if other is dim else "None" for other in self.tensor_dims)
        return f"tl.arange(0, {dim.block})" + f"[{axes}]" * (len(self.tensor_dims) > 1)

    def _is_ragged(self, dim: Dim) -> bool:
        whole = dim.size % dim.block == 0 if isinstance(dim.size, int) else dim.block == 1
        peeled = dim.mode == "loop" and self._unaligned_row(dim) is not None
        return (peeled or dim.any_size or not whole) and dim is not self._unmasked

    def _define(self, dim: Dim, start: str | None) -> None:
        # A loop counts in 32 bits if its own bounds fit, whatever its counter is multiplied by.
        narrow_counter = self.wide and dim.mode == "loop"
        lanes = "tl.full([], 0, tl.int32)" if start is None or narrow_counter else None
        if dim.block > 1:
            lanes = self._lanes(dim)
        if lanes and self.wide:
            lanes += ".to(tl.int64)"
        position = self._position[dim]
        self._body.add(f"{position} = {' + '.join(filter(None, (start, lanes)))}")
        if self._is_ragged(dim):
            name = self._arguments.variable if dim.any_size else self._arguments.number
            self._body.add(f"{position}_inside = {position} < {name(dim.size)}")

    def index(self, index: Int) -> str:
        return self._arguments.polynomial(substitute(index, self._digits), self._atom)

    def address(self, index: Int, dims: Iterable[Dim]) -> str:
        """An index that is a tensor with at least these dimensions."""
        if substitute(index, self._digits) == self._aligned:
            return f"tl.multiple_of({self.index(index)}, {VECTOR_BYTES})"
        shape, text = self.shape(dims), self.index(index)
        if isinstance(offset := linear(index)[1], int) and offset >= FAR_OFFSET:
            name = self._arguments.variable(offset)
            self._offsets[name] = math.gcd(offset, VECTOR_BYTES)
            text = f"{self.index(index - offset)} + {name}"
        if not shape or self.shape(self.spanned(variables(index))) == shape != self.shape(()):
            return text
        return f"{text} + tl.full({shape}, 0, tl.int{64 if self.wide else 32})"

    def conditions(self, dims: Iterable[Dim], mask: Mask = ()) -> str:
        """That a lane lies inside these dimensions and the mask. Empty if every lane does."""
        parts = [f"{self._position[dim]}_inside" for dim in dims if self._is_ragged(dim)]
        for condition in mask:
            # With a rising left side Triton can see where a whole vector shares the answer.
            strides, offset = linear(condition)
            if all(hint(stride) < 0 for stride in strides.values()):
                parts.append(f"({self.index(offset - condition)} < {self.index(offset + 1)})")
            else:
                parts.append(f"({self.index(condition - offset)} >= {self.index(-offset)})")
        return " & ".join(parts)

    def _atom(self, atom: Any) -> str:
        if isinstance(atom, Var):
            return atom.name
        if isinstance(atom, Lookup):
            return self._body.names[atom.source] + ".to(tl.int32)" * (not self.wide)
        numerator = self._arguments.polynomial(atom.numerator, self._atom)
        numerator = numerator if numerator.isalnum() else f"({numerator})"
        operator = "//" if isinstance(atom, FloorDiv) else "%"
        # Neither side is negative, and a signed division is the longer.
        kind = "int64" if self.wide else "int32"
        size = self._arguments.number(atom.denominator)
        size = size if size.isdigit() else f"{size}.to(tl.u{kind})"
        return self._body.shared(
            f"({numerator}.to(tl.u{kind}) {operator} {size}).to(tl.{kind})", "i"
        )

    def multiples(self) -> dict[str, int]:
        """What each number is a multiple of. Without that, no load is a vector load.

        One guard covers all the numbers that matter, so a kernel has just two variants.
        """
        if any(dim.any_size for dim in self.dims):
            return {}
        numbers = self._arguments.numbers
        known: dict[Int, int] = {
            n: math.gcd(16, divisor(n)) for n in numbers if isinstance(n, Expr)
        }
        addresses = [(s.at, s.expr.dtype) for s in self._kernel.stages]
        addresses += [(node.detail.at, node.dtype) for node in self._kernel.loads]
        width = VECTOR_BYTES // min(dtype.itemsize for _, dtype in addresses)
        relevant = [size for dim in self.dims[-1:] for size in (dim.size, dim.axes[-1].size)]
        for at, _ in addresses:
            strides, offset = linear(substitute(at, self._digits))
            relevant += [*strides.values(), offset]
        doubtful = [n for n in dict.fromkeys(relevant) if known.get(n, width) < width]
        if is_zero(sum(mod(number, width) for number in doubtful)):
            known.update(dict.fromkeys(doubtful, width))
        named = self._offsets | {numbers[number]: factor for number, factor in known.items()}
        return {name: factor for name, factor in named.items() if factor > 1}


def _blocks(dim: Dim) -> Int:
    return floordiv(dim.size + dim.block - 1, dim.block)


def programs(kernel: Kernel) -> Int:
    return product(_blocks(dim) for dim in kernel.tile if dim.mode == "grid")


def fits_int32(kernel: Kernel) -> bool:
    divisions = (
        a for index in kernel.indices for a in atoms(index) if isinstance(a, FloorDiv | Mod)
    )
    indices = [*kernel.indices, *(a.numerator for a in divisions), *(d.size for d in kernel.tile)]
    strides = [stride for index in indices for stride in linear(index)[0].values()]
    ranges = dict.fromkeys(map(bounds, [*indices, *strides, *(linear(i)[1] for i in indices)]))
    return all(at_most(-INT32_LIMIT, low) and at_most(high, INT32_LIMIT) for low, high in ranges)
