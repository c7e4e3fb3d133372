"""Writes a sweep: loops along a plane of scores, which `tl.dot` computes one step at a time.

There is a loop for each round of reductions, as in any tile, and one more if a plane is stored.
A row's results have a single column, and so are valid whichever plane is selected.
"""

from collections.abc import Sequence

from ruda_fusion.codegen.triton.matmul import DotLoopIndexer, MatmulWriter
from ruda_fusion.codegen.triton.primitives import constant, type_name
from ruda_fusion.ir.graph import Dim, Stage
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.rewrite import walk


class SweepWriter(MatmulWriter):
    """Writes a kernel that `sweep_scores` has made."""

    _indexer_class = DotLoopIndexer

    def _write_tile(self) -> None:
        _, self._rows, *self._wholes, self._steps = self._kernel.tile
        # For each matmul of scores: the plane of its factor that stays, and its other factor.
        self._factors: dict[Node, tuple[str, Node]] = {}
        for scores in self._kernel.scores:
            own, other = sorted(scores.args[0].args, key=lambda node: self._spans_loop(node.axes))
            self._factors[scores] = self._plane(own, self._rows, self._whole_of(own)), other
        planes = [stage for stage in self._kernel.stages if self._spans_loop(stage.axes)]
        for reductions in self._rounds():
            self._write_loop(reductions, [])
        if planes:
            self._write_loop([], planes)
        for stage in (own for own in self._kernel.stages if own not in planes):
            self.indexer.select_plane(self._rows, self._whole_of(stage.expr))
            self._store([stage])

    def _write_loop(self, reductions: list[Node], stores: list[Stage]) -> None:
        body, rows, steps = self._body, self._rows, self._steps
        weighed = [node for node in reductions if node.args[0].op == "dot"]
        self.indexer.tensor_dims = [rows, steps]
        totals = self._new_totals([node for node in reductions if node not in weighed])
        sums = {
            node: body.assign(f"tl.full({[rows.block, self._whole_of(node).block]}, 0, tl.float32)")
            for node in weighed
        }
        weights = [node.args[0].args[0] for node in weighed]
        roots = [*weights, *(node.args[0] for node in totals), *(own.expr for own in stores)]
        for _ in self.indexer.steps(steps, in_order=True):
            self._write_scores(roots)
            values = [node.args[0].args[1] for node in weighed]
            planes = [self._plane(own, steps, self._whole_of(own)) for own in values]
            self.indexer.select_plane(rows, steps)
            self._update_totals(totals)
            self._compute(weights)
            for node, weight, plane in zip(weighed, weights, planes, strict=True):
                body.add(f"{sums[node]} = tl.dot({self._inside(weight)}, {plane}, {sums[node]})")
            self._store(stores)
        self._finish_totals(totals)
        body.names.update(sums.items())

    def _write_scores(self, roots: Sequence[Node]) -> None:
        names = self._body.names
        for node in walk(roots, lambda own: own in names or own.op == "reduce"):
            if node in self._factors:
                held, other = self._factors[node]
                plane = self._plane(other, self._steps, self._whole_of(other))
                names[node] = self._body.assign(f"tl.dot({held}, tl.trans({plane}))")

    def _inside(self, weight: Node) -> str:
        """The weights, with zeros past the last step."""
        if inside := self.indexer.conditions([self._steps]):
            zero = constant(0, weight.dtype)
            return f"tl.where({inside}, {self._name(weight)}, {zero}).to({type_name(weight.dtype)})"
        return self._name(weight)

    def _whole_of(self, node: Node) -> Dim:
        """The features or the depth along which a node varies. For a row's total, any will do."""
        return next((d for d in self._wholes if d.axes[0] in node.axes), self._wholes[0])
