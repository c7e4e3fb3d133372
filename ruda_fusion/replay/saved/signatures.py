"""What a saved graph takes, and whether its arguments alone tell it from the file's other graphs.

A file keeps no guard on modules, on autocast or on any other state of the program that saved it.
"""

import itertools
from collections.abc import Hashable, Sequence

import torch
from torch import UntypedStorage

from ruda_fusion.engine.memory import as_bytes
from ruda_fusion.replay.recording.graph import RecordedRead
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.trees import Constant, Tree


def distinct(graphs: Sequence[Saved]) -> list[Saved]:
    """The graphs without repeats.

    It raises if a loaded function would have to guess between two.
    """
    kept: list[Saved] = []
    for graph, held in graphs:
        rivals = [other for other in kept if _signature(other[0]) == _signature(graph)]
        rivals = [other for other in rivals if not _part_at_a_guard(graph, other[0])]
        differ = (graph.difference(other) or graph.result != other.result for other, _ in rivals)
        if any(differ) or not all(_same(held, theirs) for _, theirs in rivals):
            raise ValueError(
                "two of its variants take the same arguments, and differ in something that a file "
                "does not keep, such as autocast. Capture it again, and call it in one way only"
            )
        if not rivals:
            kept.append((graph, held))
    return kept


def _signature(graph: SavedGraph) -> Hashable:
    """All that a loaded function looks at."""

    def outline(tree: Tree) -> Hashable:
        if isinstance(tree, int):
            return graph.inputs[tree].layout, graph.inputs[tree].offset
        if isinstance(tree, Constant):
            return tree
        children = tuple(map(outline, tree.children))
        return frozenset(zip(tree.keys, children, strict=True)) if tree.keys else children

    return outline(graph.arguments), *(ref.slot for ref in graph.inputs)


def _part_at_a_guard(graph: SavedGraph, other: SavedGraph) -> bool:
    """Whether the first difference is the value that both read, which a loaded graph checks."""
    for mine, theirs in itertools.zip_longest(graph.steps, other.steps):
        if mine != theirs:
            return type(mine) is type(theirs) is RecordedRead and mine.ref == theirs.ref
    return False


def _same(held: dict[int, UntypedStorage], other: dict[int, UntypedStorage]) -> bool:
    return held.keys() == other.keys() and all(
        own is other[slot] or torch.equal(as_bytes(own), as_bytes(other[slot]))
        for slot, own in held.items()
    )
