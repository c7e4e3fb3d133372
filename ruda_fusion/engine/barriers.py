"""The one table of the ways to reach memory, or the device, that pass no operator.

`tensor.tolist()` reads memory directly, so no hook sees it. A barrier stands in front of each such
function, and first computes what the function needs. Barriers stay for good, and cost one test
while no context is open.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from enum import Enum, IntEnum, auto
from types import GetSetDescriptorType, MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ruda_fusion.devices import DEVICES
from ruda_fusion.engine import binary, data_parallel, dispatcher, exports, extensions, memory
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


class BarrierAction(Enum):
    """What a barrier does for a function that has more to it than a use of memory."""

    # The function depends on what ran before it, so everything runs first.
    FLUSH_ALL = auto()
    # The same, for a wait for the GPU. It must not come while a thread captures a CUDA graph.
    WAIT = auto()
    # It lends its tensor's memory to another library. `exports.py` knows for how long.
    EXPORT = auto()
    # It calls ops and touches their results, so nothing is recorded until it returns.
    PAUSE = auto()
    # It may find an operator that has no hook yet.
    HOOK_NEW_OPS = auto()
    # Its C++ looks at each gradient as soon as that is ready, so that is when it is computed.
    FLUSH_GRADIENTS = auto()
    # It runs a backward pass, whose gradients may go from one stream to another.
    BACKWARD = auto()
    # Its first tensor is about to take the data of the second, which only a dry run minds.
    REPLACE_DATA = auto()


READ, WRITE, TAKE_ADDRESS = MemoryUse
FLUSH_ALL, WAIT, EXPORT, PAUSE, HOOK_NEW_OPS, FLUSH_GRADIENTS, BACKWARD, REPLACE_DATA = (
    BarrierAction
)

_CONVERSIONS = "item __bool__ __int__ __index__ __float__ __complex__"
_SPARSE = " ".join(
    f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
)
_ON_RAW_STORAGE = (
    "resize_ _resize_with_addr_ _swap_data_ptr_ _byteswap _write_file _set_from_file "
    "_share_cuda_ _share_fd_cpu_ _share_filename_cpu_"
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
    (READ, "torch", "tensor_split _pad_packed_sequence"),
    (READ, "torch", "choose_qparams_optimized _rowwise_prune"),
    (WRITE, "torch:Tensor", "apply_ map_ map2_ record_stream is_shared untyped_storage"),
    (WRITE, "torch._C:StorageBase", "is_shared _get_filename"),
    (WRITE, "torch", "_saturate_weight_to_fp16"),
    (WRITE, "torch._C", "_is_alias_of"),
    (TAKE_ADDRESS, "torch:Tensor", "data_ptr const_data_ptr"),
    (TAKE_ADDRESS, "torch._C:StorageBase", "data_ptr"),
    (TAKE_ADDRESS, "numpy:ndarray", "ctypes __array_interface__ __array_struct__"),
    (EXPORT, "torch:Tensor", "numpy"),
    (EXPORT, "torch._C", "_to_dlpack _to_dlpack_versioned"),
    (FLUSH_ALL, "torch", "set_flush_denormal"),
    (FLUSH_ALL, "torch._C", _LIBRARY_SETTINGS),
    (FLUSH_ALL, "torch._C:_DisableTorchDispatch", "__enter__"),
    (FLUSH_ALL, "torch.utils._python_dispatch", "_pop_mode"),
    (FLUSH_ALL, "torch.autograd.profiler:profile", "_start_trace __exit__"),
    # `torch.cuda` goes to the driver directly, past the hooks of cpp/stream_hooks.h.
    (WAIT, "torch._C", "_cuda_synchronize _cuda_emptyCache"),
    (WAIT, "torch._C:_CudaStreamBase", "synchronize query"),
    (WAIT, "torch._C:_CudaEventBase", "record wait synchronize"),
    (FLUSH_ALL, "threading:Thread", "start"),
    (FLUSH_ALL, "_thread", "start_new_thread"),
    (FLUSH_ALL, "multiprocessing.queues:Queue", "put"),
    (FLUSH_ALL, "torch.serialization", "_open_zipfile_writer _open_file_like"),
    (FLUSH_ALL, "safetensors", "serialize_file"),
    (HOOK_NEW_OPS, "torch._ops:_OpNamespace", "__getattr__"),
    (PAUSE, "torch:Tensor", "__deepcopy__ __reduce_ex__ __repr__"),
    (PAUSE, "torch._C:StorageBase", _ON_RAW_STORAGE),
    # These write through ops. Under `StorageBase`, a dry run would really run those.
    (PAUSE, "torch:UntypedStorage", "copy_ fill_"),
    (PAUSE, "torch.cuda:CUDAGraph", "capture_begin capture_end replay"),  # they fill in the seed
    (PAUSE, "torch", _SPARSE),
    (PAUSE, "torch", "max_pool1d"),  # a composite op with a CPU kernel inside
    (PAUSE, "torch", "ctc_loss"),  # it reads the lengths, and under a mode it calls other kernels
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
    (BACKWARD, "torch._C:_ImperativeEngine", "run_backward"),
    (REPLACE_DATA, "torch:Tensor", "data"),
]
# The names of the ops whose functions have a barrier.
IN_FRONT_OF_OPS = {name for _, path, names in TABLE if path == "torch" for name in names.split()}

# To save a checkpoint, these modules compare addresses to find tied weights, or write the memory to
# a file at once. They keep no address, so one that they take does not end fusion on that weight.
_KEEPING_NO_ADDRESS = (
    *("safetensors.torch", "huggingface_hub.serialization._torch"),
    *("transformers.modeling_utils", "accelerate.utils.modeling"),
)


# The owner of every barrier in a C++ extension.
EXTENSION = "an extension"


class Barrier(NamedTuple):
    """One function that has a barrier."""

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
            module.enter(journal, -1, False, False, None, True, False)
            with dispatcher.without_tracing_mode():
                return function(*args, **kwargs)
        finally:
            module.leave(cls)


def install(engine: ModuleType) -> None:
    """Put up the barriers of the modules that are imported, now and as they come."""
    modules = [path.partition(":")[0] for _, path, _ in TABLE]
    ImportWatcher(modules, functools.partial(_install_in, engine))
    for name, kind in DEVICES.items():
        if kind.has_streams:
            engine.hook_streams(torch.device(name))
    extensions.watch(functools.partial(_put_up_in_extension, engine))
    exports.report_to(engine)


def _install_in(engine: Any, module: ModuleType, imported_as: str) -> None:
    for action, path, names in TABLE:
        module_name, _, member = path.partition(":")
        if module_name != imported_as:
            continue
        owner = getattr(module, member, None) if member else module
        for name in filter(functools.partial(hasattr, owner), names.split()):
            _put_up(engine, owner, Barrier(action, member, name))


def _put_up(engine: Any, owner: Any, barrier: Barrier) -> None:
    function, wrap = getattr(owner, barrier.name), functools.partial(_wrap, engine, barrier)
    is_descriptor = isinstance(function, MethodDescriptorType | GetSetDescriptorType)
    if inspect.isbuiltin(function) or is_descriptor:
        original = engine.patch_builtin(function, wrap, barrier.name == "numpy")
        dispatcher.BARRIER_FREE[function] = original
    else:
        setattr(owner, barrier.name, wrap(function))


def _put_up_in_extension(engine: Any, owner: Any, name: str) -> None:
    """A function that cannot be patched keeps the error for reading a pending tensor."""
    with contextlib.suppress(RuntimeError, TypeError):
        _put_up(engine, owner, Barrier(PAUSE, EXTENSION, name))


def _wrap(engine: Any, barrier: Barrier, original: Any) -> Callable[..., Any]:
    is_watching = engine.is_watching
    if barrier.owner == "ndarray":
        return functools.partial(_pass_with_array, engine, barrier, original)
    if barrier.name == "numpy":
        original = exports.noting_arrays(original)

    @functools.wraps(original)
    def behind_barrier(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return original(*args, **kwargs)
        return _pass(engine, barrier, original, args, kwargs)

    return behind_barrier


def _pass(engine: Any, barrier: Barrier, original: Any, args: Any, kwargs: Any) -> Any:
    action, name = barrier.action, barrier.name
    if action is BACKWARD:
        is_followed = _prepare_backward(engine, args, kwargs)
        if dispatcher.count_modes() and not all(m.is_whole for m in dispatcher.tracing_modes()):
            # Under a mode, PyTorch has other formulas for some derivatives.
            with dispatcher.without_tracing_mode():
                return Pause.call(original, args, kwargs)
        return original(*args, **kwargs) if is_followed else Pause.call(original, args, kwargs)
    # Of the tensor that it splits, `tensor_split` only makes views.
    tensors = tensors_in([*args[name == "tensor_split" :], *kwargs.values()])
    if action is READ and not tensors:
        return original(*args, **kwargs)
    for mode in dispatcher.tracing_modes() if dispatcher.count_modes() else ():
        if barrier.owner == "ScriptFunction" and (call := mode.at_script(args, kwargs)):
            return call()
        mode.at_barrier(action, name, tensors)
    used = [args[0]] if barrier.owner == "StorageBase" else tensors
    if action is EXPORT or (action is TAKE_ADDRESS and _caller() in _KEEPING_NO_ADDRESS):
        engine.flush_for(name, used, WRITE)
    elif isinstance(action, MemoryUse):
        engine.flush_for(name, used, action)
    elif action in (FLUSH_ALL, WAIT, PAUSE):
        engine.flush_all(name)
    elif action is FLUSH_GRADIENTS:
        data_parallel.prepare(args[0])
    if action in (FLUSH_ALL, HOOK_NEW_OPS, FLUSH_GRADIENTS):
        engine.hook_new_ops()
    if dry_run := engine.current_dry_run():
        return dry_run.at_barrier(barrier, original, args, kwargs)
    if action is WAIT:
        return engine.call_inside_gate(functools.partial(original, *args, **kwargs))
    # An export may make a copy first, and then takes that copy's address. So does a read of a view
    # that is lazily conjugated or negated.
    resolves = action is READ and any(own.is_conj() or own.is_neg() for own in tensors)
    if action is PAUSE or (action is EXPORT and kwargs) or resolves:
        return Pause.call(original, args, kwargs)
    return original(*args, **kwargs)


def _pass_with_array(engine: Any, barrier: Barrier, original: Any, array: Any) -> Any:
    """An array's address may outlive the array, and with it the loan of a tensor's memory."""
    if array.base is not None and engine.is_watching() and (storages := _storages_under(array)):
        engine.flush_for(barrier.name, storages, barrier.action)
    return original(array)


def _storages_under(array: Any) -> list[Any]:
    """The storages whose memory a numpy array has borrowed."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.base is None:
        return []
    if isinstance(array.base, torch.Tensor):
        return [memory.storage_of(array.base)]
    # A capsule or a buffer does not tell where it is from, but the address does.
    address = dispatcher.without_barrier(np.ndarray.ctypes)(array).data
    return [own for own in exports.lent() if 0 <= address - memory.address_of(own) < own.nbytes()]


def _caller() -> Any:
    """The name of the module whose code has come to a barrier."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "torch.storage"):
        frame = frame.f_back
    return frame and frame.f_globals.get("__name__")


def _prepare_backward(engine: Any, args: Any, kwargs: Any) -> bool:
    """Returns whether the engine knows on which streams this backward pass will run."""
    engine.note_backward_pass()
    if torch.cuda.is_initialized():
        roots = list(kwargs.get("tensors") or args[1])
        if not all(isinstance(root, torch.Tensor) for root in roots):
            engine.flush_all("backward")
            return False
        engine.before_backward(roots)
    return True


dispatcher.hide_from_torch_compile(_pass)
# The code that lies between a caller and the function behind a barrier.
PASSING_ON = _pass.__code__, *filter(inspect.iscode, _wrap.__code__.co_consts)
dispatcher.hide_from_torch_compile(_pass_with_array)
