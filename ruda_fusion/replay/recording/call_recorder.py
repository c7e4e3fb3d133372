"""Run one call in PyTorch, and keep its graph and the state that it depended on."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.devices import DEVICES
from ruda_fusion.engine.memory import layout_of, storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards import reach
from ruda_fusion.replay.guards.watch import Watch
from ruda_fusion.replay.recording import randomness
from ruda_fusion.replay.recording.arguments import (
    CallArguments,
    as_bytes,
    is_aligned,
    is_plain,
)
from ruda_fusion.replay.recording.graph import (
    RecordedGraph,
    RecordedOp,
    RecordedOutput,
    RecordedRead,
    Uncapturable,
)
from ruda_fusion.replay.recording.observer import Observer, unobserved
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.recording.trees import VALUES, Flattener, attributes, constants


@dataclass(eq=False)
class Recording:
    """What one call did, and the state that it used."""

    graph: RecordedGraph
    # By slot. State is held weakly, so that a model that moves away frees its memory.
    state: dict[int, weakref.ref[UntypedStorage]]
    constants: dict[int, UntypedStorage]
    # The modules, optimizers and objects among the arguments that it touched, by their ids.
    roots: dict[int, Any]
    holders: weakref.WeakValueDictionary[int, Tensor]
    # Each of the function's variables, as the call left it.
    variables: list[tuple[reach.Binding, Watch]]
    # Those that its backward pass may run.
    hooks: list[reach.Binding]

    def difference(self, other: "Recording") -> str | None:
        """Why the two are not one program, if they are not."""
        if found := self.graph.difference(other.graph):
            return found
        if self.state != other.state:
            return "it uses a tensor from outside that is another at each call"
        with unobserved():
            mine, theirs = (
                {slot: internals.bytes_of(as_bytes(own)) for slot, own in r.constants.items()}
                for r in (self, other)
            )
        return None if mine == theirs else "a tensor that it makes from Python data changes"


class CallRecorder:
    """Records one call. Call `run`, and then `finish`."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any, call: CallArguments) -> None:
        self._fn, self._args, self._kwargs, self._call = fn, args, kwargs, call
        self._slots = SlotTable(call.windows)
        self._observer = Observer(self._slots)

    def run(self) -> Any:
        self._python_states = randomness.python_states()
        self._before = [_identity(tensor) for tensor in self._call.tensors]
        # A cast that an earlier call left there would look like state, and never follow its weight.
        torch.clear_autocast_cache()
        with reach.touched() as self._touched, self._observer:
            return self._fn(*self._args, **self._kwargs)

    def finish(self, result: Any, add_leaves: Callable[[list[Tensor]], list[Any]]) -> Recording:
        """`add_leaves` numbers the tensors that may hold gradients."""
        slots, call = self._slots, self._call
        self._check_effects()
        objects = {id(x): x for x in constants(call.tree) if not isinstance(x, VALUES)}
        if any(isinstance(x, np.ndarray | bytearray | memoryview) for x in objects.values()):
            raise Uncapturable("an argument is an array or a buffer")
        roots = self._touched | objects
        reached = Watch(roots.values(), tensors=slots.holders.values()).tensors
        leaves = add_leaves([t for t in reached if t.requires_grad and t.is_leaf])
        gradients = {
            at: leaf.grad
            for at, leaf in (*enumerate(leaves), *call.leaves.items())
            if leaf is not None and leaf.grad is not call.gradients.get(at)
        }
        flatten = Flattener(self._holds_new_tensors)
        tree = flatten((result, gradients))
        outputs = tuple(map(self._output, flatten.tensors))
        steps, device = _needed(
            slots, outputs, {t.device for t in flatten.tensors if not t.numel()}
        )
        if not all(map(is_aligned, slots.state.values())):
            raise Uncapturable("a tensor's storage is not aligned")
        trained = [leaf for leaf in leaves if leaf is not None and self._observer.ran_backward]
        sizes = tuple(slot.nbytes for slot in slots.slots)
        dtype = torch.get_default_dtype()
        return Recording(
            RecordedGraph(device, dtype, sizes, call.tree, call.refs, steps, tree, outputs),
            {slot: weakref.ref(storage) for slot, storage in slots.state.items()},
            slots.constants,
            roots,
            slots.holders,
            [(binding, Watch((), [binding])) for binding in reach.bindings(self._fn)],
            [reach.Binding(name, leaf) for leaf in trained for name in internals.TENSOR_HOOKS],
        )

    def _check_effects(self) -> None:
        call, observer = self._call, self._observer
        observer.finish()
        if observer.refusal:
            raise Uncapturable(observer.refusal)
        if randomness.python_states() != self._python_states:
            raise Uncapturable("it draws random numbers from Python or numpy")
        # Python reads the first batch size of a packed sequence, and C++ the others, unseen.
        recurs = any(isinstance(root, torch.nn.RNNBase) for root in self._touched.values())
        read = (
            step.ref.layout.dtype for step in self._slots.steps if isinstance(step, RecordedRead)
        )
        if recurs and torch.int64 in read:
            raise Uncapturable("a recurrent layer may depend on the lengths of a packed sequence")
        flatten = Flattener()
        same = flatten((self._args, self._kwargs)) == call.tree
        same = same and all(a is b for a, b in zip(flatten.tensors, call.tensors, strict=False))
        if not same or self._before != [_identity(tensor) for tensor in call.tensors]:
            raise Uncapturable("it changes more of its arguments than their elements")
        outside = (*call.tensors, *self._slots.holders.values())
        if observer.ran_backward and any(
            not t.is_leaf and not internals.views_a_leaf(t) for t in outside
        ):
            raise Uncapturable("its backward pass may reach beyond the call")

    def _holds_new_tensors(self, value: Any, depth: int = 3) -> bool:
        """Such an object is built again for each result. Any other is returned as it is."""
        if isinstance(value, (*VALUES, *reach.STATEFUL)) or not depth:
            return False
        inner = Flattener(lambda item: self._holds_new_tensors(item, depth - 1))
        inner(attributes(value))
        kind: Any = type(value)
        return kind.__new__ is object.__new__ and any(map(self._slots.is_new, inner.tensors))

    def _output(self, tensor: Tensor) -> RecordedOutput:
        # A C++ extension may have filled it, unseen.
        if tensor.numel() and is_plain(tensor) and self._slots.is_blank(tensor):
            raise Uncapturable("it returns memory that no op has written")
        ref = self._slots.ref(tensor)
        for position, argument in enumerate(self._call.tensors):
            if argument is tensor:
                return RecordedOutput(ref, position)
        if type(tensor) is not Tensor:
            raise Uncapturable(f"it returns a {type(tensor).__name__}")
        if tensor.requires_grad and not _reaches(tensor.grad_fn, self._observer.spent):
            raise Uncapturable("a result requires grad; use no_grad(), or call backward() inside")
        return RecordedOutput(ref, spent=tensor.requires_grad)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    place = storage_of(tensor), tensor.storage_offset(), layout_of(tensor)
    return *place, tensor.requires_grad, tensor.grad_fn


def _reaches(node: Any, wanted: set[Any]) -> bool:
    waiting, seen = [node], {None}
    while waiting and wanted:
        if (node := waiting.pop()) in wanted:
            return True
        if node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _needed(
    slots: SlotTable, outputs: Sequence[RecordedOutput], devices: set[torch.device]
) -> tuple[tuple[Any, ...], torch.device]:
    """Drops the steps that only made constants for Python. The rest must be on one device."""
    wanted = {output.ref.slot for output in outputs}
    kept: list[RecordedOp | RecordedRead] = []
    for step in reversed(slots.steps):
        if isinstance(step, RecordedRead):
            wanted.add(step.ref.slot)
        elif any(slot in wanted or slots.slots[slot].varies for slot in step.writes or step.reads):
            wanted |= step.reads
        else:
            continue
        kept.append(step)
    used = (
        slot for step in kept if isinstance(step, RecordedOp) for slot in step.reads | step.writes
    )
    devices = devices | {slots.slots[slot].device for slot in used}
    if len(devices) > 1 or any(device.type not in DEVICES for device in devices):
        raise Uncapturable(f"it computes on {' and '.join(sorted(map(str, devices)))}")
    return tuple(reversed(kept)), devices.pop() if devices else torch.device("cpu")
