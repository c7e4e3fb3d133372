"""The device's module, which is to it what `torch.cuda` is to CUDA, and its registration."""

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.devices import DEVICES
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.kernels import DeviceKernels
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.replays import LazyDevice, RuntimeGenerator
from ruda_fusion.tensors.runtime import Runtime


class DeviceModule(ModuleType):
    """`torch.NAME`. There is only one device, so each function ignores its `device`."""

    # Activation checkpointing saves the generator's state only if this is set.
    _initialized = True

    def __init__(self, name: str, runtime: Runtime) -> None:
        """Register a device of this name with PyTorch. A process can do that once."""
        super().__init__(f"torch.{name}")
        internals.register_device(name, self, lambda nbytes: self._kernels.new_storage(nbytes))
        self._recorder = LazyDevice.recorder = DeviceRecorder(torch.device(name, 0), runtime)
        self._kernels = DeviceKernels(self._recorder)
        self._kernels.register()
        DEVICES[name] = LazyDevice
        self.manual_seed(torch.initial_seed())

    def replace_runtime(self, runtime: Runtime) -> None:
        """Go on with another runtime. The older tensors raise when they are read."""
        with self._sealed():
            self._recorder.runtime = runtime
            self._recorder.op_count = 0
            self._recorder.cpu_ops.clear()
            self._kernels.calls.forget()
            self.manual_seed(self._seed)

    @contextlib.contextmanager
    def _sealed(self) -> Iterator[Runtime]:
        """The runtime, for a call that comes after every op so far."""
        with self._recorder.lock:
            self._recorder.seal()
            yield self._recorder.runtime

    def synchronize(self, device: Any = None) -> None:
        """Wait until every op so far has run."""
        with self._sealed() as runtime:
            runtime.synchronize()

    def stats(self) -> SimpleNamespace:
        """Counts since the runtime was started. It waits for all work."""
        with self._sealed() as runtime:
            ops, cpu_ops = self._recorder.op_count, self._recorder.cpu_ops.copy()
            return SimpleNamespace(ops=ops, cpu_ops=cpu_ops, **runtime.counts())

    def memory_allocated(self, device: Any = None) -> int:
        """The bytes of the tensors that are alive."""
        return self.stats().memory_allocated

    def empty_cache(self) -> None:
        """Free the memory of dead tensors now, for other programs to use."""
        with self._sealed() as runtime:
            runtime.empty_cache()

    def close(self) -> None:
        """Free all memory. The tensors on the device raise when they are read."""
        with self._sealed() as runtime:
            runtime.close()

    def get_device_name(self, device: Any = None) -> str:
        return self._recorder.runtime.name

    def manual_seed(self, seed: int) -> None:
        if not -(2**63) <= (seed := int(seed)) < 2**64:
            raise ValueError(f"the seed {seed} needs more than 64 bits")
        with self._recorder.lock:
            had_ops, self._seed = self._recorder.seal(), seed % 2**64
            self._recorder.runtime.seed(self._seed)
            # `torch.manual_seed` must go on working for a program that is done with the device.
            if had_ops:
                self._recorder.runtime.submit()

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return self._seed

    def get_rng_state(self, device: Any = None) -> Tensor:
        return RuntimeGenerator(self._recorder).get_state()

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        RuntimeGenerator(self._recorder).set_state(new_state)

    # PyTorch asks every device's module for the rest.

    def is_available(self) -> bool:
        return True

    is_initialized = is_bf16_supported = is_available

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        pass

    def device(self, device: Any) -> Any:
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self) -> bool:
        return os.getpid() != self._recorder.process
