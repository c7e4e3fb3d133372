"""Every use that the recorder makes of the private API of PyTorch's dispatcher."""

import functools
import re
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_INCLUDED = DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
_AUTOCAST = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
# A handler runs with these off. Kernels that conjugate or negate a view inside need them on.
_LAZY_VIEWS = functools.reduce(
    DispatchKeySet.__or__,
    map(DispatchKeySet, (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)),
)
_ABOVE = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(DispatchKey.Python)
_OWN_KERNELS = (
    "CPU",
    "CUDA",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)

without_torch_function = _C.DisableTorchFunction
modes_beneath = _C._len_torch_dispatch_stack


def bare() -> Any:
    """A guard under which ops reach their kernels: no mode, autograd or autocast sees them."""
    return _C._ForceDispatchKeyGuard(_INCLUDED, _ABOVE)


def as_in_eager(counting_writes: bool = False) -> Any:
    """For a handler: a guard under which an op's kernel behaves as it would without a mode.

    Autograd leaves it to the kernel of an op that returns nothing to count its writes.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEWS
    if counting_writes:
        excluded = excluded.remove(DispatchKey.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def as_its_caller(func: Any) -> Any:
    """As `as_in_eager`, for an op made of other ops. They get what the op itself did not."""
    with _C._RestorePythonTLSSnapshot():
        at_entry = _C._dispatch_tls_local_exclude_set()
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEWS
    for key in _inherited_keys(func):
        if not at_entry.has(key):
            excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


@functools.cache
def _inherited_keys(func: Any) -> list[DispatchKey]:
    keys = [*_AUTOCAST.values(), *[DispatchKey.ADInplaceOrView] * is_composite(func)]
    return [key for key in keys if not _has_kernel(func, key)]


def _has_kernel(func: Any, key: DispatchKey) -> bool:
    return _C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(key)


def is_composite(func: Any) -> bool:
    """Whether it is defined only by other ops. Those reach a mode whole when autograd is off."""
    name = func.name()
    if not _C._dispatch_has_kernel(name):
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return has("CompositeImplicitAutograd") and not any(map(has, _OWN_KERNELS))


def all_ops() -> set[str]:
    return set(_C._dispatch_get_all_op_names())


def composite_ops() -> set[str]:
    """The names of all the ops that `is_composite` accepts."""
    having = _C._dispatch_get_registrations_for_dispatch_key
    return set(having("CompositeImplicitAutograd")).difference(*map(having, _OWN_KERNELS))


def decompose(mode: TorchDispatchMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Through the C++ kernel: `func.decompose` may pick a Python version that differs."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        with as_its_caller(func):
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        _C._pop_torch_dispatch_stack(None)


class Storing(Enum):
    """How a tensor keeps its elements."""

    PLAIN = "plain"
    # In one storage, but not as they read: negated, conjugated or quantized.
    ENCODED = "encoded"
    # In tensors of its own, or in ways unknown: sparse, nested, wrapped by a subclass.
    HIDDEN = "hidden"


_storing: dict[int, Storing] = {}


def storing(tensor: torch.Tensor) -> Storing:
    keys = _C._dispatch_keys(tensor)
    found = _storing.get(keys.raw_repr())
    if found is None:
        names = re.findall(r"\w+", str(keys))[1:]
        unusual = [
            n for n in names if not re.fullmatch(r"CPU|CUDA|MPS|XPU|Meta|ADInplace.*|Auto.*", n)
        ]
        encoded = all(re.fullmatch("Negative|Conjugate|Quantized.*", name) for name in unusual)
        found = Storing.PLAIN if not unusual else Storing.ENCODED if encoded else Storing.HIDDEN
        _storing[keys.raw_repr()] = found
    return found


class _Unobtrusive(TorchDispatchMode):
    """A mode that leaves `torch.compile` and higher-order ops working."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way of hiding a handler imports the compiler, which takes seconds."""
        return False


class Mode(_Unobtrusive):
    """A recorder's. A thread has one at most."""

    def at_barrier(self, remedy: Any, original: Any) -> tuple[Any, Callable[..., Any]] | None:
        """Another recorder for the barrier to tell, and what it is to call then."""
        return None


def own_mode() -> Mode | None:
    """`swap_mode` keeps it at the bottom."""
    mode = _C._get_dispatch_stack_at(0) if modes_beneath() else None
    return mode if isinstance(mode, Mode) else None


class Onlooker(_Unobtrusive):
    """A mode that is also told of the calls that go around the dispatcher."""

    def passes(self, remedy: Any, name: str, tensors: list[torch.Tensor]) -> None:
        raise NotImplementedError

    def __enter__(self) -> Any:
        """PyTorch's own way in and out passes a barrier."""
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _C._pop_torch_dispatch_stack(None)


def onlookers() -> list[Onlooker]:
    modes = map(_C._get_dispatch_stack_at, range(modes_beneath()))
    return [mode for mode in modes if isinstance(mode, Onlooker)]


def hide_from_torch_compile(function: Callable[..., Any]) -> None:
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def swap_mode(new: Mode | None) -> Mode | None:
    """Replace this thread's mode. It goes beneath the user's own, so that they see every op."""
    stack = [_C._pop_torch_dispatch_stack(None) for _ in range(modes_beneath())]
    old = next((mode for mode in stack if isinstance(mode, Mode)), None)
    others = [mode for mode in reversed(stack) if mode is not old]
    for mode in others if new is None else [new, *others]:
        _C._push_on_torch_dispatch_stack(mode)
    return old
