"""Writes a large matmul with an epilogue, as a persistent kernel whose operands come by TMA.

There are only as many programs as run at once, and each loops over tiles. The loads of its next
tile then overlap the epilogue of this one. A tensor descriptor lets Hopper's copy engine (TMA)
fetch a whole plane, with zeros past the operand's edges. Elsewhere Triton makes plain loads of it.
"""

from ruda_fusion.codegen.triton.indexing import block_count, program_count
from ruda_fusion.codegen.triton.matmul import DotLoopIndexer, MatmulWriter
from ruda_fusion.ir.graph import Dim
from ruda_fusion.ir.node import Node

# The tiles go column by column through bands of so many rows of tiles. Both operands of the tiles
# that run at once then stay in the cache.
BAND = 16


class PersistentMatmulWriter(MatmulWriter):
    """Writes a kernel that `generate_large_matmuls` has made."""

    _indexer_class = DotLoopIndexer

    def write(self, program: str) -> None:
        (rows, columns, depth), body = self._kernel.tile, self._body
        left, right = self._kernel.reductions[0].args[0].args
        self._descriptors = self._describe(left, rows, depth), self._describe(right, depth, columns)
        count, height, width = map(
            self._arguments.number,
            (program_count(self._kernel), block_count(rows), block_count(columns)),
        )
        step = self._kernel.programs
        with body.block(f"for tile in tl.range({program}, {count}, {step}, flatten=True):"):
            top = body.assign(f"tile // ({BAND} * {width}) * {BAND}", "top")
            tall = body.assign(f"tl.minimum({height} - {top}, {BAND})", "tall")
            within = body.assign(f"tile - {top} * {width}", "within")
            super().write(f"(({top} + {within} % {tall}) * {width} + {within} // {tall})")

    def _describe(self, operand: Node, *plane: Dim) -> tuple[str, bool] | None:
        """An operand's descriptor and whether that has it transposed, if it is a plain matrix."""
        if (layout := self.indexer.layout_of(operand.detail.at, plane)) is None:
            return None
        offset, strides = layout
        if is_transposed := strides[1] != 1:
            plane, strides = plane[::-1], strides[::-1]
        number = self._arguments.number
        arguments = [
            f"{self._arguments.buffer(operand.detail.value, operand.dtype)} + {number(offset)}",
            f"[{', '.join(number(dim.size) for dim in plane)}]",
            f"[{number(strides[0])}, 1]",
            str([dim.block for dim in plane]),
        ]
        text = f"tl.make_tensor_descriptor({', '.join(arguments)})"
        return self._body.assign(text, "matrix"), is_transposed

    def _write_tile(self) -> None:
        (rows, columns, depth), body = self._kernel.tile, self._body
        (products,) = self._kernel.reductions
        total = body.assign(f"tl.full({[rows.block, columns.block]}, 0, tl.float32)", "total")
        planes = (rows, depth), (depth, columns)
        for _ in self.indexer.steps(depth, in_order=True):
            left, right = map(self._operand, products.args[0].args, self._descriptors, planes)
            body.add(f"{total} = tl.dot({left}, {right}, {total})")
        body.names[products] = total
        self.indexer.select_plane(rows, columns)
        self._store(list(self._kernel.stages))

    def _operand(
        self, node: Node, descriptor: tuple[str, bool] | None, plane: tuple[Dim, Dim]
    ) -> str:
        if descriptor is None:
            return self._plane(node, *plane)
        name, is_transposed = descriptor
        starts = map(self.indexer.start_of, plane[::-1] if is_transposed else plane)
        loaded = f"{name}.load([{', '.join(starts)}])"
        return self._body.assign(f"tl.trans({loaded})" if is_transposed else loaded)
