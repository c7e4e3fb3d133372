"""NVIDIA GPUs. Kernels are loaded and launched through the CUDA driver itself.

Triton's own launcher costs more and needs a C compiler. This way, a process that finds all of its
kernels in the disk cache never imports Triton.
"""

import ctypes
import functools
import struct
import weakref
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.devices.base import Device, KernelRefused, Work
from ruda_fusion.devices.launchers import DriverLauncher, GraphLauncher, LoadedKernel
from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.plan import Code, DeviceBinary, DeviceGraph

# Constants of the driver's interface.
_MAX_DYNAMIC_SHARED_BYTES = 8
_NON_BLOCKING = 1
# In clock cycles. The spin before a timing grows until the host can queue a whole round behind it.
_MIN_SPIN = 2**20
_MAX_SPIN = 2**26


class CudaDevice(Device):
    """One NVIDIA GPU, in its primary context, which is PyTorch's too."""

    features = DeviceFeatures(
        checks_operands_at_once=False,
        has_foreach_kernels=True,
        rounds_scalar_operands=False,
        reads_uniform_factor_as_scalar=False,
        divides_by_reciprocal=True,
        addcmul_scales_first=False,
        remainder_needs_finite_quotient=False,
        float16_pow_is_general=False,
        pow_always_rounds_exponent=True,
        sqrt_is_correctly_rounded=True,
        lerp_subtracts_from_end=True,
        complex_neg_subtracts_from_zero=False,
        complex_abs_is_scaled_fma=True,
        clamp_keeps_sign_of_zero=False,
        threshold_rounds_scalars=True,
        hardswish_backward_keeps_nan=False,
        half_logit_depends_on_layout=False,
        half_arange_rounds_per_vector=False,
        accumulates_in_float64=False,
        mean_rounds_input=True,
        softmax_backward_rounds_products=True,
        scatters_use_atomics=True,
        upsampling_copies_at_same_size=True,
        upsampling_blends_element_with_itself=False,
        grid_sample_weighs_padding=False,
        avg_pool_backward_ignores_padding=True,
        matmul_prefers_aligned_rows=True,
        convolution_prefers_channels_last=True,
        gelu_prefers_polynomial=True,
    )
    has_streams = True
    has_graphs = True
    alignment = 16

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self._loaded = weakref.WeakKeyDictionary[DeviceBinary, LoadedKernel]()

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.place)

    @property
    def timing_key(self) -> tuple[object, ...]:
        gpu = torch.cuda.get_device_properties(self.place)
        precision = torch.backends.cuda.matmul.fp32_precision
        return gpu.name, gpu.multi_processor_count, gpu.total_memory, precision

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.place.index]

    @property
    def total_bytes(self) -> float:
        return torch.cuda.get_device_properties(self.place).total_memory

    @property
    def spare_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.place)[0]

    def load(self, code: Code) -> LoadedKernel:
        if isinstance(binary := code.compiled, DeviceGraph):
            return LoadedKernel(GraphLauncher(binary.handle, **self._launching("cuGraphLaunch")))
        if not isinstance(binary, DeviceBinary):
            return super().load(code)
        if binary not in self._loaded:
            try:
                self._loaded[binary] = self._load(binary)
            except RuntimeError as error:
                raise KernelRefused(
                    f"the driver refused a kernel ({error}). If it is older than Triton's "
                    "assembler, update it, or set TRITON_PTXAS_PATH to a ptxas that is as old"
                ) from None
        return self._loaded[binary]

    def _load(self, binary: DeviceBinary) -> LoadedKernel:
        """The module is never unloaded, since a launch may still be in flight."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuModuleLoadData", ctypes.byref(module), binary.image)
        self._call("cuModuleGetFunction", ctypes.byref(function), module, binary.symbol.encode())
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        launcher = DriverLauncher(
            function.value or 0,
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            **self._launching("cuLaunchKernel"),
        )
        # The parameters lie as in a C struct. A count of zero only aligns.
        types = binary.parameters
        offsets = tuple(struct.calcsize(f"{types[:at]}0{own}") for at, own in enumerate(types))
        return LoadedKernel(launcher, types, offsets, struct.calcsize(f"{types}0P"))

    def _launching(self, name: str) -> dict[str, int]:
        """The fields with which a launcher calls this function of the driver's, in our context."""
        return {
            "launch": _address_of(name),
            "context": self._context.value or 0,
            "push_context": _address_of("cuCtxPushCurrent_v2"),
            "pop_context": _address_of("cuCtxPopCurrent_v2"),
        }

    def copy(self, target: UntypedStorage, source: UntypedStorage) -> None:
        """Queue a copy of as many bytes as the smaller storage has.

        This skips the making of two tensors, which a replay is short enough to feel.
        """
        if nbytes := min(target.nbytes(), source.nbytes()):
            arguments = target.data_ptr(), source.data_ptr(), nbytes, self.current_stream()
            self._call("cuMemcpyDtoDAsync_v2", *map(ctypes.c_void_p, arguments))

    def current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def new_stream(self) -> torch.cuda.Stream:
        """A stream that nothing else uses. PyTorch's own come round again, from a pool."""
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        return torch.cuda.ExternalStream(stream.value or 0, self.place)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @property
    def capture_query(self) -> int:
        return _address_of("cuStreamIsCapturing")

    def seconds(self, work: Work, calls: int = 10, rounds: int = 3) -> float:
        """The GPU's time for a call, which must use the current stream and must not synchronize.

        A round waits behind a spinning kernel until all of it is queued. So the host's time does
        not count, while the GPU's own gap between two kernels does.
        """
        work()
        seconds: list[float] = []
        spin = _MIN_SPIN
        with torch.cuda.device(self.place):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            while len(seconds) < rounds:
                torch.cuda._sleep(spin)
                start.record()
                for _ in range(calls):
                    work()
                end.record()
                still_spinning = not start.query()
                end.synchronize()
                if still_spinning or spin >= _MAX_SPIN:
                    seconds.append(start.elapsed_time(end) / 1e3 / calls)
                else:
                    spin *= 4
        return min(seconds)

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p:
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        _check(driver().cuDeviceGet(ctypes.byref(handle), self.place.index))
        _check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
        return context

    def _call(self, name: str, *arguments: Any) -> None:
        """Call the driver in this device's context. Another may be current, or none."""
        _check(driver().cuCtxPushCurrent_v2(self._context))
        try:
            _check(getattr(driver(), name)(*arguments))
        finally:
            driver().cuCtxPopCurrent_v2(None)


@functools.cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _address_of(name: str) -> int:
    return ctypes.cast(getattr(driver(), name), ctypes.c_void_p).value or 0


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'').decode()} ({status})")
