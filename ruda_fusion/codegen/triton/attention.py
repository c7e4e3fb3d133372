"""Writes flash attention: one loop over the keys, with two `tl.dot`s and an online softmax.

The scores exist only as the plane of one step. Each query keeps its highest score so far, the sum
of its weights and its weighted values, and rescales the last two when the first rises.
"""

import math

from ruda_fusion.codegen.triton.matmul import DotLoopIndexer, MatmulWriter
from ruda_fusion.codegen.triton.primitives import constant, type_name
from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.node import Weighing

_LOWEST = constant(-math.inf, FLOAT32)


class AttentionWriter(MatmulWriter):
    """Writes a kernel that `generate_attention` has made."""

    _indexer_class = DotLoopIndexer

    def _write_tile(self) -> None:
        _, queries, features, depth, keys = self._kernel.tile
        body, (products, attended) = self._body, self._kernel.reductions
        (query, key), (score, value) = products.args[0].args, attended.args[0].args
        weighing: Weighing = attended.args[0].detail
        query_plane = self._plane(query, queries, depth)
        top = body.assign(f"tl.broadcast_to({_LOWEST}, [{queries.block}, 1])", "top")
        sums = body.assign(f"tl.full([{queries.block}, 1], 0, tl.float32)", "sums")
        total = body.assign(f"tl.full({[queries.block, features.block]}, 0, tl.float32)", "total")
        for _ in self.indexer.steps(keys, in_order=True):
            key_plane = self._plane(key, keys, depth)
            value_plane = self._plane(value, keys, features)
            body.names[products] = body.assign(f"tl.dot({query_plane}, tl.trans({key_plane}))")
            self.indexer.select_plane(queries, keys)
            self._compute([score])
            self._write_assertions()
            scores = self._name(score)
            if inside := self.indexer.conditions([keys]):
                scores = body.assign(f"tl.where({inside}, {scores}, {_LOWEST})")
            higher = body.assign(f"maximum({top}, tl.reduce({scores}, 1, maximum, keep_dims=True))")
            shift = body.assign(f"tl.where({higher} == {_LOWEST}, 0.0, {higher})")
            weights, scale = (
                body.assign(f"tl.exp2(({own} - {shift}) * {math.log2(math.e)})")
                for own in (scores, top)
            )
            body.add(f"{sums} = {sums} * {scale} + tl.reduce({weights}, 1, add, keep_dims=True)")
            body.add(f"{total} *= {scale}")
            for part in self._narrowed(weights, type_name(value.dtype), weighing.is_split):
                body.add(f"{total} = tl.dot({part}, {value_plane}, {total})")
            body.add(f"{top} = {higher}")
        if weighing.is_safe:
            sums = body.assign(f"tl.where({top} == {_LOWEST}, 1.0, {sums})")
        body.names[attended] = body.assign(f"{total} * (1.0 / {sums})")
        self.indexer.select_plane(queries, features)
        self._store(list(self._kernel.stages))

    def _narrowed(self, weights: str, kind: str, is_split: bool) -> list[str]:
        """The weights as 16-bit parts. Both are positive, so an infinite value stays infinite."""
        if not is_split:
            return [f"{weights}.to({kind})"]
        most = self._body.assign(f"({weights} * {1 - 2**-7}).to({kind})")
        return [most, f"({weights} - {most}.to(tl.float32)).to({kind})"]
