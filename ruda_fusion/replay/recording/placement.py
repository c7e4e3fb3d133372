"""Finish a recorded graph: drop its needless steps, and give each window of an input a slot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import UntypedStorage

from ruda_fusion.devices import DEVICES, device_for
from ruda_fusion.replay.recording.graph import (
    EMPTY,
    HOST,
    RecordedGraph,
    RecordedOp,
    RecordedRead,
    TensorRef,
    Uncapturable,
)
from ruda_fusion.replay.recording.inputs import Window
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.symbolic import Int, hint


class PlacedWindow(NamedTuple):
    """A window, and the storage that it lay in during the call."""

    storage: UntypedStorage
    window: Window


def finish_graph(
    slots: SlotTable, outputs: Sequence[TensorRef]
) -> tuple[RecordedGraph, dict[int, PlacedWindow]]:
    """The graph, and the window in each of its slots that comes from outside."""
    steps = _needed_steps(slots, outputs)
    sizes = [0 if slot in slots.outside else own.nbytes for slot, own in enumerate(slots.slots)]
    device = _device_of(slots, steps)
    graph = RecordedGraph(device, torch.get_default_dtype(), (), steps, tuple(outputs))
    refs = defaultdict[int, set[TensorRef]](set)
    for ref in graph.refs():
        if ref.slot in slots.outside:
            refs[ref.slot].add(ref)

    placed: dict[int, PlacedWindow] = {}
    moves: dict[TensorRef, TensorRef] = {}
    for slot, own_refs in refs.items():
        storage = slots.outside[slot]
        alignment = max(
            device_for(storage.device).alignment, *(ref.layout.dtype.itemsize for ref in own_refs)
        )
        windows = slots.inputs.windows(storage, slot in graph.updated, alignment)
        numbers: dict[int, int] = {}
        for at, ref in sorted(
            ((_window_of(ref, windows), ref) for ref in own_refs), key=lambda pair: pair[0]
        ):
            window = windows[at]
            if at not in numbers:
                numbers[at] = len(sizes) if numbers else slot
                sizes[numbers[at] : numbers[at] + 1] = [_size_of(window, storage, slots)]
                placed[numbers[at]] = PlacedWindow(storage, window)
            if window.start or numbers[at] != slot:
                offset = ref.offset - window.start // ref.layout.dtype.itemsize
                moves[ref] = TensorRef(numbers[at], ref.layout, offset)
    graph = graph.moved(moves, sizes)
    devices = {slot: own.device for slot, own in enumerate(slots.slots)}
    devices |= {slot: own.storage.device for slot, own in placed.items()}
    on_host = frozenset(ref.slot for ref in graph.refs() if devices[ref.slot] == HOST != device)
    on_host -= {EMPTY}
    graph = replace(graph, host_slots=on_host)
    for step in graph.calls if on_host else ():
        if graph.device_of(step) == HOST and any(ref.slot == EMPTY for ref in step.operands):
            raise Uncapturable(f"it computes with empty tensors on the CPU, beside {device}")
    if reason := device_for(device).why_not_replayed(graph.parts()[-1].calls):
        raise Uncapturable(reason)
    return graph, placed


def _size_of(window: Window, storage: UntypedStorage, slots: SlotTable) -> Int:
    """A window's bytes. Only that of a single tensor may have a symbolic size."""
    first, *others = window.members
    if others or storage in slots.inputs.fixed or not slots.symbols.concern(first.tensor):
        slots.symbols.pin_storage(first.tensor)
        return window.end - window.start
    return slots.ref(first.tensor).end - window.start


def _window_of(ref: TensorRef, windows: Sequence[Window]) -> int:
    """The position of the window that the tensor was cut from."""
    ref = ref.with_numbers(hint)
    start, end = ref.offset * ref.layout.dtype.itemsize, ref.end
    for at, window in enumerate(windows):
        if window.start <= start and end <= window.end:
            return at
    raise Uncapturable("it uses a tensor that only C code holds")


def _needed_steps(
    slots: SlotTable, outputs: Sequence[TensorRef]
) -> tuple[RecordedOp | RecordedRead, ...]:
    """All the steps but those that only made constants for Python."""
    wanted = {ref.slot for ref in outputs}
    kept: list[RecordedOp | RecordedRead] = []
    for step in reversed(slots.steps):
        if isinstance(step, RecordedRead):
            wanted.add(step.ref.slot)
        elif any(slot in wanted or slots.slots[slot].varies for slot in step.writes or step.reads):
            wanted |= step.reads
        else:
            continue
        kept.append(step)
    return tuple(reversed(kept))


def _device_of(slots: SlotTable, steps: Sequence[RecordedOp | RecordedRead]) -> torch.device:
    ops = (step for step in steps if isinstance(step, RecordedOp))
    devices = {slots.slots[slot].device for step in ops for slot in step.reads | step.writes}
    devices.discard(HOST)
    if len(devices) > 1 or any(device.type not in DEVICES for device in devices):
        raise Uncapturable(f"it computes on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else HOST
