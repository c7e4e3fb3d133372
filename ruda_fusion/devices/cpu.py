"""The CPU. Its kernels are C functions that run on PyTorch's own threads."""

import ctypes
import functools
import sys

import torch

from ruda_fusion.devices.base import Device
from ruda_fusion.devices.launchers import LoadedKernel, ThreadLauncher
from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.ops import FRESH_BYTES
from ruda_fusion.trace.plan import Code, HostFunction

# Each parameter of a `HostFunction` takes this much of its record, whatever its type.
_FIELD_BYTES = 8


class CpuDevice(Device):
    """The host's own processor."""

    features = DeviceFeatures(
        checks_operands_at_once=True,
        has_foreach_kernels=False,
        rounds_scalar_operands=True,
        reads_uniform_factor_as_scalar=True,
        divides_by_reciprocal=False,
        addcmul_scales_first=True,
        remainder_needs_finite_quotient=True,
        float16_pow_is_general=True,
        pow_always_rounds_exponent=False,
        sqrt_is_correctly_rounded=False,
        lerp_subtracts_from_end=False,
        complex_neg_subtracts_from_zero=True,
        complex_abs_is_correctly_rounded=True,
        clamp_keeps_sign_of_zero=True,
        threshold_rounds_scalars=False,
        hardswish_backward_keeps_nan=True,
        half_logit_depends_on_layout=True,
        half_arange_rounds_per_vector=True,
        accumulates_in_float64=True,
        mean_rounds_input=False,
        softmax_backward_rounds_products=False,
        scatters_use_atomics=False,
        upsampling_copies_at_same_size=False,
        upsampling_blends_element_with_itself=True,
        grid_sample_weighs_padding=True,
        avg_pool_backward_ignores_padding=False,
        matmul_prefers_aligned_rows=False,
        convolution_prefers_channels_last=False,
        gelu_prefers_polynomial=False,
    )
    # The C library hands even blocks of this size back to the system, and faulting in small pages
    # takes as long as a short kernel does. So a buffer asks for huge pages once it can hold one.
    huge_page_bytes = 2**22

    def load(self, code: Code) -> LoadedKernel:
        if not isinstance(function := code.compiled, HostFunction):
            return super().load(code)
        _let_malloc_keep_blocks()
        record_bytes = len(function.parameters) * _FIELD_BYTES
        offsets = tuple(range(0, record_bytes, _FIELD_BYTES))
        launcher = ThreadLauncher(function.address, openmp_entry())
        return LoadedKernel(launcher, function.parameters, offsets, record_bytes)

    def synchronize(self) -> None:
        """A kernel is done when it returns."""


@functools.cache
def openmp_entry() -> int:
    """The address of PyTorch's `GOMP_parallel`, or zero if it has none.

    Its threads spin for a while after each op, so they would compete with any others.
    """
    if not torch.backends.openmp.is_available():
        return 0
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0 if function else 0


@functools.cache
def _let_malloc_keep_blocks() -> None:
    """Make glibc keep the memory of freed results for the next ones.

    It keeps only as much free memory as twice the largest block that it has had back, and faulting
    the rest in again takes longer than most kernels. The block that we free is never touched.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(FRESH_BYTES - 2**20))))
