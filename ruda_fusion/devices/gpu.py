"""What NVIDIA's and AMD's GPUs have in common. PyTorch serves both as `torch.cuda`."""

import struct
import weakref

import torch

from ruda_fusion.devices.base import Device, KernelRefused, Work
from ruda_fusion.devices.launchers import Launcher, LoadedKernel
from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.plan import Code, DeviceBinary

# In clock cycles. The spin before a timing grows until the host can queue a whole round behind it.
_MIN_SPIN = 2**20
_MAX_SPIN = 2**26


class GpuDevice(Device):
    """One GPU. A subclass loads kernels through its vendor's driver."""

    features: DeviceFeatures = DeviceFeatures(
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
    alignment = 16
    # What a user can do if the driver refuses a kernel.
    _remedy: str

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

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def load(self, code: Code) -> LoadedKernel:
        if not isinstance(binary := code.compiled, DeviceBinary):
            return super().load(code)
        if binary not in self._loaded:
            try:
                launcher = self._load(binary)
            except RuntimeError as error:
                message = f"the driver refused a kernel ({error}). {self._remedy}"
                raise KernelRefused(message) from None
            # The parameters lie as in a C struct. A count of zero only aligns.
            types = binary.parameters
            offsets = tuple(struct.calcsize(f"{types[:at]}0{own}") for at, own in enumerate(types))
            record_bytes = struct.calcsize(f"{types}0P")
            self._loaded[binary] = LoadedKernel(launcher, types, offsets, record_bytes)
        return self._loaded[binary]

    def _load(self, binary: DeviceBinary) -> Launcher:
        """Give a kernel to the driver. It is never unloaded, since a launch may be in flight."""
        raise NotImplementedError

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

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
