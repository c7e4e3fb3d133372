"""Inference for a `_foreach_` call, which infers each item as a call of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from ruda_fusion.lowering.array import require
from ruda_fusion.lowering.table import Overload
from ruda_fusion.trace.call import OpCall, TensorKey
from ruda_fusion.trace.ops import Number, Op, OpSignature, ScalarArg

# A longer list runs eagerly, since each item is compiled. An AdamW step takes about 20 ms a tensor
# to compile, before any kernel is built.
MAX_ITEMS = 1024


def infer_items(
    infer: Callable[[OpCall, Sequence[Number]], Op],
    overload: Overload,
    op_call: OpCall,
    signature: OpSignature,
    scalars: Sequence[Number],
) -> list[Op]:
    """The `Op` of each item. `signature` is the whole call's. Equal items are inferred once."""
    # A scalar with a type was read from a 0-dim tensor on the host.
    require(
        not any(getattr(a, "dtype", None) for a in _scalars(signature.args)), "copy between devices"
    )
    keywords = _scalars([value for _, value in signature.kwargs])
    known: dict[tuple[Any, ...], Op] = {}
    items = overload.items(op_call.args)
    require(signature.options.backend or len(items) <= MAX_ITEMS, "many tensors")
    for keys, args in zip(items, overload.items(signature.args), strict=True):
        if keys not in known:
            own = [scalars[arg.position] for arg in (*_scalars(args), *keywords)]
            known[keys] = infer(op_call._replace(args=keys), own)
    require(not any(op.checks for op in known.values()), "an operand must be checked")
    if signature.features.has_foreach_kernels:
        require(_are_uniform(overload, known), "the tensors differ in type or layout")
    return [known[keys] for keys in items]


def _scalars(args: Sequence[Any]) -> list[ScalarArg]:
    leaves = (leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else [arg]))
    return [leaf for leaf in leaves if isinstance(leaf, ScalarArg)]


def _are_uniform(overload: Overload, items: dict[tuple[Any, ...], Op]) -> bool:
    """Whether the multi-tensor kernel would treat the items together as it treats each alone.

    One odd item sends the whole call through the ordinary ops, which differ in rounding, strides
    and version counters. Inferring each item alone cannot show that.
    """
    first = next(iter(items.values()))
    if first.name == "_foreach_copy_":
        return True
    types: set[Any] = set()
    for keys, op in items.items():
        tensors = [keys[at] for at in overload.lists.values() if isinstance(keys[at], TensorKey)]
        if len({_dense_order(key) for key in tensors}) > 1 or _dense_order(tensors[0]) is None:
            return False
        types.update(key.dtype for key in tensors)
        # With a list of scalars, one item may be promoted and the others not.
        promoted = [r.dtype for r in op.results] != [r.dtype for r in first.results]
        if promoted and len(tensors) < len(overload.lists):
            return False
    return len(types) == 1


def _dense_order(key: TensorKey) -> tuple[Any, ...] | None:
    """A tensor's shape and the strides that matter, or None if it has gaps or overlaps."""
    strides = [
        stride if size > 1 else 0 for size, stride in zip(key.shape, key.strides, strict=True)
    ]
    reach = 1
    for stride, size in sorted(zip(key.strides, key.shape, strict=True)):
        if size > 1 and stride != reach:
            return None
        reach *= size
    return key.shape, *strides
