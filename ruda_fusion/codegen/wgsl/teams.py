"""Combines the totals of the lanes that share a row.

They go by shuffles within a subgroup, if the adapter has those, and through workgroup memory beyond
it. Several totals travel together, and so share their barriers.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ruda_fusion.codegen.wgsl.primitives import from_bits, to_bits
from ruda_fusion.codegen.wgsl.values import Statements, variable
from ruda_fusion.codegen.wgsl.workgroups import LANES
from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.node import Node

# The variable with the lanes of a subgroup. A driver may choose that for each kernel.
WIDTH = "subgroup_width"
# The words of workgroup memory that one lane may use.
MAX_SHARED_WORDS = 8


class Total(NamedTuple):
    """The variable with a lane's total of a reduction, and its first row in workgroup memory."""

    node: Node
    name: str
    row: int

    @property
    def words(self) -> list[str]:
        dtype = self.node.dtype
        return (
            [f"{self.name}.x", f"{self.name}.y"] if dtype is INT64 else [to_bits(self.name, dtype)]
        )

    def of_words(self, words: list[str]) -> Node:
        dtype = self.node.dtype
        text = f"vec2u({', '.join(words)})" if dtype is INT64 else from_bits(words[0], dtype)
        return variable(text, dtype)

    def places(self, lane: str) -> list[str]:
        return [f"exchange[{(self.row + at) * LANES} + {lane}]" for at in range(len(self.words))]

    def of_lane(self, lane: str) -> Node:
        """What that lane has put into workgroup memory."""
        return self.of_words(self.places(lane))


class Team:
    """`size` lanes that are `gap` apart. `place` names this lane's position among them."""

    def __init__(self, code: Statements, size: int, gap: int, place: str) -> None:
        self._code, self._size, self._gap, self._place = code, size, gap, place

    def combine(self, totals: Mapping[Node, str], has_subgroups: bool) -> None:
        """Replace each lane's totals by the team's. All of its lanes get the same bits."""
        for batch in _batches(totals) if self._size > 1 else ():
            (self._shuffle if has_subgroups else self._halve)(batch)

    def prefix(self, node: Node, total: str, start: str) -> str:
        """A variable with the combined totals of the earlier lanes."""
        code, own = self._code, Total(node, total, 0)
        self._share([own])
        code.add("workgroupBarrier();")
        prefix = code.let(start, "var")
        with code.block(f"for (var back = {self._place}; back > 0; back--)"):
            code.update(prefix, node.detail.combine, own.of_lane(f"lane - back * {self._gap}"))
        code.add("workgroupBarrier();")
        return prefix

    def _shuffle(self, totals: list[Total]) -> None:
        """A butterfly within each subgroup. Only a team that spans several then needs barriers."""
        code, span = self._code, self._size * self._gap
        with code.block(f"for (var gap = {self._gap}; gap < min({span}, {WIDTH}); gap *= 2)"):
            for own in totals:
                words = [code.let(f"subgroupShuffleXor({word}, u32(gap))") for word in own.words]
                code.update(own.name, own.node.detail.combine, own.of_words(words))
        with code.block(f"if ({span} > {WIDTH})"):
            self._share(totals)
            code.add("workgroupBarrier();")
            step = code.let(f"max({self._gap}, {WIDTH})")
            first = code.let(f"(lane & {LANES - span}) + (lane & ({step} - 1))")
            self._take(totals, first)
            with code.block(f"for (var at = {step}; at < {span}; at += {step})"):
                self._add(totals, f"{first} + at")
            code.add("workgroupBarrier();")

    def _halve(self, totals: list[Total]) -> None:
        """A tree: at each level, half of the lanes take in the totals of the other half."""
        code = self._code
        self._share(totals)
        code.add("workgroupBarrier();")
        with code.block(f"for (var half_team = {self._size // 2}; half_team > 0; half_team /= 2)"):
            with code.block(f"if ({self._place} < half_team)"):
                self._add(totals, f"lane + half_team * {self._gap}")
                self._share(totals)
            code.add("workgroupBarrier();")
        self._take(totals, f"lane - {self._place} * {self._gap}")
        code.add("workgroupBarrier();")

    def _share(self, totals: list[Total]) -> None:
        for own in totals:
            self._code.share("exchange", "u32", (own.row + len(own.words)) * LANES)
            for place, word in zip(own.places("lane"), own.words, strict=True):
                self._code.add(f"{place} = {word};")

    def _take(self, totals: list[Total], lane: str) -> None:
        for own in totals:
            self._code.add(f"{own.name} = {own.of_lane(lane).detail};")

    def _add(self, totals: list[Total], lane: str) -> None:
        for own in totals:
            self._code.update(own.name, own.node.detail.combine, own.of_lane(lane))


def _batches(totals: Mapping[Node, str]) -> Iterator[list[Total]]:
    """The totals, as many at a time as fit into workgroup memory."""
    batch, row = list[Total](), 0
    for node, name in totals.items():
        count = 2 if node.dtype is INT64 else 1
        if row + count > MAX_SHARED_WORDS:
            yield batch
            batch, row = [], 0
        batch.append(Total(node, name, row))
        row += count
    if batch:
        yield batch
