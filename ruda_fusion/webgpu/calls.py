"""Turns a call on the device into an op for the compiler, or finds that it must run on the CPU."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import CpuDevice
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import SplitCall
from ruda_fusion.ir.target import Target
from ruda_fusion.lowering.array import Unfusible, require
from ruda_fusion.lowering.inference import OpInferrer, infer_generated
from ruda_fusion.lowering.table import overload_of
from ruda_fusion.replay.recording.graph import HOST, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import hint_of
from ruda_fusion.tensors.inference import is_shaped_by_data
from ruda_fusion.tensors.traces import CallForm, is_shaped_by_floats
from ruda_fusion.trace.call import HostScalar, TensorKey, scalar_range
from ruda_fusion.trace.ops import Number, Op, Switches
from ruda_fusion.trace.options import Options

# The device has no eager kernels, so its numbers follow the CPU's wherever a GPU can.
FEATURES = replace(
    CpuDevice.features,
    has_libraries=False,
    checks_operands_at_once=False,
    scatters_use_atomics=True,
    accumulates_in_float64=False,
    pow_always_rounds_exponent=True,
    # The CPU's own results depend on its vectors here, so there is nothing to follow.
    remainder_needs_finite_quotient=False,
    half_logit_depends_on_layout=False,
    half_arange_rounds_per_vector=False,
)
MAX_CALLS = 2**14
# Under a named backend, no rule refuses an op for the sake of speed.
_OPTIONS = Options(backend="wgsl")
# The ops that may add floats with atomics, in an order that varies.
_ATOMIC = re.compile(
    r"(index|scatter)_(add|reduce)_?|_?index_put.*|put_?|(embedding_dense|grid_sampler_2d)_backward"
    r"|_?upsample_\w+_backward"
)


class DeviceOp(NamedTuple):
    """A call as the compiler takes it. One that writes no element has no op."""

    op: Op | None
    scalars: tuple[Number, ...] = ()
    # Where the call's floats are among the scalars. It is None if they are compiled in.
    float_places: tuple[int, ...] | None = ()
    # Whether it takes a key for its random numbers, as two more scalars.
    draws: bool = False


def is_known(func: Any) -> bool:
    overload = overload_of(func, has_libraries=False)
    return overload is not None and not overload.rule.library and not is_shaped_by_data(func)


class DeviceOps:
    """Infers calls for one target, and remembers the answers."""

    def __init__(self, target: Target) -> None:
        self._target, self._inferrer = target, OpInferrer(lambda signature: target)
        self._known: Lru[Any, DeviceOp] = Lru(MAX_CALLS)

    def takes(self, step: RecordedOp) -> bool:
        """Whether kernels can run the call. It may come before its results are known."""
        if step.named("generator") is not None:
            return False
        if torch.are_deterministic_algorithms_enabled() and _ATOMIC.fullmatch(step.name):
            return False
        # An atomic can add to two words, but not swap them.
        is_long = "_reduce" in step.name and step.operands[0].layout.dtype is torch.int64
        if is_long and step.named("reduce") not in ("sum", "mean"):
            return False
        makes_tensors = any(not own.alias_info for own in dispatcher.schema_of(step.func).returns)
        if makes_tensors and not step.results:
            return True
        try:
            self._infer(step.with_numbers(hint_of), torch.get_default_dtype())
        except Unfusible:
            return False
        return True

    def of(
        self, form: CallForm, integers: tuple[int, ...], floats: Sequence[float], dtype: torch.dtype
    ) -> DeviceOp:
        """The op for a call that `takes` has accepted. `dtype` is the default type."""
        key: tuple[Any, ...] = form, integers, dtype, *map(scalar_range, floats)
        if (found := self._known.get(key)) and found.float_places is None:
            found = self._known.get(key := (*key, repr(floats)))
        if found is None:
            with dispatcher.BelowDispatch():
                found = self._known[key] = self._infer(form.filled(integers, floats), dtype)
        return found

    def _infer(self, step: RecordedOp, default_dtype: torch.dtype) -> DeviceOp:
        outputs = (*step.made, *(step.operands[at] for at in step.written))
        if not any(ref.layout.span for ref in outputs):
            return DeviceOp(None)
        overload = overload_of(step.func, has_libraries=False)
        assert overload is not None
        leaves: list[Any] = []

        def on_host(arg: Any) -> Any:
            leaves.append(arg)
            if type(arg) is TensorRef:
                return TensorKey(*arg.layout, HOST)
            return HOST if type(arg) is torch.device else arg

        call = SplitCall(step.func, *step.mapped(on_host), overload.roles, _OPTIONS)
        assert call.op_call is not None
        op_call = call.op_call._replace(
            features=FEATURES, switches=Switches(), default_dtype=default_dtype
        )
        results = tuple(ref.layout for ref in step.made)
        if overload.rule.is_generated:
            undefined = tuple(at for at, ref in enumerate(step.results) if ref is None)
            op = infer_generated(
                op_call, call.scalars, results, step.written, undefined, self._target
            )
        else:
            # The device's tensors have their strides already, and kernels can write any.
            op = self._inferrer(op_call, call.scalars)
            require([own.shape for own in op.results] == [own.shape for own in results])
            op = replace(op, results=results)
        places = tuple(at for at, own in enumerate(call.scalars) if type(own) is float)
        kinds = list(map(type, leaves))
        are_scalars = len(places) == kinds.count(float) and HostScalar not in kinds
        can_change = are_scalars and not is_shaped_by_floats(step.func)
        return DeviceOp(op, tuple(call.scalars), places if can_change else None, step.is_random)
