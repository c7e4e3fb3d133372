"""Writes a matmul kernel, whose reductions become `tl.dot` on the matrix units.

The first factor is a packed weight, which the kernel unpacks as its prologue. The ops that follow
the matmul are its epilogue. Each factor, and the result, is a two-dimensional tensor, or *plane*,
over two of the tile's dimensions.
"""

from collections.abc import Sequence

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.indexing import Indexer
from ruda_fusion.codegen.triton.primitives import type_name
from ruda_fusion.codegen.triton.tile import TileWriter
from ruda_fusion.ir.graph import Dim, Kernel
from ruda_fusion.ir.node import Node, sides
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.symbolic import Int, affine, linear, substitute

# Triton's `num_stages`: the depth of software pipelining in the loop over the matmul's depth.
PIPELINE_STAGES = 3


class MatmulIndexer(Indexer):
    """An indexer that defines a dimension's positions only once their plane is known."""

    def __init__(self, kernel: Kernel, arguments: KernelArguments, body: Body, wide: bool) -> None:
        super().__init__(kernel, arguments, body, wide)
        self._starts: dict[Dim, str | None] = {}

    def _define_position(self, dim: Dim, start: str | None) -> None:
        if dim.block > 1:
            self._starts[dim] = start
        else:
            super()._define_position(dim, start)

    def _prefetch_depth(self, loop: Dim) -> int:
        return PIPELINE_STAGES - 1

    def select_plane(self, *plane: Dim) -> None:
        """Make these two dimensions the axes of the tensors that are written next."""
        self.tensor_dims = list(plane)
        for dim in plane:
            super()._define_position(dim, self._starts[dim])

    def start_of(self, dim: Dim) -> str:
        """The first position of this tile, or of this step, as an int32."""
        if (start := self._starts[dim]) is None:
            return "0"
        return f"({start}).to(tl.int32)" if self.wide and dim.mode == "grid" else start

    def layout_of(self, at: Int, plane: Sequence[Dim]) -> tuple[Int, list[Int]] | None:
        """The offset of an index, and its stride along each dimension, if that is all it has."""
        strides, offset = linear(substitute(at, self._axis_values))
        steps = [(self._position[dim],) for dim in plane]
        return (offset, [strides[own] for own in steps]) if {*strides} == {*steps} else None


class DotLoopIndexer(MatmulIndexer):
    """An indexer whose loop asks for no pipelining of its own."""

    def _prefetch_depth(self, loop: Dim) -> int:
        """Triton pipelines the loads that feed a `tl.dot` anyway. `toolchain` says how deep."""
        return 0


class MatmulWriter(TileWriter):
    """Writes a kernel whose reductions are all `dot`s."""

    indexer: MatmulIndexer
    _indexer_class = MatmulIndexer

    def multiples(self) -> dict[str, int]:
        buffers = dict.fromkeys(self._arguments.buffers.values(), VECTOR_BYTES)
        return buffers | self.indexer.multiples()

    def _write_tile(self) -> None:
        _, weight_rows, rows, steps, depth = self._kernel.tile
        body, dots = self._body, self._kernel.reductions
        for node in dots:
            zeros = f"tl.full({[weight_rows.block, rows.block]}, 0, tl.float32)"
            body.names[node] = body.assign(zeros, "total")
        for _ in self.indexer.steps(steps, in_order=True):
            self.indexer.select_plane(weight_rows, depth)
            weights = [self._factor(sides(node.args[0])[0]) for node in dots]
            self.indexer.select_plane(rows, depth)
            for node, weight in zip(dots, weights, strict=True):
                total, other = body.names[node], self._factor(sides(node.args[0])[1])
                body.add(f"{total} = tl.dot({weight}, tl.trans({other}), {total})")
            self._write_assertions()
        self.indexer.select_plane(weight_rows, rows)
        self._store(list(self._kernel.stages))

    def _factor(self, neighbours: Sequence[Node]) -> str:
        """Return a factor's plane. Each position on the depth holds these nodes side by side."""
        first, (rows, depth) = neighbours[0], self.indexer.tensor_dims
        shape = [rows.block, depth.block * len(neighbours)]
        if self._is_one_run(neighbours, depth):
            # A plane that is one load reaches the matrix units through shared memory alone.
            (axis,), buffer = depth.axes, self._arguments.buffer(first.detail.value, first.dtype)
            start = self.indexer.index(first.detail.at - axis.expr * len(neighbours))
            operands = [f"{buffer} + ({start}) + tl.arange(0, {shape[1]})[None, :]"]
            operands += filter(None, [self.indexer.conditions([rows])])
            return self._body.cse(f"tl.load({', '.join(operands)})", "t")
        # Cast to 16 bits after joining, so that one instruction converts each pair.
        if all(
            node.op == "cast" and node.args[0].dtype is first.dtype.compute for node in neighbours
        ):
            neighbours = [node.args[0] for node in neighbours]
        self._compute(neighbours)
        axes = (*rows.axes, *depth.axes)
        names = [self._name(node) for node in neighbours]
        joined = self._accesses.join(names, axes)
        whole = (
            f"tl.reshape({joined}, {shape})" if names[1:] else f"tl.broadcast_to({joined}, {shape})"
        )
        return self._body.assign(f"{whole}.to({type_name(first.dtype)})")

    def _plane(self, operand: Node, *plane: Dim) -> str:
        """Load an operand, with zeros in the idle lanes. Junk there could be NaN."""
        with self._body.scope():
            self.indexer.select_plane(*plane)
            buffer = self._arguments.buffer(operand.detail.value, operand.dtype)
            address = self.indexer.address(operand.detail.at, plane)
            inside = self.indexer.conditions(plane)
            return self._body.assign(
                f"tl.load({buffer} + ({address}){inside and f', {inside}, 0'})"
            )

    @staticmethod
    def _is_one_run(nodes: Sequence[Node], depth: Dim) -> bool:
        """Whether the nodes are unmasked loads that together are contiguous along the depth."""
        if any(node.op != "load" or node.detail.mask or node.inputs for node in nodes):
            return False
        value, start, _ = nodes[0].detail
        in_turn = all(node.detail[:2] == (value, start + at) for at, node in enumerate(nodes))
        return in_turn and affine(start).get(depth.axes[0]) == len(nodes)
