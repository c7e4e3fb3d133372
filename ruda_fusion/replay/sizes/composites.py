"""Composite ops and functions whose C++ takes no symbolic sizes, in some versions of PyTorch.

A rule calls the ops that the C++ would, and guards the sizes by which it chooses them. If it calls
others, the shadow run fails, and the symbols are pinned.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.replay.recording import torchscript
from ruda_fusion.replay.sizes.results import broadcast
from ruda_fusion.replay.sizes.stand_ins import CannotFollow, StandInTensor, for_pytorch, require
from ruda_fusion.replay.sizes.symbols import CallSymbols
from ruda_fusion.symbolic import Int, is_same, product

aten = torch.ops.aten


def _sizes(symbols: CallSymbols, *sizes: Int) -> list[Any]:
    return [for_pytorch(size, symbols) for size in sizes]


def _matmul(symbols: CallSymbols, left: Any, right: Any) -> Any:
    """A product of matrices, in which a batch is folded into the rows where that needs no copy."""
    if left.dim() == right.dim() == 2:
        return left.mm(right)
    require(left.dim() >= 3)
    shape, strides, _ = left.geometry
    *batch, rows, inner = shape
    steps = (is_same(strides[at], strides[at + 1] * shape[at + 1]) for at in range(len(batch)))
    if right.dim() <= 2 and (right.requires_grad or all(steps)):
        folded = left.reshape(_sizes(symbols, product(shape[:-1]), inner))
        result = folded.mm(right) if right.dim() == 2 else folded.mv(right)
        return result.view(_sizes(symbols, *batch, rows, *right.geometry.shape[1:]))
    *other_batch, other_inner, columns = right.geometry.shape
    whole = broadcast([tuple(batch), tuple(other_batch)])

    def stacked(x: StandInTensor, *sides: Int) -> Any:
        expanded = x.expand(_sizes(symbols, *whole, *sides))
        return expanded.reshape(_sizes(symbols, product(whole), *sides))

    result = stacked(left, rows, inner).bmm(stacked(right, other_inner, columns))
    return result.view(_sizes(symbols, *whole, rows, columns))


def _upsample(op: Any, symbols: CallSymbols, x: Any, size: Any, *settings: Any) -> Any:
    """`interpolate`, to a given size or by whole factors."""
    *options, factors = settings
    sides: Sequence[Int] = x.geometry.shape[2:]
    if size is None:
        require(all(factor == int(factor) for factor in factors))
        size = _sizes(symbols, *(n * int(by) for n, by in zip(sides, factors, strict=True)))
    return op(x, size, *options, *(factors or ()))


def _index(function: Any, x: Any, key: Any, *value: Any) -> Any:
    """`x[key]` or `x[key] = value`. C++ would pin an integer in the key, so `select` takes it."""
    items = list(key) if type(key) is tuple else [key]
    if not all(map(_is_simple_index, items)):
        return function(x, key, *value)
    widths = [int(item is not None and item is not ...) for item in items]
    if sum(item is ... for item in items) == 1:
        widths[[item is ... for item in items].index(True)] = x.dim() - sum(widths)
    for at in reversed(range(len(items))):
        if type(items[at]) is torch.SymInt:
            x = x.select(sum(widths[:at]), items.pop(at))
            key = tuple(items)
    return function(x, key, *value)


def _is_simple_index(item: Any) -> bool:
    """Whether it is None, an ellipsis, or an index for a single axis."""
    if type(item) is StandInTensor:
        return item.dtype in (torch.int32, torch.int64)
    return item is None or item is ... or type(item) in (int, torch.SymInt, slice)


def _run_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (call := torchscript.op_by_op(function, args, kwargs)) is None:
        raise CannotFollow
    return call()


def for_symbols(function: Any) -> Any:
    """The function to call in a shadow run, in place of this one of PyTorch's."""
    if type(function) is torchscript.ScriptFunction:
        return partial(_run_script, function)
    return partial(_index, function) if any(function is own for own in _INDEXING) else function


def is_pinned_by_cpp(func: Any) -> bool:
    """Whether the C++ that calls this op may take a symbol's value, and so needs a rule at once."""
    return f"{traits_of(func).name}.vec" in COMPOSITES


_INDEXING = operator.getitem, operator.setitem, torch.Tensor.__getitem__, torch.Tensor.__setitem__
# By the name of an overload. A rule gets the call's symbols, and then the op's arguments.
COMPOSITES: dict[str, Callable[..., Any]] = {"matmul.default": _matmul} | {
    f"upsample_{name}.vec": partial(_upsample, getattr(aten, f"upsample_{name}").default)
    for name in "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d".split()
}
