"""PyTorch's own state: every switch that may change which ops a call comes to, or what they do.

A getter is found by the name of its setter, so a new switch of PyTorch's is guarded unasked. A test
fails if a setter has no getter and is not listed here as irrelevant.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import flushes_denormals
from ruda_fusion.replay import internals

_C: Any = torch._C
Getter = Callable[[], Any]

_SETTER = re.compile(r"(?!_jit|_debug|_mps|_mtia)(_?(?:\w+?_)?)set_?(\w+)")
# Setters that change nothing in what ops compute, or that change one object and no global state.
_IRRELEVANT = re.compile(
    r"_(accelerator|logging|tracer|cudnn|dispatch)_.*|_cuda_(?!set_cudnn).*|.*(warn|Warn|fake|real_).*"
    r"|_set_(conj|neg|tensor_metadata|thread_name|worker_.*|storage_.*|throw_on_.*|value_trace)"
    r"|_set_(print_stack.*|should_use_format.*|generator_metaclass|skip_next_.*|graph_exec_group)"
    r"|_set_(default_mobile.*|cached_tensors.*|meta_in_tls.*|only_lift.*|override_stale.*)"
    r"|_set_(check_sparse.*|dispatch_mode|tracing_state)|set_(vital|num_interop_threads)|_setenv"
    r"|set_autocast_(cpu|gpu|ipu|xla)_.*|.*_unset_.*|.*[rR]eset.*|.*offset.*"
)
_PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def _for_each(getter: Callable[..., Any], *arguments: Any) -> dict[str, Getter]:
    return {f"{getter.__name__}{own}": functools.partial(getter, *own) for own in arguments}


def _irregular() -> dict[str, dict[str, Getter]]:
    """By their setters: the getters that take arguments, or have another name."""
    devices = ("cpu",), ("cuda",), ("privateuseone",)
    return {
        "_set_fp32_precision_setter": _for_each(_C._get_fp32_precision_getter, *_PRECISIONS),
        # These are older views of the precisions above. Their getters raise if the two disagree.
        **{f"_set_{library}_allow_tf32": {} for library in ("cublas", "cudnn", "onednn")},
        "_set_float32_matmul_precision": {},
        "set_autocast_enabled": _for_each(torch.is_autocast_enabled, *devices),
        "set_autocast_dtype": _for_each(torch.get_autocast_dtype, *devices),
        "set_flush_denormal": {"flush_denormal": flushes_denormals},
        "_cuda_setDevice": {"current_device": _current_gpu},
        "_set_default_tensor_type": {"default_device": _C._get_default_device},
        "_set_deterministic_algorithms": {
            "deterministic_algorithms": _C._get_deterministic_algorithms,
            "warn_only": _C._get_deterministic_algorithms_warn_only,
        },
        "_set_grad_enabled": {
            "grad_enabled": torch.is_grad_enabled,
            "inference_mode": torch.is_inference_mode_enabled,
        },
        "_set_torch_function_state": {
            "torch_function_state": _C._get_torch_function_state,
            "function_modes": _C._len_torch_function_stack,
        },
    }


def _current_gpu() -> int:
    return _C._cuda_getDevice() if torch.cuda.is_initialized() else 0


def _regular(prefix: str, name: str) -> Iterator[Getter]:
    """The getters whose names match a setter's."""
    name = re.sub(r"sdp_use_(\w+)", r"\1_sdp_enabled", name)
    names = (
        f"{prefix}get_{name}",
        f"{prefix}is_{name}",
        f"_{prefix}get_{name}",
        f"is_{name}",
        f"get_{name}",
    )
    yield from (getattr(_C, own) for own in names if hasattr(_C, own))


def setters_and_getters() -> Iterator[tuple[str, dict[str, Getter] | None]]:
    """Each relevant setter's name, with its getters by name, or None if none is known."""
    irregular = _irregular()
    for setter in (name for name in dir(_C) if "set" in name):
        if setter in irregular:
            yield setter, irregular[setter]
        elif _IRRELEVANT.fullmatch(setter) or isinstance(getattr(_C, setter), type):
            continue
        elif found := _SETTER.fullmatch(setter):
            getter = next(filter(_works, _regular(*found.groups())), None)
            yield setter, getter and {found[2]: getter}


def _works(getter: Getter) -> bool:
    try:
        return bool(getter() == getter())
    except (RuntimeError, TypeError):
        return False


@functools.cache
def getters() -> dict[str, Getter]:
    return {name: own for _, found in setters_and_getters() for name, own in (found or {}).items()}


@functools.cache
def getter_ids() -> frozenset[int]:
    return frozenset(map(id, getters().values()))


def snapshot() -> list[Any]:
    """The value of each switch, in the order of `getters`."""
    return [getter() for getter in getters().values()]


def difference(before: list[Any], after: list[Any]) -> str:
    """The name of a switch in which two snapshots differ."""
    return next(
        name for name, *pair in zip(getters(), before, after, strict=True) if pair[0] != pair[1]
    )


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def function_mode_getter(position: int) -> Getter:
    return functools.partial(_C._get_function_stack_at, position)


def is_traced() -> bool:
    """Whether something must see each op: a mode, a transform, a tracer, a hook, a CUDA graph."""
    return bool(
        dispatcher.count_modes()
        or (_C._len_torch_function_stack() and not all(map(_sets_a_device, function_modes())))
        or _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _C._is_tracing()
        or torch.is_anomaly_enabled()
        or _C._autograd._top_saved_tensors_default_hooks(True) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _sets_a_device(mode: Any) -> bool:
    return type(mode) is internals.DeviceContext
