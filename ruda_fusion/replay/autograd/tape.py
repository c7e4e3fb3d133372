"""Note each differentiable op of a call as it runs, with the edges of the graph that it joins.

A dispatch mode sees an op before autograd has given its results their history. So each op is
entered when the next one comes.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.entries import TapeEntry
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef, Uncapturable
from ruda_fusion.replay.recording.inputs import InputTensor
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.trace.call import HostScalar

aten = torch.ops.aten
_RESHAPING = "as_strided", "squeeze", "unsqueeze", "t", "transpose"
# A node and the number of one of its outputs, or else a leaf and None.
Edge = tuple[Any, int | None]


@dataclass(eq=False)
class NotedEntry:
    """An entry, and what else is known of it while the call is being recorded."""

    entry: TapeEntry
    # The position of its step among those of the call. A view has none.
    position: int | None
    # The version counter of each of the entry's tensors.
    families: list[int]
    # Why its node cannot be made again, if it cannot.
    obstacle: str | None = None
    operands: Sequence[weakref.ref[Tensor]] = ()
    # A base, and a view of it that has no op. Their symbols are known only after a shadow run.
    base: Tensor | None = None
    view: Tensor | None = None


class GradientTape:
    """The differentiable ops of one call."""

    def __init__(self, slots: SlotTable) -> None:
        self._slots = slots
        self.noted: list[NotedEntry] = []
        # By the number of an edge: the older tensor that it leads to.
        self.inputs: dict[int, InputTensor] = {}
        # Why no gradient can be followed through each other edge.
        self.dead_ends: dict[int, str] = {}
        # By slot: how many steps had run when a tensor in it last got another geometry.
        self.reshaped: dict[int, int] = {}
        self._before_reshaping: Any = None
        self._numbers: dict[Edge, int] = {}
        # The latest op, its operands, the edges that they had if it is in place, and its targets.
        self._latest: tuple[NotedEntry, list[Tensor], list[Any] | None, list[Tensor]] | None = None

    def expect(self, func: Any, args: Any) -> None:
        """An op is about to run."""
        self._settle()
        if _reshapes(func) and args[0].requires_grad:
            self._before_reshaping = self._slots.real_ref(args[0])

    def note(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Tensor],
        result: Any,
        position: int | None,
    ) -> TapeEntry | None:
        """An op has run. Its step is at `position`, unless it only makes views.

        Returns the entry of one that makes views, since a shadow run may yet give that symbols.
        """
        if not torch.is_grad_enabled() or not any(own.requires_grad for own in tensors):
            return None
        if position is not None:
            step: Any = self._slots.steps[position]
            self._note(step, position, tensors, result)
        elif _is_differentiable_view(func):
            return self._note(
                _view_step(func, args, kwargs, result, self._slots), None, tensors, result
            ).entry
        elif _reshapes(func) and (view := _view_like(func)):
            return self._note_reshaping(_view_step(view, args, kwargs, result, self._slots), result)
        return None

    def _note_reshaping(self, step: RecordedOp, tensor: Tensor) -> TapeEntry:
        """An op such as `unsqueeze_` is entered as the view that it turns its operand into."""
        step = replace(step, args=(self._before_reshaping, *step.args[1:]))
        noted = NotedEntry(TapeEntry(step), None, _families([tensor, tensor]))
        if internals.base_of(tensor) is not None:
            noted.obstacle = f"it calls {step.name}_ on a view"
        self.reshaped[self._before_reshaping.slot] = len(self._slots.steps)
        self._latest = noted, [tensor], [self._number_of(tensor)], [tensor]
        return noted.entry

    def _note(
        self, step: RecordedOp, position: int | None, tensors: list[Tensor], result: Any
    ) -> NotedEntry:
        returned = result if isinstance(result, list | tuple) else [result]
        pairs = list(zip(returned, step.results, strict=False))
        targets = [own for own, ref in pairs if ref]
        device = next(own.device for own in (*targets, *tensors))
        operands = [own for own in tensors if own.device == device]
        plain = tuple(_plain(own) for own, ref in pairs if not ref)
        entry, edges = TapeEntry(step, plain_results=plain), None
        noted = NotedEntry(entry, position, _families([*operands, *targets]))
        noted.operands = [weakref.ref(own) for own in operands]
        has_strays = any(type(own) is HostScalar for own in plain)
        elsewhere = (own for own in tensors if own.device != device)
        if len(operands) != len(step.operands) or any(map(internals.requires_grad, elsewhere)):
            noted.obstacle = "a gradient passes from one device to another"
        elif step.is_random and has_strays:
            noted.obstacle = f"{step.name} keeps its seed on the host"
        elif not step.results:
            targets = self._note_write(noted, operands)
            edges = [self._number_of(own) for own in operands]
        self._latest = noted, operands, edges, targets
        return noted

    def _note_write(self, noted: NotedEntry, operands: list[Tensor]) -> list[Tensor]:
        """Returns the tensors that are about to get a new history. A base replaces its view."""
        entry, slots, written = noted.entry, self._slots, noted.entry.step.written
        if not all(slots.is_new(operands[at]) or not operands[at].numel() for at in written):
            raise Uncapturable("it gives an older tensor another autograd history")
        if len(written) != 1:
            noted.obstacle = f"{entry.step.name} changes the history of several tensors"
            return [operands[at] for at in written]
        before = self.noted[-1] if self.noted else None
        if before and before.position == (noted.position or 0) - 1 and _copies(before, entry):
            entry.original = before.entry.step.made[0]
            noted.families.append(0)
        if (base := internals.base_of(operands[written[0]])) is not None:
            if base.dtype is not operands[written[0]].dtype:
                noted.obstacle = "it writes to a view of another type"
            entry.base = slots.real_ref(base)
            noted.base = operands[written[0]] = base
        return [operands[written[0]]]

    def _settle(self) -> None:
        """Enter the latest op, unless autograd has made no node for it."""
        if self._latest is None:
            return
        (noted, operands, edges, targets), self._latest = self._latest, None
        made: list[Any] = [own.grad_fn and (own.grad_fn, own.output_nr) for own in targets]
        if not any(made) or any(own in self._numbers for own in made):
            return
        edges = edges or [self._number_of(own) for own in operands]
        node = next(filter(None, made))[0]
        followed = {self._numbers.get(_edge_to(*own)) for own in node.next_functions if own[0]}
        if not followed <= {*edges} - {None}:
            noted.obstacle = noted.obstacle or f"the gradient of {noted.entry.step.name} is unknown"
        noted.entry.sources = tuple(own if own in followed else None for own in edges)
        noted.entry.saves_any = noted.base is not None or _saves_a_number(noted.entry.step, node)
        self._enter(noted, made)

    def _enter(self, noted: NotedEntry, made: list[Any]) -> None:
        noted.entry.targets = tuple(own and self._new_number(own) for own in made)
        self.noted.append(noted)

    def edge_of(self, tensor: Tensor) -> int:
        """The edge of a new tensor that has a history."""
        self._settle()
        number = self._number_of(tensor)
        assert number is not None
        return number

    def _number_of(self, tensor: Tensor) -> int | None:
        if not tensor.requires_grad:
            return None
        edge = (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (id(tensor), None)
        if edge in self._numbers:
            return self._numbers[edge]
        base = internals.base_of(tensor)
        if older := self._slots.inputs.find(tensor):
            self.inputs[self._new_number(edge)] = older
        elif base is not None and _is_a_renewed_view(tensor.grad_fn):
            self._enter_view(tensor, base, edge)
        elif tensor.grad_fn:
            self.dead_ends[self._new_number(edge)] = f"its history has a {tensor.grad_fn.name()}"
        else:
            self.dead_ends[self._new_number(edge)] = "it makes a new leaf that requires grad"
        return self._numbers[edge]

    def _enter_view(self, view: Tensor, base: Tensor, edge: Edge) -> None:
        """After a write to its base, autograd gives a view a new node without any op."""
        step = _strided_view(*map(self._slots.real_ref, (base, view)))
        entry = TapeEntry(step, sources=(self._number_of(base),))
        self._enter(NotedEntry(entry, None, _families([base, view]), base=base, view=view), [edge])

    def _new_number(self, edge: Edge) -> int:
        self._numbers[edge] = len(self._numbers)
        return self._numbers[edge]

    def leading_to(self, edges: list[int]) -> list[NotedEntry]:
        """The entries through which gradients flow from these edges, with their final steps."""
        reached, found = set(edges), []
        for noted in reversed(self.noted):
            if reached.intersection(noted.entry.targets):
                reached.update(own for own in noted.entry.sources if own is not None)
                found.append(noted)
        obstacles = (*(own.obstacle for own in found), *map(self.dead_ends.get, reached))
        if obstacle := next(filter(None, obstacles), None):
            raise Uncapturable(f"a result requires grad, and {obstacle}")
        for noted in found:
            self._finish(noted)
        return found[::-1]

    def _finish(self, noted: NotedEntry) -> None:
        """Take over the symbols that shadow runs have found since."""
        entry, steps = noted.entry, self._slots.steps
        if noted.view is not None:
            base = self._symbolic(noted.base, entry.step.operands[0])
            entry.step = _strided_view(base, self._symbolic(noted.view, entry.step.made[0]))
        elif entry.base:
            entry.base = self._symbolic(noted.base, entry.base)
        if noted.position is None:
            return
        step: Any = steps[noted.position]
        entry.step = step
        if entry.original:
            entry.original = steps[noted.position - 1].made[0]  # type: ignore[union-attr]
        if lengths := [at for at, own in enumerate(entry.plain_results) if type(own) is int]:
            entry.plain_results = self._with_lengths(entry, lengths)

    def _symbolic(self, tensor: Any, real: TensorRef) -> TensorRef:
        if self._slots.real_ref(tensor) != real:
            raise Uncapturable("it writes to a view, and then reshapes a tensor in place")
        return self._slots.ref(tensor)

    def _with_lengths(self, entry: TapeEntry, places: list[int]) -> tuple[Any, ...]:
        """Attention returns the lengths of its query and its key. Other integers are pinned."""
        results, step = list(entry.plain_results), entry.step
        if step.name.startswith("_scaled_dot_product") and len(places) == 2:
            for at, operand in zip(places, step.operands, strict=False):
                results[at] = operand.layout.shape[2]
        else:
            self._slots.symbols.pin(step.symbolic)
        return tuple(results)


def _reshapes(func: Any) -> bool:
    """Whether the op changes its operand's geometry in place."""
    return "inplace_view" in traits_of(func).tags


def _is_differentiable_view(func: Any) -> bool:
    """Whether the op makes new views that have their operand's history."""
    name = dispatcher.name_of(func)
    is_view = func.is_view and not _reshapes(func)
    return (is_view or name.lstrip("_").startswith("unsafe_")) and name != "detach"


def _view_like(func: Any) -> Any:
    """The op that makes a view, for one that changes its operand's geometry in place."""
    name, _, overload = func.__name__.partition("_.")
    overload = "int" if name == "transpose" else overload
    return name in _RESHAPING and getattr(getattr(aten, name), overload, None)


def _view_step(func: Any, args: Any, kwargs: Any, result: Any, slots: SlotTable) -> RecordedOp:
    named = tuple((name, _with_refs(arg, slots)) for name, arg in kwargs.items())
    return RecordedOp(func, _with_refs(args, slots), named, _with_refs(tensors_in(result), slots))


def _with_refs(arg: Any, slots: SlotTable) -> Any:
    # This is no closure, since one that calls itself is a cycle, and would keep the inputs alive.
    if isinstance(arg, list | tuple):
        return tuple([_with_refs(item, slots) for item in arg])
    return slots.real_ref(arg) if isinstance(arg, Tensor) else arg


def _strided_view(base: TensorRef, view: TensorRef) -> RecordedOp:
    return RecordedOp(aten.as_strided.default, (base, *view.layout[:2], view.offset), (), (view,))


def _saves_a_number(step: RecordedOp, node: Any) -> bool:
    """A number that stands for a tensor is saved as one, though no hook is told of that."""
    pairs = zip(dispatcher.schema_of(step.func).arguments, step.args, strict=False)
    names = (own.name for own, arg in pairs if isinstance(arg, int | float | complex))
    return any(internals.may_save(node, name) for name in names)


def _plain(result: Any) -> Any:
    """A tensor here lies on another device than the op. It is a seed that no formula may need."""
    return HostScalar(0, result.dtype) if isinstance(result, Tensor) else result


def _families(tensors: list[Tensor]) -> list[int]:
    return [binary.module.version_counter_of(own) for own in tensors]


def _edge_to(node: Any, number: int) -> Edge:
    return (id(node.variable), None) if internals.is_accumulator(node) else (node, number)


def _copies(before: NotedEntry, entry: TapeEntry) -> bool:
    step, written = before.entry.step, entry.step.operands[entry.step.written[0]]
    return step.func is aten.clone.default and step.operands == (written,)


def _is_a_renewed_view(node: Any) -> bool:
    return node is not None and node.name().startswith("AsStridedBackward")
