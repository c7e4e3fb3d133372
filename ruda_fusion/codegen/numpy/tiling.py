"""Runs a generated numpy kernel tile by tile, and does each tile's loads and stores."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ruda_fusion.codegen.threads import map_in_threads

Shape = Sequence[int]
# Waking a thread takes longer than computing fewer tiles than this.
MIN_TILES_PER_THREAD = 2


def memory(storage: torch.UntypedStorage, dtype: Any) -> Any:
    """View a storage as a flat array. `Tensor.numpy()` would forbid ever resizing it again."""
    raw: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(raw, dtype, count=storage.nbytes() // np.dtype(dtype).itemsize)


class Tile:
    """A box of the loop nest. Its arrays have an axis for each loop, of length 1 if unused."""

    def __init__(self, starts: Shape, shape: Shape) -> None:
        self._starts, self._shape = starts, shape

    def __getitem__(self, axis: int) -> Any:
        """Return the values of one loop's counter in this tile, shaped for broadcasting."""
        start = self._starts[axis]
        positions = np.arange(start, start + self._shape[axis], dtype=np.int64)
        return positions.reshape([-1 if d == axis else 1 for d in range(len(self._shape))])

    def load(self, buffer: Any, start: Any, strides: Shape, limits: Sequence[Shape] = ()) -> Any:
        """Return the elements at `start + sum(counter * stride)`, as a view where possible.

        Elements outside the buffer, or outside an `(axis, start, stop)` limit, hold junk.
        """
        if not isinstance(start, np.ndarray):
            view = self._view(buffer, int(start), strides)
            if view is None and limits:
                view = self._load_within(buffer, int(start), strides, limits)
            if view is not None:
                return view
        return self._gather(buffer, np.asarray(start), strides)

    def store(self, buffer: Any, start: Any, strides: Shape, values: Any) -> None:
        if isinstance(start, np.ndarray):
            places, values = np.broadcast_arrays(self._element_indices(start, strides), values)
            buffer[places] = values
            return
        view = self._view(buffer, int(start), strides)
        # A scatter may send a whole axis to one place. The last element then wins.
        view[...] = values[tuple(slice(-n, None) for n in view.shape)] if values.ndim else values

    def accumulate(
        self, combine: np.ufunc, buffer: Any, start: Any, strides: Shape, values: Any, axes: Shape
    ) -> None:
        """Combine a value into the buffer for each point of these axes."""
        places = self._broadcast(np.asarray(self._element_indices(start, strides)), axes)
        places, values = np.broadcast_arrays(places, values)
        combine.at(buffer, places.ravel(), values.ravel())

    def reduce(self, combine: np.ufunc, values: Any, axes: Shape) -> Any:
        values = self._broadcast(values, axes)
        # numpy sums pairwise only along the contiguous axis. Other float32 sums need float64.
        pairwise = len(axes) == 1 and values.strides[axes[0]] == values.itemsize
        wide = combine is np.add and values.dtype == np.float32 and not pairwise
        total = combine.reduce(values, axes, np.float64 if wide else values.dtype, keepdims=True)
        return total.astype(values.dtype, copy=False)

    def scan(self, combine: np.ufunc, values: Any, axes: Shape) -> Any:
        return combine.accumulate(self._broadcast(values, axes), axes[0], values.dtype)

    def _broadcast(self, values: Any, axes: Shape) -> Any:
        shape = [size if axis in axes else 1 for axis, size in enumerate(self._shape)]
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, shape))

    def _view(self, buffer: Any, start: int, strides: Shape) -> Any:
        """Return a strided view of the buffer, or None if the view would reach outside it."""
        size = buffer.itemsize
        start += sum(at * stride for at, stride in zip(self._starts, strides, strict=True))
        shape = [n if stride else 1 for n, stride in zip(self._shape, strides, strict=True)]
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        low = start + sum(reach for reach in reaches if reach < 0)
        if low < 0 or low + sum(map(abs, reaches)) >= len(buffer):
            return None
        return np.ndarray(shape, buffer.dtype, buffer, start * size, [s * size for s in strides])

    def _load_within(self, buffer: Any, start: int, strides: Shape, limits: Sequence[Shape]) -> Any:
        """Load only the part of the tile that is within the limits, and pad it with zeros."""
        box = [range(at, at + n) for at, n in zip(self._starts, self._shape, strict=True)]
        for axis, low, high in limits:
            box[axis] = range(max(low, box[axis].start), min(high, box[axis].stop))
        shape = [n if stride else 1 for n, stride in zip(self._shape, strides, strict=True)]
        whole = np.zeros(shape, buffer.dtype)
        if all(box):
            inner = Tile([r.start for r in box], list(map(len, box)))
            window = (
                slice(r.start - at, r.stop - at) if stride else slice(None)
                for r, at, stride in zip(box, self._starts, strides, strict=True)
            )
            whole[tuple(window)] = inner.load(buffer, start, strides)
        return whole

    def _element_indices(self, start: Any, strides: Shape) -> Any:
        return sum((self[axis] * stride for axis, stride in enumerate(strides) if stride), start)

    def _gather(self, buffer: Any, start: Any, strides: Shape) -> Any:
        if start.ndim and strides[-1] == 1 and start.shape[-1] == 1:
            # A gather of whole rows, as in an embedding, needs only one index for each row.
            length = self._shape[-1]
            rows = self._element_indices(start, [*strides[:-1], 0])[..., 0] + self._starts[-1]
            if rows.min() >= 0 and rows.max() + length <= len(buffer):
                return np.lib.stride_tricks.sliding_window_view(buffer, length)[rows]
        return buffer.take(self._element_indices(start, strides), mode="clip")


def run(
    compute: Callable[[Tile], None],
    sizes: Shape,
    whole: Shape,
    dims: Sequence[tuple[Shape, int]],
    budget: int,
    in_order: bool = False,
) -> None:
    """Call `compute` on each tile of a loop nest, on several threads unless `in_order`.

    The axes in `whole` are never cut. Each of `dims` is a group of axes, with the number of its
    elements that a tile should take. `budget` is the number of elements wanted in a whole tile.
    """
    blocks = _tile_shape(sizes, whole, dims, budget)
    ranges = [range(0, size, block) for size, block in zip(sizes, blocks, strict=True)]
    count = math.prod(map(len, ranges))
    threads = 1 if in_order else max(1, min(torch.get_num_threads(), count // MIN_TILES_PER_THREAD))

    def tiles(thread: int) -> Iterator[Shape]:
        first, last = (count * n // threads for n in (thread, thread + 1))
        return itertools.islice(itertools.product(*ranges), first, last)

    def work(thread: int) -> None:
        with np.errstate(all="ignore"):
            for starts in tiles(thread):
                ends = zip(starts, blocks, sizes, strict=True)
                compute(Tile(starts, [min(block, size - at) for at, block, size in ends]))

    map_in_threads(work, range(threads))


def _tile_shape(
    sizes: Shape, whole: Shape, dims: Sequence[tuple[Shape, int]], budget: int
) -> Shape:
    """Grow a tile, innermost axis first, to satisfy `dims` and then to fill the budget."""
    blocks = [size if axis in whole else 1 for axis, size in enumerate(sizes)]
    for axes, wanted in [*reversed(dims), (range(len(sizes)), budget)]:
        for axis in reversed(axes):
            room = min(wanted // math.prod(blocks[a] for a in axes), budget // math.prod(blocks))
            blocks[axis] = min(sizes[axis], blocks[axis] * max(room, 1))
    return blocks
