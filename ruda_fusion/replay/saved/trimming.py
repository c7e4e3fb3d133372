"""Cut a saved graph's constants down to the bytes that its ops reach.

A constant is a whole storage, and a function may use three rows of a data set. The rest would make
the file huge, and would hand whoever gets the file data that was never meant for them.

A view with symbols may reach other bytes at each call, so all that it could reach is kept.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.engine.memory import flat_tensor, layout_of, storage_of, tensor_on
from ruda_fusion.replay.recording.graph import TensorRef
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.sizes.binding import symbols_in
from ruda_fusion.trace.ops import Layout

# A view of a storage: its layout, and its offset in elements.
_View = tuple[Layout, int]
# A part starts at a multiple of this, so that its views stay as aligned as they were.
_ALIGNMENT = 16


def trimmed(graphs: Sequence[Saved]) -> list[Saved]:
    """The same graphs on smaller storages, which they share as they did the whole ones."""
    views = defaultdict[UntypedStorage, dict[_View, None]](dict)
    # The views of these storages must keep their strides: the caller gets one, an op writes one, or
    # one has symbols.
    rigid: set[UntypedStorage] = set()
    for graph, held in graphs:
        for ref in filter(lambda ref: ref.slot in held, graph.refs()):
            views[held[ref.slot]][_cover(ref, graph.sizes[ref.slot])] = None
            if symbols_in(ref.numbers):
                rigid.add(held[ref.slot])
        returned = {ref.slot for ref in graph.outputs}
        rigid.update(held[slot] for slot in held.keys() & (graph.updated | returned))
    moves = {own: dict(_cut(own, list(used), own in rigid)) for own, used in views.items()}
    return [_moved(graph, held, moves) for graph, held in graphs]


def _cover(ref: TensorRef, nbytes: int) -> _View:
    """A view of all that the tensor can reach, at any binding, in a slot of this size."""
    if not symbols_in(ref.numbers):
        return ref.layout, ref.offset
    shape, strides, dtype = ref.layout
    count = nbytes // dtype.itemsize
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1 and step]
    fixed = [(size, step) for size, step in axes if type(size) is int]
    growing = [step for size, step in axes if type(size) is not int]
    if len(growing) > 1 or symbols_in([ref.offset, *(step for _, step in axes)]):
        return Layout((count,), (1,), dtype), 0
    room = count - 1 - ref.offset - sum((size - 1) * step for size, step in fixed)
    axes = [*fixed, *((room // step + 1, step) for step in growing)]
    return Layout(
        tuple(size for size, _ in axes), tuple(step for _, step in axes), dtype
    ), ref.offset


def _cut(
    storage: UntypedStorage, views: list[_View], is_rigid: bool
) -> Iterator[tuple[_View, tuple[UntypedStorage, _View]]]:
    """Each view with its new storage, and its place there."""
    for start, end, group in _overlapping(views):
        dense = sum(math.prod(layout.shape) * layout.dtype.itemsize for layout, _ in group)
        if end - start == storage.nbytes() and any(_fills(view, end) for view in group):
            yield from ((view, (storage, view)) for view in group)
        elif not is_rigid and 2 * dense <= end - start:  # such as a few columns
            for view in group:
                copy = tensor_on(storage, *view).clone()
                yield view, (storage_of(copy), (layout_of(copy), 0))
        else:
            part = storage_of(torch.zeros(end - start, dtype=torch.uint8, device=storage.device))
            for layout, offset in group:
                place = layout, offset - start // layout.dtype.itemsize
                _copy_reached(storage, (layout, offset), part, place[1])
                yield (layout, offset), (part, place)


def _overlapping(views: list[_View]) -> list[tuple[int, int, list[_View]]]:
    """The views in groups whose ranges of bytes overlap, each with its start and its end."""
    groups: list[tuple[int, int, list[_View]]] = []
    for layout, offset in sorted(views, key=lambda view: view[1] * view[0].dtype.itemsize):
        start = offset * layout.dtype.itemsize
        first, last, members = start & -_ALIGNMENT, start + layout.span, list[_View]()
        if groups and start < groups[-1][1]:
            first, end, members = groups.pop()
            last = max(last, end)
        groups.append((first, last, [*members, (layout, offset)]))
    return groups


def _fills(view: _View, nbytes: int) -> bool:
    """Whether a view reaches every byte of a storage of this size."""
    (shape, strides, dtype), _ = view
    axes = sorted(
        (step, size) for step, size in zip(strides, shape, strict=True) if step and size > 1
    )
    dense = list(itertools.accumulate((size for _, size in axes), int.__mul__, initial=1))
    return [step for step, _ in axes] == dense[:-1] and dense[-1] * dtype.itemsize == nbytes


def _copy_reached(source: UntypedStorage, view: _View, target: UntypedStorage, offset: int) -> None:
    """Copy a view's bytes to the same layout at another offset. An expanded axis is copied once."""
    (shape, strides, dtype), size = view[0], view[0].dtype.itemsize
    counts = [count if step else 1 for count, step in zip(shape, strides, strict=True)]
    as_bytes = [*counts, size], [*(step * size for step in strides), 1]
    reached = flat_tensor(source).as_strided(*as_bytes, view[1] * size)
    flat_tensor(target).as_strided(*as_bytes, offset * dtype.itemsize).copy_(reached)


def _moved(graph: SavedGraph, held: dict[int, UntypedStorage], parts: dict[Any, Any]) -> Saved:
    """The graph, with a new slot for each part of a constant that it uses."""
    sizes = [0 if slot in held else size for slot, size in enumerate(graph.sizes)]
    slots, moves = dict[UntypedStorage, int](), dict[TensorRef, TensorRef]()
    for ref in filter(lambda ref: ref.slot in held, graph.refs()):
        cover = _cover(ref, graph.sizes[ref.slot])
        part, (layout, offset) = parts[held[ref.slot]][cover]
        if symbols_in(ref.numbers):
            layout, offset = ref.layout, ref.offset + offset - cover[1]
        if part not in slots:
            slots[part] = len(sizes)
            sizes.append(part.nbytes())
        moves[ref] = TensorRef(slots[part], layout, offset)
    return graph.moved(moves, sizes), {slot: part for part, slot in slots.items()}
