"""Counts the bytes that a call cannot avoid moving, which give the floor of its time."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ruda_fusion.cli.bench.workload import Built, tensors

_aten = torch.ops.aten
# Each of these ops reads only as many elements of its first operand as its result has.
_GATHERS = (_aten.index, _aten.index_select, _aten.gather, _aten.embedding, _aten.take)


def bytes_held(value: Any) -> int:
    """Return the bytes of all tensors in a value. Expanded or shared memory counts once."""
    sparse = (t for t in tensors(value) if t.layout != torch.strided)
    return sum(_by_storage(value).values()) + sum(t.numel() * t.element_size() for t in sparse)


def bytes_never_read(built: Built) -> int:
    """Return a lower bound on the unread bytes of the arguments that a call only gathers from."""
    fn, args = built
    with _ReadTracker() as reads:
        fn(*args)
    return sum(
        max(0, size - reads.gathered[storage])
        for storage, size in _by_storage(args).items()
        if storage in reads.gathered and storage not in reads.whole
    )


def _by_storage(value: Any) -> dict[int, int]:
    """Return the bytes that the value's dense tensors cover in each storage."""
    sizes: dict[int, int] = {}
    for tensor in tensors(value):
        if tensor.layout == torch.strided:
            total = sizes.get(_storage(tensor), 0) + _footprint(tensor)
            sizes[_storage(tensor)] = min(total, tensor.untyped_storage().nbytes())
    return sizes


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _footprint(tensor: Tensor) -> int:
    """Return the bytes that a tensor covers. Elements that overlap count once."""
    if not tensor.numel():
        return 0
    count = span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        span += (size - 1) * stride
        count = min(count * size, span)
    return count * tensor.element_size()


class _ReadTracker(TorchDispatchMode):
    """Notes the bytes that are gathered from each storage, and which storages other ops read."""

    def __init__(self) -> None:
        super().__init__()
        self.gathered: Counter[int] = Counter()
        self.whole: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = tensors((args, kwargs))
        if func.overloadpacket in _GATHERS:
            self.gathered[_storage(operands.pop(0))] += result.nbytes
        if not func.is_view:
            self.whole.update(map(_storage, operands))
        return result
