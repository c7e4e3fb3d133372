"""A part's gradients under `create_graph`, so that they can be differentiated again."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.entries import SavedPlace, TapeEntry, grafted, link_to
from ruda_fusion.replay.autograd.gradients import Differentiation, edge_of, run_backward


class _Remade(NamedTuple):
    """An entry's node, by the edges of its targets and of its operands."""

    targets: list[GradientEdge | None]
    ends: dict[int, GradientEdge]
    detour: "_Taken | None"


class LinkedDifferentiation(Differentiation):
    """A run whose nodes are joined to each other, and to the program's graph."""

    def link(
        self,
        links: Mapping[int, Tensor],
        results: Mapping[int, Tensor],
        aliases: Mapping[SavedPlace, Tensor],
    ) -> None:
        """`links` have the history of each source, and `results` are the call's among the targets.

        `aliases` have the version counters of the saved tensors that the program can change.
        """
        self._links, self._results, self._aliases = dict(links), results, aliases
        self._nodes: dict[TapeEntry, _Remade] = {}

    def pass_on(self, entry: TapeEntry, positions: list[int], given: list[Any]) -> Sequence[Any]:
        if not self._nodes:
            with (
                internals.without_transforms(),
                internals.without_saved_tensors_hooks(),
                _unfrozen(self._links) as frozen,
            ):
                self._nodes = {own: self._remake(own, frozen) for own in self._part.entries}
        targets, ends, detour = self._nodes[entry]
        wanted = [ends[at] for at in positions if at in ends]
        found = iter(run_backward(targets, wanted, given) if wanted else ())
        if detour:
            detour.start(targets)
        return [next(found) if at in ends else None for at in positions]

    def _remake(self, entry: TapeEntry, frozen: Collection[int]) -> _Remade:
        tensors, sizes = self._arguments_of(entry)
        for at, tensor in enumerate(() if entry.step.written else tensors):
            if (alias := self._aliases.get((entry, at))) is not None:
                tensors[at] = internals.with_version_of(alias, tensor)
        results = [None if own is None else self._results.get(own) for own in entry.targets]
        detour = _Taken(results) if any(own is not None for own in results) else None
        ends: dict[int, GradientEdge] = {}

        def track(at: int, tensor: Tensor) -> Tensor:
            if (edge := entry.sources[at]) is None:
                return tensor
            link = self._links[edge]
            # As in eager, the node has an edge to such a leaf, but finds it saved as a constant.
            if edge in frozen and at in entry.saved:
                return link
            if detour and not ends:
                link = _Detour.apply(detour, link_to(link), *results)
            ends[at] = edge_of(tensor := grafted(tensor, link))
            return tensor

        targets: list[GradientEdge | None] = []
        for edge, tensor in zip(entry.targets, entry.apply(tensors, sizes, track), strict=True):
            targets.append(None if edge is None else edge_of(tensor))
            if edge is not None:
                self._links[edge] = link_to(tensor)
        return _Remade(targets, ends, detour if ends else None)


@contextlib.contextmanager
def _unfrozen(links: Mapping[int, Tensor]) -> Iterator[Collection[int]]:
    """A leaf may have stopped requiring grad since the forward pass. Yields the edges of those."""
    frozen = {edge: own.requires_grad_() for edge, own in links.items() if not own.requires_grad}
    try:
        yield frozen
    finally:
        for own in frozen.values():
            own.requires_grad_(False)


class _Taken:
    """Takes away the gradients that later passes bring to those targets that are results."""

    def __init__(self, results: Sequence[Tensor | None]) -> None:
        self._are_results = [own is not None for own in results]
        self.gradients: list[Tensor | None] = [None] * len(results)

    def start(self, targets: Sequence[Any]) -> None:
        positions = (at for at, is_result in enumerate(self._are_results) if is_result)
        self._positions = {targets[at].output_nr: at for at in positions}
        next(filter(None, targets)).node.register_prehook(self._take)

    def _take(self, arrived: Sequence[Any]) -> tuple[Any, ...]:
        for number, at in self._positions.items():
            self.gradients[at] = arrived[number]
        return tuple(None if at in self._positions else own for at, own in enumerate(arrived))


class _Detour(torch.autograd.Function):
    """Sends what a later pass brings to an entry's node on to the call's results instead.

    A node such as tanh's saves its own result, and so a second derivative comes back to it. The
    program's hooks on that result must see this. So a hook takes the gradient away from the node,
    and this function, which runs next, hands it to the result.
    """

    @staticmethod
    def forward(context: Any, taken: _Taken, link: Tensor, *results: Tensor | None) -> Tensor:
        context.set_materialize_grads(False)
        context.taken = taken
        return link.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        taken = context.taken
        gradients, taken.gradients = taken.gradients, [None] * len(taken.gradients)
        return None, gradient, *gradients
