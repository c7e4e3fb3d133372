"""The geometry of each view, for symbolic sizes. Each rule guards all that its op would check.

A rule gets the op's arguments, with a `Geometry` for the tensor. Its strides must be eager's, even
those of axes with one element.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ruda_fusion.replay.sizes.stand_ins import CannotFollow, require
from ruda_fusion.replay.sizes.symbols import LEAST, Geometry
from ruda_fusion.symbolic import Int, at_most, decide, equal, floordiv, hint, is_same, mod, product
from ruda_fusion.symbolic import quotient as exact_quotient

# By the name of an overload.
VIEWS: dict[str, Callable[..., Geometry | list[Geometry]]] = {}


def _views(*names: str) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        VIEWS.update(dict.fromkeys(names, rule))
        return rule

    return register


def checked_size(size: Int) -> Int:
    """The size, as a constant if it is 1, and else guarded to stay larger. It must not be 0."""
    if type(size) is int:
        return size
    require(hint(size) > 0)
    return size if at_most(LEAST, size) else 1 if equal(size, 1) else size


def _from_axes(axes: Sequence[tuple[Int, Int]], offset: Int) -> Geometry:
    return Geometry(tuple(checked_size(n) for n, _ in axes), tuple(s for _, s in axes), offset)


def _axes(x: Geometry) -> list[tuple[Int, Int]]:
    return list(zip(x.shape, x.strides, strict=True))


@_views("alias.default", "detach.default", "view.dtype")
def alias(x: Geometry, dtype: torch.dtype | None = None) -> Geometry:
    return x


@_views("view_as_real.default")
def view_as_real(x: Geometry) -> Geometry:
    return _from_axes([*((size, 2 * stride) for size, stride in _axes(x)), (2, 1)], 2 * x.offset)


@_views("view_as_complex.default")
def view_as_complex(x: Geometry) -> Geometry:
    *axes, (pair, step) = _axes(x)
    require(equal(pair, 2) and equal(step, 1))
    return _from_axes([(size, _half(stride)) for size, stride in axes], _half(x.offset))


def _half(number: Int) -> Int:
    require(equal(mod(number, 2), 0))
    return floordiv(number, 2)


def dtype_of_view(name: str, dtype: torch.dtype, *args: Any) -> torch.dtype:
    if name == "view.dtype":
        require(args[0].itemsize == dtype.itemsize)
        return args[0]
    if name.startswith("view_as"):
        return dtype.to_real() if dtype.is_complex else dtype.to_complex()
    return dtype


@_views("permute.default")
def permute(x: Geometry, order: Sequence[int]) -> Geometry:
    return _from_axes([_axes(x)[axis] for axis in order], x.offset)


@_views("transpose.int", "t.default")
def transpose(x: Geometry, first: int = 0, second: int = -1) -> Geometry:
    axes = _axes(x)
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _from_axes(axes, x.offset)


@_views("unsqueeze.default")
def unsqueeze(x: Geometry, axis: int) -> Geometry:
    axes, axis = _axes(x), axis % (len(x.shape) + 1)
    axes.insert(axis, (1, product(axes[axis]) if axis < len(axes) else 1))
    return _from_axes(axes, x.offset)


@_views("squeeze.default", "squeeze.dim", "squeeze.dims")
def squeeze(x: Geometry, which: Any = None) -> Geometry:
    rank = len(x.shape)
    given = range(rank) if which is None else [which] if type(which) is int else which
    chosen = {axis % max(rank, 1) for axis in given}
    return _from_axes(
        [a for at, a in enumerate(_axes(x)) if a[0] != 1 or at not in chosen], x.offset
    )


@_views("select.int")
def select(x: Geometry, axis: int, index: Int) -> Geometry:
    axes = _axes(x)
    size, stride = axes.pop(axis)
    index = index if decide(0, index) else index + size
    require(at_most(0, index) and at_most(index + 1, size))
    return _from_axes(axes, x.offset + index * stride)


@_views("slice.Tensor")
def slice_(
    x: Geometry, axis: int = 0, start: Any = None, end: Any = None, step: Int = 1
) -> Geometry:
    axes = _axes(x)
    size, stride = axes[axis]

    def clamped(index: Int) -> Int:
        if hint(index) > 2**62:  # this is how Python's `None` arrives
            return size
        index = index if decide(0, index) else index + size
        return 0 if decide(index + 1, 0) else index if decide(index, size) else size

    start, end = clamped(start or 0), size if end is None else clamped(end)
    require(at_most(1, step) and at_most(start, end))
    axes[axis] = floordiv(end - start + step - 1, step), stride * step
    return _from_axes(axes, x.offset + start * stride)


@_views("split_with_sizes.default", "unsafe_split_with_sizes.default")
def split_with_sizes(x: Geometry, sizes: Sequence[Int], axis: int = 0) -> list[Geometry]:
    ends = list(itertools.accumulate(sizes, initial=0))
    require(all(at_most(0, size) for size in sizes) and equal(ends[-1], x.shape[axis]))
    return [slice_(x, axis, start, end) for start, end in itertools.pairwise(ends)]


@_views("split.Tensor", "unsafe_split.Tensor")
def split(x: Geometry, size: Int, axis: int = 0) -> list[Geometry]:
    whole = (hint(x.shape[axis]) - 1) // hint(size)
    last = x.shape[axis] - whole * size
    require(at_most(1, last) and at_most(last, size))
    return split_with_sizes(x, [*[size] * whole, last], axis)


@_views("unbind.int")
def unbind(x: Geometry, axis: int = 0) -> list[Geometry]:
    require(equal(x.shape[axis], count := hint(x.shape[axis])))
    return [select(x, axis, index) for index in range(count)]


@_views("unfold.default")
def unfold(x: Geometry, axis: int, window: int, step: int) -> Geometry:
    axes = _axes(x)
    size, stride = axes[axis]
    require(at_most(window, size))
    axes[axis] = floordiv(size - window, step) + 1, stride * step
    return _from_axes([*axes, (window, stride)], x.offset)


@_views("diagonal.default")
def diagonal(x: Geometry, offset: int = 0, first: int = 0, second: int = 1) -> Geometry:
    axes, rank = _axes(x), len(x.shape)
    (rows, down), (columns, across) = axes[first], axes[second]
    top, left = max(-offset, 0), max(offset, 0)
    length = rows - top if decide(rows - top, columns - left) else columns - left
    others = [own for at, own in enumerate(axes) if at not in (first % rank, second % rank)]
    return _from_axes([*others, (length, down + across)], x.offset + top * down + left * across)


@_views("expand.default")
def expand(x: Geometry, shape: Sequence[Int], implicit: bool = False) -> Geometry:
    own, axes = _axes(x), list[tuple[Int, Int]]()
    for wanted in reversed(shape):
        size, stride = own.pop() if own else (1, product(axes[0]) if x.shape else 0)
        if not is_same(wanted, -1) and not is_same(wanted, size):
            require(size == 1)
            size, stride = wanted, 0
        axes.insert(0, (size, stride))
    return _from_axes(axes, x.offset)


@_views("view.default", "_unsafe_view.default")
def view(x: Geometry, wanted: Sequence[Int]) -> Geometry:
    count, known = product(x.shape), [checked_size(size) for size in wanted if size != -1]
    if count == 0 or (rest := exact_quotient(count, product(known))) is None:
        raise CannotFollow
    require(len(known) < len(wanted) or equal(rest, 1))
    shape = [checked_size(rest if size == -1 else size) for size in wanted]
    # Axes that follow each other in memory form a run, and each run is cut into new axes.
    runs: list[tuple[Int, Int]] = []
    for size, stride in reversed(_axes(x) or [(1, 1)]):
        if runs and (size == 1 or is_same(stride, product(runs[-1]))):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    axes: list[tuple[Int, Int]] = []
    for length, stride in runs:
        covered: Int = 1
        while shape and (shape[-1] == 1 or hint(covered) < hint(length)):
            axes.insert(0, (shape[-1], covered * stride))
            covered *= shape.pop()
        require(equal(covered, length))
    return _from_axes(axes, x.offset)


@_views("as_strided.default")
def as_strided(
    x: Geometry, shape: Sequence[Int], strides: Sequence[Int], offset: Any = None
) -> Geometry:
    """Only a view that stays within the bytes that the tensor spans."""
    made = _from_axes(
        list(zip(shape, strides, strict=True)), x.offset if offset is None else offset
    )
    ends = (own.offset + sum((n - 1) * stride for n, stride in _axes(own)) for own in (made, x))
    require(all(at_most(0, stride) for stride in strides) and at_most(x.offset, made.offset))
    require(at_most(*ends))
    return made


# The ops that change their operand's own geometry.
IN_PLACE_VIEWS = {
    name.replace(".", "_."): rule
    for name, rule in VIEWS.items()
    if name.partition(".")[0] in ("detach", "squeeze", "t", "unsqueeze")
} | {"transpose_.default": transpose, "as_strided_.default": as_strided}
