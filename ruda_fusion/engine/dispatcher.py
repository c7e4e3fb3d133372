"""Every use that the engine's Python makes of the private API of PyTorch's dispatcher."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

from ruda_fusion.engine import binary

_C: Any = torch._C


def _key_set(*keys: DispatchKey) -> DispatchKeySet:
    return functools.reduce(DispatchKeySet.__or__, map(DispatchKeySet, keys))


_ALWAYS_INCLUDED = _key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)
_AUTOCAST = DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA, _C.DispatchKey.AutocastPrivateUse1
# A mode's handler runs with these off. Kernels that conjugate or negate a view need them on.
_LAZY_VIEWS = _key_set(DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_MODES = _key_set(DispatchKey.Python, DispatchKey.PythonTLSSnapshot)
_MODES_AND_ABOVE = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(DispatchKey.Python)
_ABOVE_KERNELS = _MODES_AND_ABOVE - _LAZY_VIEWS
# An op with a kernel for one of these keys is more than the ops that it is made of.
_OWN_KERNELS = (
    "CPU",
    "CUDA",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)

without_torch_function = _C.DisableTorchFunction
count_modes = _C._len_torch_dispatch_stack
is_profiled = _C._autograd._profiler_enabled

# For each function written in C that has a barrier inside it, a copy without the barrier.
BARRIER_FREE: dict[Any, Any] = {}


def without_barrier(function: Any) -> Any:
    return BARRIER_FREE.get(function, function)


class BelowDispatch:
    """A guard under which ops reach their kernels at once, and no barrier stands.

    Neither the engine, a mode, autograd nor autocast sees them. So nothing that they touch may be
    pending.
    """

    def __enter__(self) -> None:
        self._module = binary.module
        self._was_passing = self._module and self._module.pass_through(True)
        self._functions = without_torch_function()
        self._keys = _C._ForceDispatchKeyGuard(_ALWAYS_INCLUDED, _ABOVE_KERNELS)
        self._functions.__enter__()
        self._keys.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._keys.__exit__(*exception)
        self._functions.__exit__(*exception)
        if self._module:
            self._module.pass_through(self._was_passing)


def as_in_a_kernel() -> Any:
    """A guard for use under `BelowDispatch`, under which modes work again."""
    return _C._ForceDispatchKeyGuard(_ALWAYS_INCLUDED, _ABOVE_KERNELS - _MODES)


def as_in_eager(counting_writes: bool = False) -> Any:
    """A guard for a mode's handler, under which a kernel behaves as it would without the mode.

    Autograd leaves it to the kernel of an op that returns nothing to count its writes.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEWS
    if counting_writes:
        excluded = excluded.remove(DispatchKey.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def as_its_caller(func: Any) -> Any:
    """A guard like `as_in_eager`, for an op that is made of other ops.

    Those inner ops get the autocast and the version counting that the op itself has no kernel for.
    """
    with _C._RestorePythonTLSSnapshot():
        at_entry = _C._dispatch_tls_local_exclude_set()
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEWS
    for key in _inherited_keys(func):
        if not at_entry.has(key):
            excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


@functools.cache
def _inherited_keys(func: Any) -> list[DispatchKey]:
    keys = [*_AUTOCAST, DispatchKey.ADInplaceOrView] if is_composite(func) else _AUTOCAST
    return [key for key in keys if not _has_kernel(func, key)]


def _has_kernel(func: Any, key: DispatchKey) -> bool:
    return _C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(key)


def is_operator(func: Any) -> bool:
    """Whether it is an overload of an op, and not a higher-order op such as `cond`."""
    return issubclass(type(func), torch._ops.OpOverload)


def is_operator_packet(func: Any) -> bool:
    """Whether it stands for all the overloads of an op, as `torch.ops.aten.add` does."""
    return issubclass(type(func), torch._ops.OpOverloadPacket)


def namespace_of(func: Any) -> str:
    """The namespace of an overload or a packet, such as `aten`."""
    return str(func).partition(".")[0]


def name_of(func: Any) -> str:
    """The name of an overload or a packet, such as `add`."""
    return func.__name__.partition(".")[0]


def schema_of(func: Any) -> Any:
    return func._schema


@functools.cache
def argument_names(func: Any) -> tuple[str, ...]:
    """They are kept, since PyTorch makes a schema's arguments anew each time that it is asked."""
    return tuple(argument.name for argument in func._schema.arguments)


def is_composite(func: Any) -> bool:
    """Whether the op is defined only by other ops. It reaches a mode whole when autograd is off."""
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


def is_from_an_extension(name: str) -> bool:
    """Whether an op's composite kernel is another library's C++, which may touch memory."""
    found = re.search(
        r"CompositeImplicitAutograd\S*: registered at (.*?):\d", _C._dispatch_dump(name)
    )
    return bool(found and not re.search(r"/pytorch/|\.py$|/dev/null", found[1]))


def decompose(mode: "TracingMode", func: Any, args: Any, kwargs: Any) -> Any:
    """Run a composite op's C++ kernel under the mode. `func.decompose` may pick a Python one."""
    key = DispatchKey.PrivateUse1  # our own device makes a few such ops of other parts
    if not (_has_kernel(func, key) and _C._dispatch_keys(args[0]).has(key)):
        key = DispatchKey.CompositeImplicitAutograd
    with mode, as_its_caller(func):
        return func._op_dk(key, *args, **kwargs)


def run_kernel(mode: "TracingMode", func: Any, device: str, args: Any, kwargs: Any) -> Any:
    """Run an op's kernel for this type of device under the mode, which sees the ops within it."""
    keys = DispatchKeySet(getattr(DispatchKey, _C._dispatch_key_for_device(device)))
    with mode, as_its_caller(func):
        return func.redispatch(keys, *args, **kwargs)


class TensorKind(Enum):
    """How a tensor keeps its elements."""

    PLAIN = "plain"
    # In one storage, but not as they read: negated, conjugated or quantized.
    ENCODED = "encoded"
    # In tensors of its own, or in ways unknown: sparse, nested, or wrapped by a subclass.
    HIDDEN = "hidden"


_kinds_by_keys: dict[int, TensorKind] = {}


def kind_of(tensor: torch.Tensor) -> TensorKind:
    # A recording asks this several times an op, and PyTorch's answer takes a microsecond to make.
    engine = binary.module
    bits = engine.key_bits(tensor) if engine else _C._dispatch_keys(tensor).raw_repr()
    if (kind := _kinds_by_keys.get(bits)) is None:
        names = re.findall(r"\w+", str(_C._dispatch_keys(tensor)))[1:]
        usual = r"CPU|CUDA|MPS|XPU|PrivateUse1|Meta|ADInplace.*|Auto.*"
        unusual = [name for name in names if not re.fullmatch(usual, name)]
        encoded = all(re.fullmatch("Negative|Conjugate|Quantized.*", name) for name in unusual)
        kind = TensorKind.ENCODED if encoded else TensorKind.HIDDEN
        kind = _kinds_by_keys[bits] = kind if unusual else TensorKind.PLAIN
    return kind


class TracingMode(TorchDispatchMode):
    """A dispatch mode that is also told of the calls that pass no operator.

    It leaves `torch.compile` and higher-order ops working.
    """

    supports_higher_order_operators = True
    # Whether it has followed every op so far. If not, it need not see the rest.
    is_whole = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # PyTorch's way of hiding a handler imports the compiler, which takes seconds.
        return False

    def at_barrier(self, action: Any, name: str, tensors: list[torch.Tensor]) -> None:
        raise NotImplementedError

    def at_script(self, args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """What calls the TorchScript function `args[0]` so that this mode sees all, if anything."""
        return None

    def at_context(self, options: Any) -> None:
        """A context begins, and will record nothing. `options` is None for plain PyTorch."""
        raise NotImplementedError

    # PyTorch's own way in and out passes a barrier.

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _C._pop_torch_dispatch_stack(None)


def tracing_modes() -> list[TracingMode]:
    """The tracing modes that are active in this thread."""
    modes = map(_C._get_dispatch_stack_at, range(count_modes()))
    return [mode for mode in modes if isinstance(mode, TracingMode)]


@contextlib.contextmanager
def without_tracing_mode() -> Iterator[None]:
    """Take the innermost mode away for a while, if it is a tracing mode."""
    mode = _C._get_dispatch_stack_at(count_modes() - 1) if count_modes() else None
    if not isinstance(mode, TracingMode):
        yield
        return
    _C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        _C._push_on_torch_dispatch_stack(mode)


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def hide_from_torch_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo from tracing the function, or anything that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
