"""Find the layouts of a call's results, or raise the error that PyTorch would, without its data.

An op with a lowering rule has them from the compiler. Any other is tried on the meta device, and
then on the CPU if it is small, which has eager's own errors and strides.
"""

import contextlib
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.engine.calls import SplitCall, tensors_in
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.engine.memory import layout_of
from ruda_fusion.replay.recording.graph import HOST, RecordedOp, TensorRef
from ruda_fusion.tensors import attention
from ruda_fusion.tensors.traces import dense_like
from ruda_fusion.trace.call import HostScalar, TensorKey
from ruda_fusion.trace.ops import Layout, Switches
from ruda_fusion.trace.options import EAGER, Options

# A call is tried on the CPU if its tensors have at most this many bytes.
SMALL_BYTES = 2**18
# So is one of up to this size that the meta device refuses. An error comes before any work.
MAX_TRIED_BYTES = 2**28

# These ops only update their operands.
OPTIMIZERS = "_fused_adam_", "_fused_adamw_", "_fused_sgd_"

_META = torch.device("meta")
_HALF = torch.float16, torch.bfloat16
_SHAPED_BY_DATA = re.compile(
    r"(nonzero|masked_select|bincount|_unique2|unique_(dim|consecutive|dim_consecutive))\.default"
    r"|repeat_interleave\.Tensor"
)


class Returned(NamedTuple):
    """What a call comes to."""

    # For each value that it returns: a new tensor's layout, an integer or None. An op that returns
    # its own operands has nothing here.
    values: tuple[Layout | int | None, ...]
    # The operands that it would resize, as it may its `out`, by their positions.
    resized: dict[int, Layout]


def is_shaped_by_data(func: Any) -> bool:
    return bool(_SHAPED_BY_DATA.fullmatch(func.__name__))


def infer(step: RecordedOp, is_gpu: bool) -> Returned:
    """The caller is under `BelowDispatch`. `is_gpu` says whose conventions the kernels follow."""
    if step.func in attention.OPS:
        return Returned(attention.results_of(step, is_gpu), {})
    if step.name in OPTIMIZERS:
        return Returned((), {})
    values, resized = _by_lowering_rule(step) or _by_trying(step, is_gpu)
    return Returned(_with_saved_results(step, values, is_gpu), resized)


def _by_lowering_rule(step: RecordedOp) -> Returned | None:
    roles = compiler.roles_of(step.func)
    if roles is None or traits_of(step.func).kind is not OpKind.COMPUTES:
        return None

    def on_host(arg: Any) -> Any:
        if type(arg) is TensorRef:
            return TensorKey(*arg.layout, HOST)
        return HOST if type(arg) is torch.device else arg

    call = SplitCall(step.func, *step.mapped(on_host), roles, Options(backend=EAGER))
    assert call.op_call is not None
    # The switches only say what may fuse.
    op = compiler.infer_op(call.op_call._replace(switches=Switches()), call.scalars).op
    if op is None:
        return None
    values: list[Layout | None] = [*op.results]
    for at in op.undefined if values else ():
        values.insert(at, None)
    return Returned(tuple(values), {})


def _by_trying(step: RecordedOp, is_gpu: bool) -> Returned:
    nbytes = sum(ref.layout.span for ref in step.operands)
    try:
        found = _try(step, _META)
    except Exception:
        if step.is_random or nbytes > MAX_TRIED_BYTES:
            raise
        found = None
    if found is None:
        return _try_on_host(step)
    layouts = [*found.values, *found.resized.values()]
    nbytes += sum(own.span for own in layouts if type(own) is Layout)
    # A GPU accepts some types that the CPU does not.
    if nbytes <= SMALL_BYTES and not (is_gpu or step.is_random):
        return _try_on_host(step)
    return _with_channels_last(step, found) if step.name.startswith("convolution") else found


def _try_on_host(step: RecordedOp) -> Returned:
    """Ones make a valid divisor or probability, and zeros a valid index."""
    with contextlib.suppress(Exception):
        return _try(step, HOST, fill=0)
    return _try(step, HOST, fill=1)


def _try(step: RecordedOp, device: torch.device, fill: int = 0) -> Returned:
    operands: list[Tensor] = []

    def stand_in(arg: Any) -> Any:
        if type(arg) is TensorRef:
            shape, strides, dtype = arg.layout
            flat = torch.empty(arg.layout.span // dtype.itemsize, dtype=dtype, device=device)
            operands.append((flat if flat.is_meta else flat.fill_(fill)).as_strided(shape, strides))
            return operands[-1]
        if type(arg) is HostScalar:
            return torch.tensor(arg.value, dtype=arg.dtype, device=HOST)
        return device if type(arg) is torch.device else arg

    args, kwargs = step.mapped(stand_in)
    returned = step.func(*args, **kwargs)
    resized = {
        at: layout_of(operands[at])
        for at in step.written
        if operands[at].shape != step.operands[at].layout.shape
    }
    if {*map(id, tensors_in(returned))} <= {id(operands[at]) for at in step.written}:
        is_undefined = isinstance(returned, tuple) and not tensors_in(returned)
        return Returned(returned if is_undefined else (), resized)
    values = returned if isinstance(returned, tuple | list) else (returned,)
    return Returned(tuple(_dense(own) if torch.is_tensor(own) else own for own in values), resized)


def _dense(tensor: Tensor) -> Layout:
    layout = layout_of(tensor)
    is_dense = layout.span == tensor.numel() * tensor.itemsize and not layout.may_overlap_itself
    return layout if is_dense else dense_like(layout)


def _with_channels_last(step: RecordedOp, found: Returned) -> Returned:
    """Real devices carry that layout through a convolution, and the meta device does not."""
    x, weight = step.named("input").layout, step.named("weight").layout
    if len(x.shape) < 4 or not any(own.strides[1] == 1 < own.strides[-1] for own in (x, weight)):
        return found
    order = len(x.shape), 1, *range(len(x.shape) - 1, 1, -1)
    values = (
        dense_like(own._replace(strides=order))
        if type(own) is Layout and len(own.shape) == len(order)
        else own
        for own in found.values
    )
    return found._replace(values=tuple(values))


def _with_saved_results(step: RecordedOp, values: Any, is_gpu: bool) -> tuple[Any, ...]:
    """What an op returns only for its backward op differs between the CPU and a GPU."""
    if values and step.name == "log_sigmoid_forward" and is_gpu:
        return values[0], Layout((0,), (1,), values[0].dtype)
    if not values or step.name not in ("native_layer_norm", "native_batch_norm"):
        return values
    result, statistic, _ = values
    is_mixed = any(ref.layout.dtype is torch.float32 for ref in step.operands)
    dtype = torch.float32 if result.dtype in _HALF and (is_gpu or is_mixed) else result.dtype
    if step.name == "native_batch_norm":
        count = result.shape[1] if is_gpu or step.named("training") else 0
        statistic = Layout((count,), (1,), dtype)
    return result, *[statistic._replace(dtype=dtype)] * 2
