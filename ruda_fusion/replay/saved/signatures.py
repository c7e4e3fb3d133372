"""What a saved graph takes, and whether its arguments alone tell it from the file's other graphs.

A file keeps no guard on modules, on autocast or on any other state of the program that saved it.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.engine.memory import as_bytes
from ruda_fusion.replay.recording.graph import RecordedRead
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.matching import Match
from ruda_fusion.replay.saved.trees import Branch, Tree, leaves
from ruda_fusion.replay.sizes.binding import Binding, Formula, Symbolic

_AMBIGUOUS = (
    "two of its variants take the same arguments, and differ in something that a file does not "
    "keep, such as autocast. Capture it again, and call it in one way only"
)


def distinct(graphs: Sequence[Saved]) -> list[Saved]:
    """The graphs without repeats.

    It raises if a loaded function would have to guess between two.
    """
    if any(itertools.starmap(_general_conflict, itertools.combinations(graphs, 2))):
        raise ValueError(_AMBIGUOUS)
    kept: list[Saved] = []
    for graph, held in graphs:
        rivals = [other for other in kept if _signature(other[0]) == _signature(graph)]
        rivals = [other for other in rivals if not _part_at_a_guard(graph, other[0])]
        if not all(_agree((graph, held), other) for other in rivals):
            raise ValueError(_AMBIGUOUS)
        if not rivals:
            kept.append((graph, held))
    return kept


def _general_conflict(first: Saved, second: Saved) -> bool:
    """Whether two graphs, of which one takes many sizes, may differ for arguments that fit both."""
    a, b = first[0], second[0]
    are_alike = a.circumstances is not None and a.circumstances == b.circumstances
    if are_alike or not (a.is_general or b.is_general) or _excludes(a, b) or _excludes(b, a):
        return False
    for (graph, held), other in ((first, second), (second, first)):
        own = _narrowed(graph, other[0])
        if own and (_part_at_a_guard(own, other[0]) or _agree((own, held), other)):
            return False
    return True


def _match(graph: SavedGraph, other: SavedGraph) -> Match | None:
    return Match.of(graph, other.arguments, [ref.layout for ref in other.inputs])


def _excludes(graph: SavedGraph, other: SavedGraph) -> bool:
    """Whether the graph is known to take none of the other's arguments."""
    if (match := _match(graph, other)) is None:
        return True
    pairs, (sizes, floats) = match.numbers + match.strides, match.values()
    if all(type(value) in (int, float) for value in (*sizes, *floats)):
        if (binding := graph.domain.bind(sizes, floats)) is None:
            return True
        pairs = [(binding.value_of(mine), theirs) for mine, theirs in pairs]
    constants = (pair for pair in pairs if not any(isinstance(own, Symbolic) for own in pair))
    return any(repr(mine) != repr(theirs) for mine, theirs in constants)


def _narrowed(graph: SavedGraph, other: SavedGraph) -> SavedGraph | None:
    """The graph in terms of the other's numbers, if those say what each of its symbols is."""
    match = _match(graph, other)
    assert match is not None
    sizes, floats = match.values()
    if None in (*sizes, *floats):
        return None
    if not other.domain:
        binding = graph.domain.bind(sizes, floats)
        return binding and graph.at(binding)
    # The floats that the two compute are equal if their steps are.
    used = *other.symbolic, *leaves(other.result)
    known = {own.position: own for own in used if type(own) is Formula}
    first, steps = len(other.domain.floats), graph.domain.steps
    computed: Any = [known.get(at, Formula(at, 0.0)) for at in range(first, first + len(steps))]
    value_of = Binding(sizes, (*floats, *computed)).value_of
    try:
        renamed = [step._replace(operands=tuple(map(value_of, step.operands))) for step in steps]
        return (
            graph.with_numbers(value_of) if repr(renamed) == repr([*other.domain.steps]) else None
        )
    except ZeroDivisionError:
        return None


def _agree(first: Saved, second: Saved) -> bool:
    (graph, held), (other, theirs) = first, second
    return not graph.difference(other) and graph.result == other.result and _same(held, theirs)


def _signature(graph: SavedGraph) -> Hashable:
    """All that a loaded function looks at."""

    def outline(tree: Tree) -> Hashable:
        if isinstance(tree, int):
            return graph.inputs[tree].layout, graph.inputs[tree].offset
        if not isinstance(tree, Branch):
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
