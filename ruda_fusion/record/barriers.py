"""The one table of the ways to reach memory, or the device, without passing the dispatcher."""

import functools
import sys
import types
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from torch import UntypedStorage

from ruda_fusion.record import dispatcher
from ruda_fusion.record.calls import tensors_in
from ruda_fusion.record.dispatcher import Storing, storing
from ruda_fusion.record.recorder import Recorder
from ruda_fusion.runtime.memory import storage_of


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


_CONVERSIONS = "item __bool__ __int__ __index__ __float__ __complex__"
_SPARSE = " ".join(
    f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
)

# "module" or "module:class", and its attributes. Those that this version lacks are skipped.
TABLE: list[tuple[Remedy, str, str]] = [
    (Remedy.READS, "torch:Tensor", f"{_CONVERSIONS} tolist __repr__ __format__ tensor_split"),
    (Remedy.READS, "torch", "tensor_split ctc_loss _pad_packed_sequence"),
    (Remedy.READS, "torch._VF", "_pad_packed_sequence"),
    (Remedy.WRITES, "torch:Tensor", "apply_ map_ map2_ record_stream is_shared"),
    (Remedy.WRITES, "torch:Tensor", "numpy"),  # PyTorch marks the storage as not resizable
    (Remedy.HANDS_OUT, "torch:Tensor", "data_ptr const_data_ptr untyped_storage"),
    (Remedy.SHARES, "torch:Tensor", "__dlpack__ __cuda_array_interface__"),
    (Remedy.SHARES, "torch", "to_dlpack"),
    (Remedy.SHARES, "torch._C", "_to_dlpack _to_dlpack_versioned"),
    (Remedy.SHARES, "torch.utils.dlpack", "to_dlpack"),
    (Remedy.ORDERS, "torch", "set_flush_denormal"),
    (Remedy.ORDERS, "torch._C:_DisableTorchDispatch", "__enter__"),
    (Remedy.ORDERS, "torch.utils._python_dispatch", "_pop_mode"),
    (Remedy.ORDERS, "torch.accelerator", "synchronize"),
    (Remedy.ORDERS, "torch._C", "_cuda_synchronize"),
    (Remedy.ORDERS, "torch.cuda:Stream", "synchronize query wait_event wait_stream record_event"),
    (Remedy.ORDERS, "torch.cuda:Event", "record wait"),
    (Remedy.ORDERS, "torch.cuda:CUDAGraph", "capture_begin capture_end replay"),
    (Remedy.ORDERS, "threading:Thread", "start"),
    (Remedy.ORDERS, "multiprocessing.queues:Queue", "put"),
    (Remedy.PAUSES, "torch:Tensor", "__deepcopy__ __reduce_ex__"),
    (Remedy.PAUSES, "torch", _SPARSE),
    (Remedy.PAUSES, "torch.serialization", "_save _legacy_save _load _legacy_load"),
    (Remedy.ORDERS, "torch.serialization", "_open_zipfile_writer"),
    (Remedy.PAUSES, "safetensors.torch", "_flatten _flatten_as_ptr"),
    (Remedy.PAUSES, "torch.jit", "trace trace_module save load freeze"),
    (Remedy.PAUSES, "torch.jit:RecursiveScriptModule", "save save_to_buffer"),
    (Remedy.PAUSES, "torch._C:ScriptFunction", "__call__"),
    (Remedy.PAUSES, "torch._C:ScriptMethod", "__call__"),
    (Remedy.PAUSES, "torch.quasirandom:SobolEngine", "__init__ draw fast_forward"),
    (Remedy.PAUSES, "torch.nn.parallel:DistributedDataParallel", "__init__"),
    (Remedy.PAUSES, "torch._inductor.output_code:CompiledFxGraph", "__call__"),
]


class Barriers:
    """Wrappers stay, and cost a test while no context is open.

    Only those of built-in functions come and go: TorchScript and `torch.compile` know such
    functions by their identity.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open = False
        self._waiting = list(TABLE)
        self._builtins: list[tuple[Any, str, Any, Any]] = []

    def open(self) -> None:
        self._open = True
        self._install()
        for owner, name, _, wrapper in self._builtins:
            setattr(owner, name, wrapper)

    def close(self) -> None:
        self._open = False
        for owner, name, original, _ in self._builtins:
            setattr(owner, name, original)

    def _install(self) -> None:
        """Rows wait until the program has imported their modules."""
        for row in list(self._waiting):
            remedy, path, names = row
            module, _, member = path.partition(":")
            owner = sys.modules.get(module)
            owner = getattr(owner, member, None) if member else owner
            if owner is None:
                continue
            self._waiting.remove(row)
            for name in filter(functools.partial(hasattr, owner), names.split()):
                original = getattr(owner, name)
                if isinstance(original, property):
                    setattr(owner, name, property(self._wrap(remedy, name, original.fget)))
                    continue
                wrapper = self._wrap(remedy, name, original)
                setattr(owner, name, wrapper)
                if not member and isinstance(original, types.BuiltinFunctionType):
                    self._builtins.append((owner, name, original, wrapper))

    def _wrap(self, remedy: Remedy, name: str, original: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def barrier(*args: Any, **kwargs: Any) -> Any:
            if not self._open:
                return original(*args, **kwargs)
            self._prepare(remedy, name, [*args, *kwargs.values()])
            if remedy is not Remedy.PAUSES:
                return original(*args, **kwargs)
            with dispatcher.without_mode():
                return original(*args, **kwargs)

        return barrier

    def _prepare(self, remedy: Remedy, name: str, values: list[Any]) -> None:
        recorder = self._recorder
        if remedy in (Remedy.ORDERS, Remedy.PAUSES):
            recorder.flusher.everything(name)
            recorder.threads.forget()
            # `torch.compile` passes one of these before it first runs what it has just imported.
            self._install()
            return
        for storage in compute(recorder, name, values, for_writing=remedy is not Remedy.READS):
            if remedy is Remedy.SHARES:
                recorder.exposure.share(storage)
            elif remedy is Remedy.HANDS_OUT and dispatcher.is_recording():
                recorder.exposure.hand_out(storage)


def compute(
    recorder: Recorder, cause: str, values: list[Any], for_writing: bool
) -> list[UntypedStorage]:
    """Bring the memory of the tensors among `values` up to date, and return it."""
    with dispatcher.without_torch_function():
        tensors = tensors_in(values)
        storages = [storage_of(t) for t in tensors if storing(t) is not Storing.HIDDEN]
    if len(storages) < len(tensors):
        recorder.flusher.everything(cause)
    recorder.flusher.before(cause, storages, storages if for_writing else ())
    return storages


dispatcher.hide_from_torch_compile(Barriers._prepare)
