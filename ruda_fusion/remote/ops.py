"""The ops that a server runs, and the checks that come before each.

They are the ops that a saved graph may name, and those that training and a few libraries add.
"""

import functools
import math
import re
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.errors import require
from ruda_fusion.replay.saved.extents import MAX_ELEMENTS
from ruda_fusion.replay.saved.validation import check_call
from ruda_fusion.tensors import attention, internals
from ruda_fusion.tensors.inference import OPTIMIZERS, is_shaped_by_data
from ruda_fusion.tensors.traces import dense_like

aten = torch.ops.aten

# Each checks its operands, or has a rule in `replay/saved/size_rules.py`.
_ADDED = re.compile(
    r"(embedding_dense|max_pool\dd_with_indices|adaptive_max_pool\dd|grid_sampler_2d)_backward"
    r"|(upsample_(bicubic2d|trilinear3d)|binary_cross_entropy)_backward|_index_put_impl_"
    r"|_amp_(foreach_non_finite_check_and_unscale|update_scale)_"
    r"|linalg_(cholesky_ex|inv_ex|qr|solve_triangular)|_linalg_(det|slogdet|eigh|solve_ex)"
    r"|tri[lu]_indices|(log_normal|cauchy|geometric)_|_standard_gamma|_cdist_forward"
)
WORDS = known_ops.WORDS | {"L", "U", "reduced", "complete", "r"}
_GAPS = "a result has gaps or overlaps"
_UNFIT = "the operands of attention do not fit each other"


@functools.cache
def is_listed(func: Any) -> bool:
    name = dispatcher.name_of(func)
    if func in attention.OPS or is_shaped_by_data(func) or name in OPTIMIZERS:
        return True
    # A call is checked on the meta device. cuDNN's ops have no use on ours.
    if func is known_ops.ATTENTION or not internals.runs_on_meta(func) or "cudnn" in name:
        return False
    # The time of these grows with a degree, so a few bytes could keep a device busy for days.
    if "_polynomial_" in name:
        return False
    has_out = any(argument.is_out for argument in dispatcher.schema_of(func).arguments)
    return known_ops.is_known(func) or bool(_ADDED.fullmatch(name) and not has_out)


def check(step: RecordedOp, max_bytes: int) -> None:
    """Raise unless the call is safe to run, on operands that lie within their storages."""
    for ref in (*step.operands, *step.made):
        shape, strides, _ = ref.layout
        require(all(0 <= n < MAX_ELEMENTS for n in shape + strides), "a size is out of range")
        # An operand that is expanded takes no memory, but an op may copy it.
        if math.prod(filter(None, shape)) > max_bytes and ref.layout.span <= max_bytes:
            raise torch.OutOfMemoryError(
                f"{step.name} has a tensor of {math.prod(shape):,} elements"
            )
    for ref in step.made:
        # A gap would show whatever that memory held before.
        is_dense = ref.layout.span == math.prod(ref.layout.shape) * ref.layout.dtype.itemsize
        require(is_dense and not (ref.layout.span and ref.layout.may_overlap_itself), _GAPS)
    if step.func in attention.OPS:
        _check_attention(step)
    elif is_shaped_by_data(step.func):
        require(step.operands and not step.results, f"the shapes of {step.name} cannot be known")
    else:
        check_call(step)


def _check_attention(step: RecordedOp) -> None:
    given = [step.named(name) for name in ("query", "key", "value", "attn_bias")]
    query, key, value, mask = (own and own.layout for own in given)
    require(attention.fits(query, key, value, mask, step.named("is_causal")), _UNFIT)
    if step.func is attention.BACKWARD:
        require(step.named("grad_out").layout.shape == (*query.shape[:3], value.shape[3]), _UNFIT)


def with_safe_indices(step: RecordedOp, spare_slot: int) -> list[RecordedOp]:
    """The steps to run in place of one whose kernel may trust its indices.

    A backward op gets indices that its forward op has made or checked. So for an honest client,
    clamping them changes nothing, and unlike a check it makes no GPU wait.
    """
    if step.func is aten._index_put_impl_.default:
        return [replace(step, func=aten.index_put_.default, args=step.args[:4])]
    if step.name == "embedding_dense_backward":
        count = step.named("num_weights")
    elif pooling := re.fullmatch(r".*max_pool(\d)d.*_backward", step.name):
        count = math.prod(step.named("self").layout.shape[-int(pooling[1]) :])
    else:
        return [step]
    indices = step.named("indices")
    if 0 in indices.layout.shape:
        return [step]
    clamped = TensorRef(spare_slot, dense_like(indices.layout))
    args = tuple(clamped if arg is indices else arg for arg in step.args)
    clamp = RecordedOp(aten.clamp.default, (indices, 0, count - 1), (), (clamped,))
    return [clamp, replace(step, args=args)]
