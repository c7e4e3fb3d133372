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
from ruda_fusion.replay.autograd.entries import SavedPlace, TapeEntry, grafted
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

    `replaced` has the saved tensors to which the program has since assigned other `data`.

    A subclass that records the ops overrides `call`, `tensor_at` and `number`.
    """

    def __init__(
        self,
        part: Part,
        kept: Mapping[int, UntypedStorage],
        binding: Binding,
        device: torch.device,
        replaced: Mapping[SavedPlace, Tensor] = {},
    ) -> None:
        self._part, self._kept, self._device = part, dict(kept), device
        self._replaced = replaced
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
        creates_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(creates_graph):
            return self._run(arrived, wanted)

    def _run(self, arrived: Gradients, wanted: Collection[int]) -> Gradients:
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
            self._replaced[entry, at].detach()
            if (entry, at) in self._replaced
            else self.tensor_at(entry.saved.get(at, ref), at in entry.saved)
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
        result = self.call(compute, args, [*kwargs.values()])
        self._kept |= {ref.slot: storage_of(result) for ref in step.made}


def _pass_on(
    entry: TapeEntry,
    positions: list[int],
    tensors: list[Tensor],
    sizes: list[Any],
    given: list[Any],
) -> list[Any]:
    # In older versions of PyTorch an edge does not keep its node alive, and the engine crashes on a
    # dead one. The op's own node is no sure owner, since a shadow run may make none.
    ends, owners = [], []

    def track(at: int, tensor: Tensor) -> Tensor:
        if at in positions:
            ends.append(edge_of(tensor := grafted(tensor)))
            owners.append(tensor)
        return tensor

    with internals.without_saved_tensors_hooks():
        targets = entry.apply(tensors, sizes, track)
    return run_backward(targets, ends, given)


def edge_of(tensor: Tensor) -> GradientEdge:
    return GradientEdge(tensor.grad_fn, tensor.output_nr)  # type: ignore[arg-type]


def run_backward(
    targets: Sequence[Any], ends: Sequence[GradientEdge], given: list[Any]
) -> list[Any]:
    roots = [
        (own, gradient)
        for own, gradient in zip(targets, given, strict=True)
        if gradient is not None
    ]
    starts, gradients = zip(*roots, strict=True)
    return internals.run_backward(starts, gradients, tuple(ends))
