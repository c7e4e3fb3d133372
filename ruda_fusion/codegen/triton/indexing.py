"""Writes a tile's index arithmetic: from the program id to positions, addresses and masks.

Each dimension of the tile has a *position* (`x0`, `x1`, ...), from which the kernel's loop axes are
derived. Triton makes vector loads only where it can prove that the address is aligned and that the
mask is the same for the whole vector, so much of this module serves to make that provable.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.ir.graph import Dim, Kernel, is_worth_specialising
from ruda_fusion.ir.target import STAGED_BYTES, VECTOR_BYTES
from ruda_fusion.symbolic import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Lookup,
    Mask,
    Var,
    affine,
    divisor,
    favours,
    floordiv,
    hint,
    linear,
    matches,
    mod,
    product,
    substitute,
    unflatten,
    variables,
)

# How many iterations ahead a software-pipelined loop may load.
MAX_PREFETCH_STEPS = 2
# Peeling the last tile doubles the code to compile, so it takes at least this many tiles to pay.
MIN_TILES_TO_PEEL = 256
# Constant offsets from this many elements on are parameters, so views of a flat buffer share code.
MIN_OFFSET_PARAMETER = 2**16


class Indexer:
    """Writes the positions and loops of a tile. With `wide`, indices have 64 bits, not 32."""

    def __init__(self, kernel: Kernel, arguments: KernelArguments, body: Body, wide: bool) -> None:
        self._kernel, self._arguments, self._body, self.wide = kernel, arguments, body, wide
        self.dims = kernel.tile
        # A dimension with a block of one element is a scalar, and takes no axis of the tensors.
        self.tensor_dims = [dim for dim in self.dims if dim.block > 1]
        self._position = {dim: Var(f"x{at}", dim.size) for at, dim in enumerate(self.dims)}
        # Each loop axis of the kernel, as an expression of its dimension's position.
        self._axis_values: dict[Atom, Int] = {}
        for dim, position in self._position.items():
            digits = unflatten(position.expr, [axis.size for axis in dim.axes])
            self._axis_values.update(zip(dim.axes, digits, strict=True))
        # Inside peeled code: the dimension that needs no mask, and the index that is aligned.
        self._unmasked: Dim | None = None
        self._aligned: Int | None = None
        # The known divisor of each offset that became a parameter.
        self._offset_multiples: dict[str, int] = {}
        # The divisors that parameters have at the sizes at hand, which the kernel must test.
        self.likely_multiples: dict[str, int] = {}

    def spanned(self, axes: Iterable[Var]) -> list[Dim]:
        """Return the tile's dimensions that contain any of these axes."""
        used = set(axes)
        return [dim for dim in self.dims if not used.isdisjoint(dim.axes)]

    def shape(self, dims: Iterable[Dim]) -> list[int]:
        """Return the shape of a tensor that varies along these dimensions only."""
        used = set(dims)
        return [dim.block if dim in used else 1 for dim in self.tensor_dims]

    def tiles(self, program: str) -> Iterator[None]:
        """Define the tile's positions, then yield for each copy of the body to be written.

        A mask that ends inside a vector rules out vector loads. So where only the length is odd,
        the last tile is peeled: it gets a masked copy of the body, and all others an unmasked copy.
        """
        starts = self._define_grid(program)
        if not starts or self.dims[-1] not in starts or not self._peels_last_tile():
            yield
            return
        dim = self.dims[-1]
        last = self._arguments.number(block_count(dim) - 1)
        with self._body.block(f"if {starts[dim]} < {last}:"):
            self._unmasked = dim
            yield
            self._unmasked = None
        with self._body.block("else:"):
            yield

    def _peels_last_tile(self) -> bool:
        """Whether a long store is aligned to vectors except for its length."""
        dim, kernel = self.dims[-1], self._kernel
        if kernel.reductions or hint(dim.size) < MIN_TILES_TO_PEEL * dim.block:
            return False
        position = self._position[dim]
        for stage in kernel.stages:
            width = min(dim.block, VECTOR_BYTES // stage.expr.dtype.itemsize)
            strides, offset = linear(substitute(stage.at, self._axis_values) - position.expr)
            aligned = not any(hint(n) % width for n in (offset, *strides.values()))
            if aligned and (position,) not in strides and hint(dim.size) % width:
                return True
        return False

    def _define_grid(self, program: str) -> dict[Dim, str]:
        """Define every position but the loop's. Return each grid dimension's block number."""
        grid = [dim for dim in self.dims if dim.mode == "grid" and block_count(dim) != 1]
        if grid:
            widen = ".to(tl.int64)" if self.wide else ""
            self._body.add(f"program = {program}{widen}")
        starts: dict[Dim, str] = {}
        for dim in reversed(grid):
            starts[dim] = "program"
            if dim is not grid[0]:
                count = self._arguments.number(block_count(dim))
                starts[dim] = f"block{self.dims.index(dim)}"
                self._body.add(f"{starts[dim]} = program % {count}")
                self._body.add(f"program = program // {count}")
        for dim in self.dims:
            if dim.mode != "loop":
                scale = f" * {dim.block}" if dim.block > 1 else ""
                self._define_position(dim, starts[dim] + scale if dim in starts else None)
        return starts

    def steps(self, dim: Dim, in_order: bool) -> Iterator[None]:
        """Write the loops that cover a dimension, and yield inside the body of each.

        Rows of an odd length start at any alignment, which rules out vector loads. So unless the
        elements must be taken `in_order`, the loop is peeled. One loop takes the whole blocks from
        the first aligned element on, and a masked loop takes what lies before and after them.
        """
        body, size = self._body, self._arguments.number(dim.size)
        row = None if in_order else self._unaligned_row(dim)
        if row is None:
            ahead = self._prefetch_depth(dim)
            stages = f", num_stages={ahead + 1}" if ahead else ""
            with body.block(f"for start in tl.range(0, {size}, {dim.block}{stages}):"):
                self._define_position(dim, "start")
                yield
            return
        position = self._position[dim]
        first = self._arguments.polynomial(row - position.expr, self._atom)
        head = body.assign(f"tl.minimum(-({first}) & {VECTOR_BYTES - 1}, {size})", "head")
        middle = body.assign(f"({size} - {head}) // {dim.block} * {dim.block}", "middle")
        with body.block(f"for start in tl.range({head}, {head} + {middle}, {dim.block}):"):
            self._unmasked, self._aligned = dim, row
            self._define_position(dim, "start")
            yield
            self._unmasked = self._aligned = None
        with body.block(f"for start in tl.range(0, {size} - {middle}, {dim.block}):"):
            self._define_position(
                dim, f"tl.where(start + {self._lanes(dim)} < {head}, start, start + {middle})"
            )
            yield

    def _prefetch_depth(self, loop: Dim) -> int:
        """Return how many iterations ahead the loop loads (software pipelining).

        A tile of whole rows waits for its reductions in each iteration, so it loads the next rows
        into shared memory meanwhile, as far ahead as `STAGED_BYTES` allows.
        """
        if all(dim.mode != "whole" for dim in self.dims):
            return 0
        loads = (node for node in self._kernel.loads if loop in self.spanned(node.axes))
        nbytes = sum(math.prod(self.shape(self.spanned(n.axes))) * n.dtype.itemsize for n in loads)
        return min(MAX_PREFETCH_STEPS, STAGED_BYTES // max(nbytes, 1))

    def _unaligned_row(self, dim: Dim) -> Int | None:
        """Return the index of the largest load, if the tile is one unaligned row of it."""
        if self.tensor_dims != [dim] or dim.block < VECTOR_BYTES:
            return None
        loads = [
            node for node in self._kernel.loads if dim.axes[0] in node.axes and not node.inputs
        ]
        if not loads:
            return None
        at = substitute(max(loads, key=lambda node: len(node.axes)).detail.at, self._axis_values)
        position = self._position[dim]
        strides, offset = linear(at - position.expr)
        odd = any(hint(n) % (VECTOR_BYTES // 2) for n in (dim.size, offset, *strides.values()))
        return at if odd and affine(at).get(position) == 1 else None

    def _lanes(self, dim: Dim) -> str:
        axes = ", ".join(":" if other is dim else "None" for other in self.tensor_dims)
        lanes = f"tl.arange(0, {dim.block})"
        return f"{lanes}[{axes}]" if len(self.tensor_dims) > 1 else lanes

    def _needs_mask(self, dim: Dim) -> bool:
        whole = dim.size % dim.block == 0 if isinstance(dim.size, int) else dim.block == 1
        peeled = dim.mode == "loop" and self._unaligned_row(dim) is not None
        return (peeled or dim.any_size or not whole) and dim is not self._unmasked

    def _define_position(self, dim: Dim, start: str | None) -> None:
        """Write `x0 = start + lanes`, and the mask `x0_inside` if the dimension needs one."""
        # Triton's loop counter has 32 bits if its bounds fit, so a wide kernel must widen it.
        narrow_counter = self.wide and dim.mode == "loop"
        lanes = "tl.full([], 0, tl.int32)" if start is None or narrow_counter else None
        if dim.block > 1:
            lanes = self._lanes(dim)
        if lanes and self.wide:
            lanes += ".to(tl.int64)"
        position = self._position[dim]
        self._body.add(f"{position} = {' + '.join(filter(None, (start, lanes)))}")
        if self._needs_mask(dim):
            name = self._arguments.variable if dim.any_size else self._arguments.number
            self._body.add(f"{position}_inside = {position} < {name(dim.size)}")

    def index(self, index: Int) -> str:
        return self._arguments.polynomial(substitute(index, self._axis_values), self._atom)

    def address(self, index: Int, dims: Iterable[Dim]) -> str:
        """Return an element index as a tensor that spans at least these dimensions."""
        if substitute(index, self._axis_values) == self._aligned:
            return f"tl.multiple_of({self.index(index)}, {VECTOR_BYTES})"
        shape, text = self.shape(dims), self.index(index)
        if isinstance(offset := linear(index)[1], int) and offset >= MIN_OFFSET_PARAMETER:
            name = self._arguments.variable(offset)
            self._offset_multiples[name] = math.gcd(offset, VECTOR_BYTES)
            text = f"{self.index(index - offset)} + {name}"
        if not shape or self.shape(self.spanned(variables(index))) == shape != self.shape(()):
            return text
        return f"{text} + tl.full({shape}, 0, tl.int{64 if self.wide else 32})"

    def conditions(self, dims: Iterable[Dim], mask: Mask = ()) -> str:
        """Return the test that a lane is inside `dims` and the mask, or "" if all lanes are."""
        parts = [f"{self._position[dim]}_inside" for dim in dims if self._needs_mask(dim)]
        for condition in mask:
            # With an increasing left side, Triton can see that a whole vector has one answer.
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
            name = self._body.names[atom.source]
            return name if self.wide else f"{name}.to(tl.int32)"
        numerator = self._arguments.polynomial(atom.numerator, self._atom)
        numerator = numerator if numerator.isalnum() else f"({numerator})"
        operator = "//" if isinstance(atom, FloorDiv) else "%"
        # Neither operand is negative, and an unsigned division takes fewer instructions.
        kind = "int64" if self.wide else "int32"
        size = self._arguments.number(atom.denominator)
        size = size if size.isdigit() else f"{size}.to(tl.u{kind})"
        return self._body.cse(f"({numerator}.to(tl.u{kind}) {operator} {size}).to(tl.{kind})", "i")

    def multiples(self) -> dict[str, int]:
        """Return a known divisor of each integer parameter. Vector loads need these hints.

        One guard covers all the parameters that matter, so a kernel has only two variants: aligned
        and unaligned. In a general compilation they join `likely_multiples` instead.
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
            strides, offset = linear(substitute(at, self._axis_values))
            relevant += [*strides.values(), offset]
        doubtful = [n for n in dict.fromkeys(relevant) if known.get(n, width) < width]
        excess = sum(mod(number, width) for number in doubtful)
        if is_worth_specialising(excess, self._kernel.axes) and favours(excess, 0):
            if matches(excess, 0):
                known.update(dict.fromkeys(doubtful, width))
            else:
                self.likely_multiples = {numbers[n]: width for n in doubtful}
        named = self._offset_multiples | {numbers[n]: factor for n, factor in known.items()}
        return {name: factor for name, factor in named.items() if factor > 1}


def block_count(dim: Dim) -> Int:
    return floordiv(dim.size + dim.block - 1, dim.block)


def program_count(kernel: Kernel) -> Int:
    return product(block_count(dim) for dim in kernel.tile if dim.mode == "grid")
