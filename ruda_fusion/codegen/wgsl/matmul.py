"""Writes a kernel with a `dot` as a tiled matmul, with its epilogue.

The two factors may be any expressions. So a convolution is a matmul whose left factor gathers
patches as it loads them (implicit GEMM). A workgroup computes a square tile of the result. It steps
through the depth, and stages a slice of each factor in workgroup memory, while the next slice is on
its way. Each lane keeps a block of the tile in registers, as vectors of four columns.

A factor is loaded and staged in *quads*: four elements that are adjacent in its memory. They run
either along the depth, or along the factor's own side of the tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.codegen.wgsl.values import Statements
from ruda_fusion.codegen.wgsl.workgroups import (
    LANES,
    MAX_ITERATIONS,
    TooLarge,
    groups_for,
    hidden_iterations,
)
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Int, Var, affine, decide, elements, hint

# The lanes of a workgroup form a square of this side. A slice is as deep.
SIDE = 16
_PARTS = "xyzw"


class Side(NamedTuple):
    """The rows or the columns of the product, and the array in which their factor is staged."""

    staged: str
    axes: list[Var]
    # This lane's position along the side of its workgroup.
    lane: str
    # Whether its quads run along the depth.
    is_deep: bool


class Quad(NamedTuple):
    """Four adjacent elements of a factor, as a function of the axes that number the quads."""

    axes: list[Var]
    elements: list[Node]


class TiledProduct:
    """Writes one kernel. Several dots in it share their axes, and run one after the other."""

    _code: Statements

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel = kernel
        (reduced,) = kernel.reduced
        self._depth = [axis for axis in kernel.axes if axis in reduced]
        kept = [axis for axis in kernel.axes if axis not in reduced]
        factors = [[node.args[0].args[at] for node in kernel.reductions] for at in (0, 1)]
        used = [frozenset[Var]().union(*(own.axes for own in side)) for side in factors]
        # Columns are the side along which the result is contiguous.
        self._order = (1, 0) if kept and kept[-1] in used[0] - used[1] else (0, 1)
        lanes = {"lhs": f"(lane >> {SIDE.bit_length() - 1}u)", "rhs": f"(lane & {SIDE - 1})"}
        self._sides: list[Side] = []
        self._quads: dict[tuple[str, Node], Quad | None] = {}
        for (name, lane), at in zip(lanes.items(), self._order, strict=True):
            axes = [axis for axis in kept if axis in used[at] - used[1 - at]]
            steps = (affine(load.detail.at).get(self._depth[-1]) for load in _loads(factors[at]))
            self._sides.append(side := Side(name, axes, lane, 1 in steps))
            for factor in factors[at]:
                self._quads[name, factor] = _quad(factor, self._depth if side.is_deep else axes)
        self._batch = [axis for axis in kept if all(axis not in own.axes for own in self._sides)]
        in_quads = [node for quad in self._quads.values() if quad for node in quad.elements]
        self.loads = [*kernel.loads, *_loads(in_quads)]
        # The vectors that a lane has along each side. Large tiles must still fill the machine.
        large = 8 * SIDE
        is_large = min(elements(own.axes) for own in self._sides) >= large
        self._vectors = 2 if is_large and elements(kept) >= target.parallel_tiles * large**2 else 1
        self._tile = 4 * SIDE * self._vectors

    def write(self, code: Statements) -> Int:
        self._code, tile, depth = code, self._tile, extent(self._depth)
        in_epilogue = (4 * self._vectors) ** 2 * hidden_iterations(self._kernel)
        if not decide(depth * len(self._kernel.reductions), 2 * (MAX_ITERATIONS - in_epilogue)):
            raise TooLarge(f"WebGPU cannot multiply matrices of this size {hint(depth):,} deep")
        down, across = (groups_for(extent(own.axes), tile) for own in self._sides)
        above, column = code.divmod("group", across)
        batch, row = code.divmod(above, down)
        code.bind(self._batch, batch)
        self._firsts = {"lhs": code.let(f"{row} * {tile}"), "rhs": code.let(f"{column} * {tile}")}
        for side in self._sides:
            code.share(side.staged, "vec4f", LANES * self._vectors)
        self._finish({node: self._multiply(node.args[0]) for node in self._kernel.reductions})
        return extent(self._batch) * down * across

    def _multiply(self, dot: Node) -> str:
        """Returns the name of an array with this lane's block of the tile, row by row."""
        code, vectors = self._code, range(self._vectors)
        totals = [[code.let("vec4f()", "var") for _ in vectors] for _ in range(4 * self._vectors)]
        quads = {
            code.let("vec4f()", "var"): (dot.args[at], side, turn)
            for at, side in zip(self._order, self._sides, strict=True)
            for turn in vectors
        }
        # An iteration fetches one slice while it multiplies the one before. The first has zeros.
        stop = f"{code.index(extent(self._depth))} + {SIDE}"
        with code.block(f"for (var start = 0; start < {stop}; start += {SIDE})"):
            for name, (_, side, turn) in quads.items():
                code.add(f"{self._staged(side, *self._own_quad(side, turn))} = {name};")
            code.add("workgroupBarrier();")
            for name, source in quads.items():
                code.add(f"{name} = {self._fetch(*source)};")
            if self._vectors > 1:
                for step in range(SIDE // 4):
                    self._accumulate(totals, str(step))
            else:  # a loop compiles faster
                with code.block(f"for (var step = 0; step < {SIDE // 4}; step++)"):
                    self._accumulate(totals, "step")
            code.add("workgroupBarrier();")
        return code.let(f"array({', '.join(name for row in totals for name in row)})", "var")

    def _own_quad(self, side: Side, turn: int) -> tuple[str, str]:
        """The quad that this lane fetches: its place in the depth, and along the side.

        Adjacent lanes take adjacent memory, so that their loads coalesce.
        """
        run = (SIDE if side.is_deep else self._tile) // 4
        slow, fast = self._code.divmod("lane", run)
        places = fast, f"({slow} + {turn * LANES // run})"
        return places if side.is_deep else places[::-1]

    def _staged(self, side: Side, deep: str, along: str, beyond: int = 0) -> str:
        """Where a quad is staged. The swizzle spreads the quads of one row over the banks."""
        if side.is_deep:
            return f"{side.staged}[{deep} * {self._tile} + ({along} ^ ({deep} * 2)) + {beyond}]"
        return f"{side.staged}[{deep} * {self._tile // 4} + {along} + {beyond}]"

    def _fetch(self, factor: Node, side: Side, turn: int) -> str:
        """Load a quad. It has zeros beyond the depth, and junk beyond the side, which is unused."""
        code, (deep, along), depth = self._code, self._own_quad(side, turn), extent(self._depth)
        deep = code.let(f"start + {deep} * {4 if side.is_deep else 1}")
        along = code.let(f"{self._firsts[side.staged]} + {along} * {1 if side.is_deep else 4}")
        (run, first), other = [(side.axes, along), (self._depth, deep)][
            :: -1 if side.is_deep else 1
        ]
        with code.scope({}):
            code.bind(*other)
            if quad := self._quads[side.staged, factor]:
                code.bind(quad.axes, code.let(f"{first} >> 2u"))
                values = list(map(code.value, quad.elements))
            else:
                values = [self._value_at(factor, run, f"{first} + {at}") for at in range(4)]
        if not (isinstance(depth, int) and depth % SIDE == 0):
            values = [
                f"select(0.0, {value}, {deep} + {at * side.is_deep} < {code.index(depth)})"
                for at, value in enumerate(values)
            ]
        return code.let(f"vec4f({', '.join(values)})")

    def _value_at(self, node: Node, axes: Sequence[Var], position: str) -> str:
        with self._code.scope({}):
            self._code.bind(axes, self._code.let(position))
            return self._code.value(node)

    def _accumulate(self, totals: list[list[str]], step: str) -> None:
        """Add the products of four steps of the depth."""
        for lefts, rights in zip(*(self._operands(own, step) for own in self._sides), strict=True):
            columns = [
                f"vec4f({', '.join(rights[at : at + 4])})" for at in range(0, len(rights), 4)
            ]
            columns = list(map(self._code.let, columns))
            for left, row in zip(lefts, totals, strict=True):
                for column, total in zip(columns, row, strict=True):
                    self._code.add(f"{total} = fma(vec4f({left}), {column}, {total});")

    def _operands(self, side: Side, step: str) -> list[list[str]]:
        """For each of four steps of the depth, this lane's elements of a factor."""

        def quads(deep: str, count: int) -> list[str]:
            places = (self._staged(side, deep, side.lane, SIDE * at) for at in range(count))
            return list(map(self._code.let, places))

        if side.is_deep:
            own = quads(step, 4 * self._vectors)
            return [[f"{quad}.{part}" for quad in own] for part in _PARTS]
        steps = (quads(f"({step} * 4 + {at})", self._vectors) for at in range(4))
        return [[f"{quad}.{part}" for quad in own for part in _PARTS] for own in steps]

    def _finish(self, blocks: dict[Node, str]) -> None:
        """Run the epilogue for each element of this lane's block."""
        code, count = self._code, 4 * self._vectors
        with code.block(f"for (var at = 0; at < {count * count}; at++)"):
            conditions = []
            for side, own in zip(self._sides, (f"at / {count}", f"at % {count}"), strict=True):
                offset = f"{own} / 4 * {4 * SIDE} + {side.lane} * 4 + {own} % 4"
                offset = f"{own} * {SIDE} + {side.lane}" if side.is_deep else offset
                position = code.let(f"{self._firsts[side.staged]} + {offset}")
                conditions.append(f"({position} < {code.index(extent(side.axes))})")
                code.bind(side.axes, position)
            with code.block(f"if ({' & '.join(conditions)})"):
                for node, block in blocks.items():
                    code.names[node] = code.let(f"{block}[at / 4][at % 4]")
                code.store(self._kernel.stages)


def _loads(roots: Sequence[Node]) -> list[Node]:
    return [node for node in walk(roots) if node.op == "load"]


def _quad(factor: Node, axes: Sequence[Var]) -> Quad | None:
    """The quads along the last of the axes, if it has a whole number of them."""
    if not axes or not isinstance(size := axes[-1].size, int) or size % 4:
        return None
    number = Var(f"{axes[-1]}q", size // 4)
    points = (Rewriter(axes={axes[-1]: number.expr * 4 + at}) for at in range(4))
    return Quad([*axes[:-1], number], [point.node(factor) for point in points])
