"""Hold a call's arguments against those that a saved graph takes."""

from collections.abc import Sequence
from typing import Any

from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import UNUSED, Branch, Constant, Tree
from ruda_fusion.replay.sizes.binding import Formula, Symbolic
from ruda_fusion.symbolic import Expr
from ruda_fusion.trace.ops import Layout


class Match:
    """Arguments that have a graph's structure and types. Their numbers may still differ from its.

    Any mapping stands for a dict, in any order, and any sequence for another.
    """

    def __init__(self, graph: SavedGraph, layouts: Sequence[Layout]) -> None:
        self._graph, self._layouts = graph, layouts
        # For each position in the graph's inputs, that of the given tensor.
        self.tensors: dict[int, int] = {}
        # Pairs of a saved number and a given one. Strides are apart, since a copy can change them.
        self.numbers: list[tuple[Any, Any]] = []
        self.strides: list[tuple[Any, Any]] = []

    @staticmethod
    def of(graph: SavedGraph, tree: Tree, layouts: Sequence[Layout]) -> "Match | None":
        """`tree` and `layouts` are a call's, or those of another graph's arguments."""
        match = Match(graph, layouts)
        return match if match._fits(graph.arguments, tree) else None

    def values(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """What is given for each of the graph's sizes and floats, where it first occurs."""
        given, domain = dict(reversed(self.numbers + self.strides)), self._graph.domain
        return tuple(map(given.get, domain.sizes)), tuple(map(given.get, domain.floats))

    def _fits(self, saved: Tree, given: Tree) -> bool:
        if saved is UNUSED or given is UNUSED:
            return True
        if isinstance(saved, int):
            return isinstance(given, int) and self._tensor_fits(saved, given)
        if isinstance(saved, Symbolic) or isinstance(given, Symbolic):
            self.numbers.append((_value(saved), _value(given)))
            return _number_type(saved) is _number_type(given)
        if not isinstance(saved, Branch) or not isinstance(given, Branch):
            return saved == given
        children = given.children
        if len(saved.children) != len(children) or {*(saved.keys or ())} != {*(given.keys or ())}:
            return False
        if saved.keys and given.keys:
            children = tuple(children[given.keys.index(key)] for key in saved.keys)
        return all(map(self._fits, saved.children, children))

    def _tensor_fits(self, position: int, given: int) -> bool:
        saved, layout = self._graph.inputs[position].layout, self._layouts[given]
        if (saved.dtype, len(saved.shape)) != (layout.dtype, len(layout.shape)):
            return False
        self.numbers += zip(saved.shape, layout.shape, strict=True)
        self.strides += zip(saved.strides, layout.strides, strict=True)
        return self.tensors.setdefault(position, given) == given


def _value(leaf: Tree) -> Any:
    return leaf.value if isinstance(leaf, Constant) else leaf


def _number_type(leaf: Tree) -> type | None:
    if isinstance(leaf, Constant):
        return type(leaf.value)
    return int if isinstance(leaf, Expr) else float if isinstance(leaf, Formula) else None
