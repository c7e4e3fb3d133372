"""Writes a kernel with a `dot` as a tiled matmul, with its epilogue.

The two factors may be any expressions. So a convolution is a matmul whose left factor gathers
patches as it loads them (implicit GEMM). A workgroup computes a square tile of the result. It steps
through the depth, and stages a slice of each factor in workgroup memory. Each lane keeps a block of
the tile in registers, as vectors of four columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.codegen.wgsl.values import Statements
from ruda_fusion.codegen.wgsl.workgroups import LANES, MAX_TURNS, TooLarge, groups_for
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, Var, affine, decide, hint

# The lanes of a workgroup form a square of this side.
SIDE = 16
# A result of at least this many rows and columns gets tiles of 128, and any other tiles of 64.
MIN_LARGE_SIDE = 1024
DECLARATIONS = "".join(
    f"var<workgroup> {name}: array<vec4f, {LANES}>;\n" for name in ("lhs", "rhs")
)


class Factor(NamedTuple):
    """One side of the product: its rows or its columns, and where the tile starts among those."""

    staged: str
    axes: list[Var]
    first: str


class TiledProduct:
    """Writes one kernel. Several dots in it share their axes, and run one after the other."""

    def __init__(self, kernel: Kernel, code: Statements) -> None:
        self._kernel, self._code = kernel, code
        (reduced,) = kernel.reduced
        self._depth = [axis for axis in kernel.axes if axis in reduced]
        kept = [axis for axis in kernel.axes if axis not in reduced]
        used = [
            frozenset[Var]().union(*(node.args[0].args[side].axes for node in kernel.reductions))
            for side in (0, 1)
        ]
        # Columns are the side along which the result is contiguous.
        self._order = (1, 0) if kept and kept[-1] in used[0] - used[1] else (0, 1)
        self._rows, self._columns = (
            [axis for axis in kept if axis in used[side] - used[1 - side]] for side in self._order
        )
        self._batch = [axis for axis in kept if axis not in (*self._rows, *self._columns)]
        is_large = min(hint(extent(own)) for own in (self._rows, self._columns)) >= MIN_LARGE_SIDE
        # The vectors that a lane has along each side. A slice is one vector for each lane.
        self._vectors = 2 if is_large else 1
        self._tile, self._slice = 4 * SIDE * self._vectors, SIDE // self._vectors

    def write(self) -> Int:
        code, tile, depth = self._code, self._tile, extent(self._depth)
        if not decide(depth * len(self._kernel.reductions), MAX_TURNS * 7 // 8):
            raise TooLarge(f"WebGPU cannot multiply matrices of this size {hint(depth):,} deep")
        down, across = (groups_for(extent(own), tile) for own in (self._rows, self._columns))
        code.bind(self._batch, code.let(f"group / ({code.index(down * across)})"))
        row = code.let(f"group / ({code.index(across)}) % ({code.index(down)}) * {tile}")
        column = code.let(f"group % ({code.index(across)}) * {tile}")
        factors = Factor("lhs", self._rows, row), Factor("rhs", self._columns, column)
        blocks = {node: self._multiply(node.args[0], factors) for node in self._kernel.reductions}
        self._finish(blocks, factors)
        return extent(self._batch) * down * across

    def _multiply(self, dot: Node, factors: Sequence[Factor]) -> str:
        """Returns the name of an array with this lane's block of the tile, row by row."""
        code, vectors = self._code, range(self._vectors)
        totals = {
            (a, part, b): code.let("vec4f()", "var")
            for a in vectors
            for part in "xyzw"
            for b in vectors
        }
        depth = code.index(extent(self._depth))
        with code.block(f"for (var start = 0; start < {depth}; start += {self._slice})"):
            for side, factor in zip(self._order, factors, strict=True):
                self._stage(dot.args[side], factor)
            code.add("workgroupBarrier();")
            with code.block(f"for (var at = 0; at < {LANES}; at += {SIDE * self._vectors})"):
                lefts = [code.let(f"lhs[at + lane / {SIDE} + {SIDE * a}]") for a in vectors]
                rights = [code.let(f"rhs[at + lane % {SIDE} + {SIDE * b}]") for b in vectors]
                for (a, part, b), total in totals.items():
                    code.add(f"{total} = fma(vec4f({lefts[a]}.{part}), {rights[b]}, {total});")
            code.add("workgroupBarrier();")
        return code.let(f"array({', '.join(totals.values())})", "var")

    def _stage(self, element: Node, factor: Factor) -> None:
        """Put a slice of a factor into workgroup memory, with zeros beyond its edges."""
        code, width = self._code, SIDE * self._vectors
        loads = (node for node in walk([element]) if node.op == "load")
        # Adjacent lanes take adjacent memory, so that their loads coalesce.
        step, vector = f"lane / {width}", f"lane % {width}"
        if any(affine(load.detail.at).get(self._depth[-1]) == 1 for load in loads):
            step, vector = f"lane % {self._slice}", f"lane / {self._slice}"
        step, vector, staged = code.let(step), code.let(vector), code.let("vec4f()", "var")
        deep = code.let(f"start + {step}")
        with code.block(f"if ({deep} < {code.index(extent(self._depth))})"):
            code.bind(self._depth, deep)
            for at, part in enumerate("xyzw"):
                position = code.let(f"{factor.first} + {vector} * 4 + {at}")
                with code.block(f"if ({position} < {code.index(extent(factor.axes))})"):
                    code.bind(factor.axes, position)
                    code.add(f"{staged}.{part} = {code.value(element)};")
        code.add(f"{factor.staged}[{step} * {width} + {vector}] = {staged};")

    def _finish(self, blocks: dict[Node, str], factors: Sequence[Factor]) -> None:
        """Run the epilogue for each element of this lane's block."""
        code, side = self._code, 4 * self._vectors
        with code.block(f"for (var at = 0; at < {side * side}; at++)"):
            owns = (f"at / {side}", f"lane / {SIDE}"), (f"at % {side}", f"lane % {SIDE}")
            positions = [
                code.let(f"{factor.first} + ({own}) / 4 * {4 * SIDE} + {lane} * 4 + ({own}) % 4")
                for factor, (own, lane) in zip(factors, owns, strict=True)
            ]
            pairs = list(zip(positions, factors, strict=True))
            inside = " & ".join(f"({at} < {code.index(extent(own.axes))})" for at, own in pairs)
            with code.block(f"if ({inside})"):
                for position, factor in pairs:
                    code.bind(factor.axes, position)
                for node, block in blocks.items():
                    code.names[node] = code.let(f"{block}[at / 4][at % 4]")
                code.store(self._kernel.stages)
