"""The one table of the ways to reach memory, or the device, without passing the dispatcher."""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from enum import Enum, auto
from types import ModuleType
from typing import Any

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.engine import Exposure, Recorder
from ruda_fusion.engine.imports import ImportWatcher


class Remedy(Enum):
    # Compute its tensor arguments first.
    READS = auto()
    # Also run what reads them.
    WRITES = auto()
    # Also defer nothing on their memory from then on: to the end of the context, or for good.
    HANDS_OUT = auto()
    SHARES = auto()
    # It depends on what ran before, so everything runs first.
    ORDERS = auto()
    # It calls ops and touches their results, so nothing is recorded until it returns.
    PAUSES = auto()
    # It starts a thread that `threading` will not list, or may find an op that is new.
    SPAWNS = auto()
    DEFINES = auto()
    # Its C++ looks at each gradient as soon as that is ready, so that is when it is computed.
    REDUCES = auto()
    # The first tensor is about to take the data of the second, which only a dry run minds.
    REPLACES = auto()


_CONVERSIONS = "item __bool__ __int__ __index__ __float__ __complex__"
_SPARSE = " ".join(
    f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
)
# A pending matmul or convolution runs under the settings that it was recorded under.
_LIBRARY_SETTINGS = (
    "_set_cudnn_enabled _set_cudnn_allow_tf32 _set_cudnn_benchmark _set_cudnn_deterministic "
    "_set_cublas_allow_tf32 _set_cublas_allow_fp16_accumulation _set_blas_preferred_backend "
    "_set_cublas_allow_bf16_reduced_precision_reduction _set_float32_matmul_precision "
    "_set_cublas_allow_fp16_reduced_precision_reduction _set_fp32_precision_setter "
    "_set_deterministic_algorithms _set_mkldnn_enabled"
)

# "module" or "module:class", and its attributes. Those that this version lacks are skipped.
TABLE: list[tuple[Remedy, str, str]] = [
    (Remedy.READS, "torch:Tensor", f"{_CONVERSIONS} tolist __format__ tensor_split"),
    (Remedy.READS, "torch", "tensor_split ctc_loss _pad_packed_sequence"),
    (Remedy.READS, "torch._VF", "_pad_packed_sequence"),
    (Remedy.WRITES, "torch:Tensor", "apply_ map_ map2_ record_stream is_shared"),
    (Remedy.READS, "torch", "choose_qparams_optimized _rowwise_prune"),
    (Remedy.WRITES, "torch", "_saturate_weight_to_fp16"),
    (Remedy.WRITES, "torch._C", "_is_alias_of"),
    (Remedy.WRITES, "torch:Tensor", "numpy"),  # PyTorch marks the storage as not resizable
    (Remedy.HANDS_OUT, "torch:Tensor", "data_ptr const_data_ptr untyped_storage"),
    (Remedy.SHARES, "torch:Tensor", "__dlpack__ __cuda_array_interface__"),
    (Remedy.SHARES, "torch._C", "_to_dlpack _to_dlpack_versioned"),
    (Remedy.ORDERS, "torch", "set_flush_denormal"),
    (Remedy.ORDERS, "torch._C", _LIBRARY_SETTINGS),
    (Remedy.ORDERS, "torch.backends:ContextProp", "__set__"),
    (Remedy.ORDERS, "torch._C:_DisableTorchDispatch", "__enter__"),
    (Remedy.ORDERS, "torch.utils._python_dispatch", "_pop_mode"),
    (Remedy.ORDERS, "torch:UntypedStorage", "resize_ share_memory_"),
    (Remedy.ORDERS, "torch.autograd.profiler:profile", "_start_trace __exit__"),
    (Remedy.ORDERS, "torch.accelerator", "synchronize"),
    (Remedy.ORDERS, "torch._C", "_cuda_synchronize"),
    (Remedy.ORDERS, "torch.cuda:Stream", "synchronize query wait_event wait_stream record_event"),
    (Remedy.ORDERS, "torch.cuda:Event", "record wait"),
    (Remedy.ORDERS, "torch.cuda:CUDAGraph", "capture_begin capture_end replay"),
    (Remedy.ORDERS, "threading:Thread", "start"),
    (Remedy.SPAWNS, "_thread", "start_new_thread"),
    (Remedy.DEFINES, "torch._ops:_OpNamespace", "__getattr__"),
    (Remedy.ORDERS, "multiprocessing.queues:Queue", "put"),
    (Remedy.PAUSES, "torch:Tensor", "__deepcopy__ __reduce_ex__ __repr__"),
    (Remedy.PAUSES, "torch", _SPARSE),
    (Remedy.PAUSES, "torch", "max_pool1d"),  # a composite op with a CPU kernel inside
    (Remedy.PAUSES, "torch.serialization", "_save _legacy_save _load _legacy_load"),
    (Remedy.ORDERS, "torch.serialization", "_open_zipfile_writer"),
    (Remedy.PAUSES, "safetensors.torch", "_flatten _flatten_as_ptr"),
    (Remedy.PAUSES, "torch.jit", "trace trace_module save load freeze"),
    (Remedy.PAUSES, "torch.jit:RecursiveScriptModule", "save save_to_buffer"),
    (Remedy.PAUSES, "torch._C:ScriptFunction", "__call__"),
    (Remedy.PAUSES, "torch._C:ScriptMethod", "__call__"),
    (Remedy.PAUSES, "torch.quasirandom:SobolEngine", "__init__ draw fast_forward"),
    (Remedy.PAUSES, "torch.nn.parallel:DistributedDataParallel", "__init__"),
    (Remedy.REDUCES, "torch.nn.parallel:DistributedDataParallel", "forward"),
    (Remedy.REPLACES, "torch", "_has_compatible_shallow_copy_type"),
    (Remedy.PAUSES, "torch._inductor.output_code:CompiledFxGraph", "__call__"),
]


_SETTINGS = frozenset(_LIBRARY_SETTINGS.split())
_EXPOSURES = {Remedy.HANDS_OUT: Exposure.ADDRESSED, Remedy.SHARES: Exposure.SHARED}


class _Pauses(threading.local):
    """An address that is asked for in a pause, as by saving a checkpoint, is not kept."""

    depth = 0


_pauses = _Pauses()


class Barriers:
    """Wrappers stay, and cost a test while no context is open.

    Only those of built-in functions come and go: TorchScript and `torch.compile` know such
    functions by their identity. Those of the settings stay, since each adds to a context's cost.
    """

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._imports: ImportWatcher | None = None
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each module: its names, and the built-in functions among them, bare and wrapped.
        self._builtins: dict[ModuleType, tuple[dict[str, Any], ...]] = {}

    def open(self, recorder: Recorder) -> None:
        self.recorder = recorder
        if self._imports is None:
            modules = [path.partition(":")[0] for _, path, _ in TABLE]
            self._imports = ImportWatcher(modules, self._install)
        for names, _, wrappers in self._builtins.values():
            names |= wrappers

    def close(self) -> None:
        self.recorder = None
        for names, originals, _ in self._builtins.values():
            names |= originals

    def _install(self, module: ModuleType, imported_as: str) -> None:
        for remedy, path, names in TABLE:
            module_name, _, member = path.partition(":")
            if module_name == imported_as:
                owner = getattr(module, member, None) if member else module
                for name in filter(functools.partial(hasattr, owner), names.split()):
                    self._guard(remedy, owner, name)

    def _guard(self, remedy: Remedy, owner: Any, name: str) -> None:
        original = getattr(owner, name)
        if isinstance(original, property):
            setattr(owner, name, property(self._wrap(remedy, name, original.fget)))
            return
        wrapper = self._wrap(remedy, name, original)
        if not inspect.ismodule(owner) or not inspect.isbuiltin(original) or name in _SETTINGS:
            setattr(owner, name, wrapper)
            return
        places = [(owner, name)]
        if remedy is Remedy.SHARES:
            # Libraries import these by name, and a missed export is silently wrong.
            modules = [
                module for module in list(sys.modules.values()) if type(module) is ModuleType
            ]
            places = [
                (m, key) for m in modules for key, v in list(vars(m).items()) if v is original
            ]
        for module, key in places:
            setattr(module, key, wrapper)
            _, originals, wrappers = self._builtins.setdefault(module, (vars(module), {}, {}))
            originals[key], wrappers[key] = original, wrapper

    def _wrap(self, remedy: Remedy, name: str, original: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def barrier(*args: Any, **kwargs: Any) -> Any:
            recorder = self.recorder
            if recorder is None:
                return original(*args, **kwargs)
            if remedy is Remedy.REDUCES:
                self._watch_gradients(args[0])
            return _pass(recorder, remedy, name, original, args, kwargs)

        return barrier

    def _watch_gradients(self, module: Any) -> None:
        def compute(parameter: Any) -> None:
            if self.recorder:
                self.recorder.everything("a gradient is reduced")

        if module not in self._watched:
            self._watched.add(module)
            for parameter in module.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(compute)


def _pass(
    recorder: Recorder, remedy: Remedy, name: str, original: Any, args: Any, kwargs: Any
) -> Any:
    if dispatcher.modes_beneath():
        for onlooker in dispatcher.onlookers():
            onlooker.passes(remedy, name, tensors_in([*args, *kwargs.values()]))
        if mode := dispatcher.own_mode():
            recorder, original = mode.at_barrier(remedy, original) or (recorder, original)
    if remedy in (Remedy.ORDERS, Remedy.PAUSES, Remedy.SPAWNS):
        recorder.everything(name)
    if remedy in (Remedy.ORDERS, Remedy.DEFINES, Remedy.SPAWNS, Remedy.REDUCES):
        recorder.look_around(unlisted_thread=remedy is Remedy.SPAWNS)
    elif remedy is Remedy.PAUSES:
        mode = recorder.swap_mode(recorder.make_mode(None, []))
        _pauses.depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            _pauses.depth -= 1
            recorder.swap_mode(mode)
    elif remedy is not Remedy.REPLACES:
        briefly = _pauses.depth and remedy is Remedy.HANDS_OUT
        exposure = Exposure.NONE if briefly else _EXPOSURES.get(remedy, Exposure.NONE)
        tensors = tensors_in([*args, *kwargs.values()])
        recorder.compute(name, tensors, remedy is not Remedy.READS, exposure)
    return original(*args, **kwargs)


dispatcher.hide_from_torch_compile(_pass)
