"""A part's gradients by PyTorch's own formulas, entry by entry and last to first."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import storage_of, tensor_on, without_memory
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.entries import TapeEntry, grafted, link_to
from ruda_fusion.replay.autograd.parts import Part
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.symbolic import Expr
from ruda_fusion.trace.call import HostScalar

# By the number of an edge.
Gradients = dict[int, Tensor]


def entries_to_run(part: Part, wanted: Collection[int]) -> tuple[list[TapeEntry], set[int]]:
    """The entries that lead to the wanted sources, and all the edges that do."""
    entries, edges = [], set(wanted)
    for entry in part.entries:
        if not edges.isdisjoint(entry.sources):
            entries.append(entry)
            edges.update(own for own in entry.targets if own is not None)
    return entries, edges


class Differentiation:
    """One run of a part's formulas. `kept` has the storages of the part's slots.

    A subclass that records the ops overrides `call`, `tensor_at` and `number`.
    """

    def __init__(
        self, part: Part, kept: Mapping[int, UntypedStorage], binding: Binding, device: torch.device
    ) -> None:
        self._part, self._kept, self._device = part, dict(kept), device
        self._value_of = functools.cache(binding.value_of)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def number(self, size: Expr) -> int:
        return self._value_of(size)

    def tensor_at(self, ref: TensorRef, is_kept: bool) -> Tensor:
        """A tensor of the forward pass. One that was not kept is never read, and gets no memory."""
        ref = ref.with_numbers(self._value_of)
        with dispatcher.BelowDispatch():
            has_elements = is_kept and ref.slot != EMPTY
            storage = (
                self._kept[ref.slot] if has_elements else without_memory(ref.end, self._device)
            )
            return tensor_on(storage, ref.layout, ref.offset)

    def run(self, arrived: Gradients, wanted: Collection[int]) -> Gradients:
        """The gradients of the wanted sources, other than those that none reaches."""
        for step in self._part.recomputed:
            self._recompute(step)
        entries, edges = entries_to_run(self._part, wanted)
        gradients = dict(arrived)
        for entry in reversed(entries):
            given = [None if own is None else gradients.pop(own, None) for own in entry.targets]
            if all(own is None for own in given):
                continue
            positions = [at for at, own in enumerate(entry.sources) if own in edges]
            for at, found in zip(positions, self.pass_on(entry, positions, given), strict=True):
                edge: Any = entry.sources[at]
                if found is not None and edge in gradients:
                    gradients[edge] = self.call(operator.add, gradients[edge], found)
                elif found is not None:
                    gradients[edge] = found
        return {edge: gradients[edge] for edge in wanted if edge in gradients}

    def pass_on(self, entry: TapeEntry, positions: list[int], given: list[Any]) -> Sequence[Any]:
        """The gradients of the operands at these positions, from those of the entry's targets."""
        return self.call(_pass_on, entry, positions, *self._arguments_of(entry), given)

    def _arguments_of(self, entry: TapeEntry) -> tuple[list[Tensor], list[int]]:
        refs = entry.refs[: len(entry.step.operands)] if entry.is_view else entry.refs
        tensors = [
            self.tensor_at(entry.saved.get(at, ref), at in entry.saved)
            for at, ref in enumerate(refs)
        ]
        return tensors, list(map(self.number, entry.sizes))

    def _recompute(self, step: RecordedOp) -> None:
        def argument(arg: Any) -> Any:
            if type(arg) is HostScalar:
                with dispatcher.BelowDispatch():
                    return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
            if type(arg) is TensorRef:
                return self.tensor_at(arg, is_kept=True)
            return self.number(arg) if type(arg) is Expr else arg

        def compute(args: Any, values: Any) -> Tensor:
            with torch.no_grad(), internals.without_autocast():
                return step.func(*args, **dict(zip(kwargs, values, strict=True)))

        args, kwargs = step.mapped(argument)
        self._kept[step.made[0].slot] = storage_of(self.call(compute, args, [*kwargs.values()]))


def _pass_on(
    entry: TapeEntry,
    positions: list[int],
    tensors: list[Tensor],
    sizes: list[Any],
    given: list[Any],
) -> list[Any]:
    ends = []

    def track(at: int, tensor: Tensor) -> Tensor:
        if at in positions:
            ends.append(_edge_of(tensor := grafted(tensor)))
        return tensor

    return _backward(entry.apply(tensors, sizes, track), ends, given)


def _edge_of(tensor: Tensor) -> GradientEdge:
    return GradientEdge(tensor.grad_fn, tensor.output_nr)  # type: ignore[arg-type]


def _backward(targets: Sequence[Any], ends: Sequence[GradientEdge], given: list[Any]) -> list[Any]:
    roots = [
        (own, gradient)
        for own, gradient in zip(targets, given, strict=True)
        if gradient is not None
    ]
    starts, gradients = zip(*roots, strict=True)
    return internals.run_backward(starts, gradients, tuple(ends))


class LinkedDifferentiation(Differentiation):
    """A run under `create_graph`. Its nodes are joined to each other, and to the program's graph.

    `links` have the history of each of the part's sources. `results` are the call's results among
    its targets. `watched` has, for an entry's saved tensors that the program can change, an alias.
    """

    def link(
        self,
        links: Mapping[int, Tensor],
        results: Mapping[int, Tensor],
        watched: Mapping[tuple[TapeEntry, int], Tensor],
    ) -> None:
        self._links, self._results, self._watched = dict(links), results, watched
        # For each entry: the edges of its targets and of its operands, and its detour.
        self._nodes: dict[TapeEntry, tuple[list[Any], dict[int, GradientEdge], list[Any]]] = {}

    def pass_on(self, entry: TapeEntry, positions: list[int], given: list[Any]) -> Sequence[Any]:
        with internals.without_transforms():
            for own in () if self._nodes else self._part.entries:
                self._make_node(own)
        targets, ends, detour = self._nodes[entry]
        found = _backward(targets, [ends[at] for at in positions], given)
        if detour:
            next(filter(None, targets)).node.register_prehook(detour[0])
        return found

    def _make_node(self, entry: TapeEntry) -> None:
        tensors, sizes = self._arguments_of(entry)
        for at, tensor in enumerate(tensors if not entry.step.written else ()):
            if (alias := self._watched.get((entry, at))) is not None:
                tensors[at] = internals.with_version_of(alias, tensor)
        ends: dict[int, GradientEdge] = {}
        results = [self._results.get(own) for own in entry.targets]  # type: ignore[arg-type]
        detour: list[Any] = []

        def track(at: int, tensor: Tensor) -> Tensor:
            if (edge := entry.sources[at]) is None:
                return tensor
            link = self._links[edge]
            if not detour and any(own is not None for own in results):
                link = _Detour.apply(detour, link_to(link), *results)
            ends[at] = _edge_of(tensor := grafted(tensor, link))
            return tensor

        targets = []
        for edge, tensor in zip(entry.targets, entry.apply(tensors, sizes, track), strict=True):
            targets.append(None if edge is None else _edge_of(tensor))
            if edge is not None:
                self._links[edge] = link_to(tensor)
        self._nodes[entry] = targets, ends, detour


class _Detour(torch.autograd.Function):
    """Sends what a later pass brings to an entry's node on to the call's results instead.

    A node such as tanh's saves its own result, and so a second derivative comes back to it. The
    program's hooks on that result must see this. So a hook takes the gradient away from the node,
    and this function, which runs next, hands it to the result.
    """

    @staticmethod
    def forward(context: Any, detour: list[Any], link: Tensor, *results: Tensor | None) -> Tensor:
        context.set_materialize_grads(False)
        taken = context.taken = [None] * len(results)
        are_results = [own is not None for own in results]

        def take(gradients: Sequence[Any]) -> tuple[Any, ...]:
            pairs = list(zip(gradients, are_results, strict=False))
            taken[: len(pairs)] = (own if is_result else None for own, is_result in pairs)
            return (
                *(None if is_result else own for own, is_result in pairs),
                *gradients[len(pairs) :],
            )

        detour.append(take)
        return link.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        taken = [*context.taken]
        context.taken[:] = [None] * len(taken)
        return None, gradient, *taken
