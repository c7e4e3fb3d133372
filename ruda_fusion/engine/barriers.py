"""The one table of the ways to reach memory, or the device, that pass no operator.

`tensor.tolist()` reads memory directly, so no hook sees it. A barrier stands in front of each such
function, and first computes what the function needs. Barriers stay for good, and cost one test
while no context is open.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from enum import Enum, IntEnum, auto
from types import MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.imports import ImportWatcher


class MemoryUse(IntEnum):
    """What a function does with the memory of its tensor arguments."""

    # The tensors are computed first.
    READ = 0
    # The pending ops that read them run first too.
    WRITE = 1
    # Also, no op on that memory is deferred until the outermost context ends.
    TAKE_ADDRESS = 2
    # Also, no op on that memory is ever deferred again: another library holds on to it.
    EXPORT = 3


class BarrierAction(Enum):
    """What a barrier does for a function that has more to it than a use of memory."""

    # The function depends on what ran before it, so everything runs first.
    FLUSH_ALL = auto()
    # It calls ops and touches their results, so nothing is recorded until it returns.
    PAUSE = auto()
    # It may find an operator that has no hook yet.
    HOOK_NEW_OPS = auto()
    # Its C++ looks at each gradient as soon as that is ready, so that is when it is computed.
    FLUSH_GRADIENTS = auto()
    # Its first tensor is about to take the data of the second, which only a dry run minds.
    REPLACE_DATA = auto()


READ, WRITE, TAKE_ADDRESS, EXPORT = MemoryUse
FLUSH_ALL, PAUSE, HOOK_NEW_OPS, FLUSH_GRADIENTS, REPLACE_DATA = BarrierAction

_CONVERSIONS = "item __bool__ __int__ __index__ __float__ __complex__"
_SPARSE = " ".join(
    f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
)
# A pending matmul or convolution must run under the settings that it was recorded under.
_LIBRARY_SETTINGS = (
    "_set_cudnn_enabled _set_cudnn_allow_tf32 _set_cudnn_benchmark _set_cudnn_deterministic "
    "_set_cublas_allow_tf32 _set_cublas_allow_fp16_accumulation _set_blas_preferred_backend "
    "_set_cublas_allow_bf16_reduced_precision_reduction _set_float32_matmul_precision "
    "_set_cublas_allow_fp16_reduced_precision_reduction _set_fp32_precision_setter "
    "_set_deterministic_algorithms _set_mkldnn_enabled"
)

# The action, "module" or "module:class", and attributes. Those that a version lacks are skipped.
TABLE: list[tuple[MemoryUse | BarrierAction, str, str]] = [
    (READ, "torch:Tensor", f"{_CONVERSIONS} tolist __format__ tensor_split"),
    (READ, "torch", "tensor_split ctc_loss _pad_packed_sequence"),
    (READ, "torch", "choose_qparams_optimized _rowwise_prune"),
    (WRITE, "torch:Tensor", "apply_ map_ map2_ record_stream is_shared"),
    (WRITE, "torch", "_saturate_weight_to_fp16"),
    (WRITE, "torch._C", "_is_alias_of"),
    (WRITE, "torch:Tensor", "numpy"),  # PyTorch then marks the storage as not resizable
    (TAKE_ADDRESS, "torch:Tensor", "data_ptr const_data_ptr untyped_storage"),
    (EXPORT, "torch:Tensor", "__dlpack__ __cuda_array_interface__"),
    (EXPORT, "torch._C", "_to_dlpack _to_dlpack_versioned"),
    (FLUSH_ALL, "torch", "set_flush_denormal"),
    (FLUSH_ALL, "torch._C", _LIBRARY_SETTINGS),
    (FLUSH_ALL, "torch._C:_DisableTorchDispatch", "__enter__"),
    (FLUSH_ALL, "torch.utils._python_dispatch", "_pop_mode"),
    (FLUSH_ALL, "torch:UntypedStorage", "resize_ share_memory_"),
    (FLUSH_ALL, "torch.autograd.profiler:profile", "_start_trace __exit__"),
    (FLUSH_ALL, "torch.accelerator", "synchronize"),
    (FLUSH_ALL, "torch._C", "_cuda_synchronize"),
    (FLUSH_ALL, "torch.cuda:Stream", "synchronize query wait_event wait_stream record_event"),
    (FLUSH_ALL, "torch.cuda:Event", "record wait"),
    (FLUSH_ALL, "torch.cuda:CUDAGraph", "capture_begin capture_end replay"),
    (FLUSH_ALL, "threading:Thread", "start"),
    (FLUSH_ALL, "_thread", "start_new_thread"),
    (FLUSH_ALL, "multiprocessing.queues:Queue", "put"),
    (FLUSH_ALL, "torch.serialization", "_open_zipfile_writer"),
    (HOOK_NEW_OPS, "torch._ops:_OpNamespace", "__getattr__"),
    (PAUSE, "torch:Tensor", "__deepcopy__ __reduce_ex__ __repr__"),
    (PAUSE, "torch", _SPARSE),
    (PAUSE, "torch", "max_pool1d"),  # a composite op with a CPU kernel inside
    (PAUSE, "torch.serialization", "_save _legacy_save _load _legacy_load"),
    (PAUSE, "safetensors.torch", "_flatten _flatten_as_ptr"),
    (PAUSE, "torch.jit", "trace trace_module save load freeze"),
    (PAUSE, "torch.jit:RecursiveScriptModule", "save save_to_buffer"),
    (PAUSE, "torch._C:ScriptFunction", "__call__"),
    (PAUSE, "torch._C:ScriptMethod", "__call__"),
    (PAUSE, "torch.quasirandom:SobolEngine", "__init__ draw fast_forward"),
    (PAUSE, "torch.nn.parallel:DistributedDataParallel", "__init__"),
    (PAUSE, "torch._inductor.output_code:CompiledFxGraph", "__call__"),
    (FLUSH_GRADIENTS, "torch.nn.parallel:DistributedDataParallel", "forward"),
    (REPLACE_DATA, "torch", "_has_compatible_shallow_copy_type"),
]


class Barrier(NamedTuple):
    """One function of the table."""

    action: MemoryUse | BarrierAction
    # The class that it belongs to, if any, and its own name.
    owner: str
    name: str


class Pause:
    """A scope in which nothing is recorded, and an address that is taken is not remembered."""

    _journal = SimpleNamespace(log=None, has_handed_out_stats=False)

    @classmethod
    def call(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module, journal = binary.module, cls._journal
        try:
            module.enter(journal, -1, False, None, True, False)
            return function(*args, **kwargs)
        finally:
            module.leave(cls)


def install(engine: ModuleType) -> None:
    """Put up the barriers of the modules that are imported, now and as they come."""
    modules = [path.partition(":")[0] for _, path, _ in TABLE]
    ImportWatcher(modules, functools.partial(_install_in, engine))


def _install_in(engine: Any, module: ModuleType, imported_as: str) -> None:
    for action, path, names in TABLE:
        module_name, _, member = path.partition(":")
        if module_name != imported_as:
            continue
        owner = getattr(module, member, None) if member else module
        for name in filter(functools.partial(hasattr, owner), names.split()):
            function = getattr(owner, name)
            wrap = functools.partial(_wrap, engine, Barrier(action, member, name))
            if inspect.isbuiltin(function) or isinstance(function, MethodDescriptorType):
                dispatcher.BARRIER_FREE[function] = engine.patch_builtin(function, wrap)
            elif isinstance(function, property):
                setattr(owner, name, property(wrap(function.fget)))
            else:
                setattr(owner, name, wrap(function))


def _wrap(engine: Any, barrier: Barrier, original: Any) -> Callable[..., Any]:
    is_watching = engine.is_watching

    @functools.wraps(original)
    def behind_barrier(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return original(*args, **kwargs)
        return _pass(engine, barrier, original, args, kwargs)

    return behind_barrier


def _pass(engine: Any, barrier: Barrier, original: Any, args: Any, kwargs: Any) -> Any:
    action, name = barrier.action, barrier.name
    for mode in dispatcher.tracing_modes() if dispatcher.count_modes() else ():
        mode.at_barrier(action, name, tensors_in([*args, *kwargs.values()]))
    if isinstance(action, MemoryUse):
        engine.flush_for(name, tensors_in([*args, *kwargs.values()]), action)
    elif action in (FLUSH_ALL, PAUSE):
        engine.flush_all(name)
    elif action is FLUSH_GRADIENTS:
        _flush_at_each_gradient(args[0])
    if action in (FLUSH_ALL, HOOK_NEW_OPS, FLUSH_GRADIENTS):
        engine.hook_new_ops()
    if dry_run := engine.current_dry_run():
        return dry_run.at_barrier(barrier, original, args, kwargs)
    return Pause.call(original, args, kwargs) if action is PAUSE else original(*args, **kwargs)


_hooked_modules: weakref.WeakSet[Any] = weakref.WeakSet()


def _flush_at_each_gradient(module: Any) -> None:
    if module not in _hooked_modules:
        _hooked_modules.add(module)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(_flush_gradient)


def _flush_gradient(parameter: Any) -> None:
    binary.module.flush_all("a gradient is reduced")


dispatcher.hide_from_torch_compile(_pass)
