"""What PyTorch's own kernels do on a device, as far as a lowering rule must follow them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DeviceFeatures:
    """The habits of one device's eager kernels. Lowering asks these, and never a device's name.

    PyTorch implements most ops once for each device, and the versions round differently. A rule
    that must give eager's numbers asks here which version to follow. "Half" is fp16 or bf16.
    """

    # Errors and dispatch.

    # Whether a bad index or an integer division by zero raises at the op's own line.
    checks_operands_at_once: bool
    # Whether `_foreach_` ops have multi-tensor kernels, some with formulas of their own.
    # Otherwise they call the ordinary op on each tensor of the list.
    has_foreach_kernels: bool
    # Whether it has eager kernels at all, for matmuls, sorting, random numbers and their like.
    has_libraries: bool = True

    # Arithmetic.

    # Whether a scalar operand of `add` or `sub`, or the first of `mul` or `div`, is rounded to the
    # result's type. Otherwise a half op reads the scalar in fp32.
    rounds_scalar_operands: bool
    # Whether a half `mul` or `div` reads a second operand of one repeated element as a scalar,
    # and so does not round that operand to the result's type.
    reads_uniform_factor_as_scalar: bool
    # Whether `x / scalar` is computed as `x * (1 / scalar)`.
    divides_by_reciprocal: bool
    # Whether `addcmul` and `addcdiv` multiply `a` by their scalar first. Otherwise they start from
    # `a * b` or `a / b`, which overflows at other arguments.
    addcmul_scales_first: bool
    # Whether a remainder is NaN if its quotient overflows, though only in whole vectors.
    remainder_needs_finite_quotient: bool
    # Whether fp16 `pow` uses the general routine even for exponents such as 3 and 0.5.
    # Otherwise those are products and square roots, as they are in other types.
    float16_pow_is_general: bool
    # Whether fp32 `pow` rounds a scalar exponent to fp32 in every version of torch.
    pow_always_rounds_exponent: bool
    # Whether `sqrt` is always correctly rounded, as a generated kernel's is.
    sqrt_is_correctly_rounded: bool
    # Whether `lerp` at weights from 0.5 on computes `end - (end - start) * (1 - weight)`.
    # Otherwise it adds `(end - start) * (weight - 1)`, which can give a zero of the other sign.
    lerp_subtracts_from_end: bool
    # Whether the negative of a complex number is `0 - z`, at least in whole vectors. A part that is
    # zero then becomes +0.
    complex_neg_subtracts_from_zero: bool
    # Whether `abs` of a complex64 is correctly rounded, unless it is close to underflowing.
    complex_abs_is_correctly_rounded: bool = False
    # Whether it is instead `sqrt(fma(a, a, b * b))` for the larger part `a` and the smaller `b`,
    # scaled by a power of two so that nothing overflows.
    complex_abs_is_scaled_fma: bool = False
    # Whether `clamp` between scalars returns a zero that equals its bound with its sign unchanged.
    clamp_keeps_sign_of_zero: bool
    # Whether `threshold` and its gradient round their scalars to the tensor's type.
    threshold_rounds_scalars: bool
    # Whether the gradient of `hardswish` at a NaN is NaN, at least in whole vectors. Otherwise it
    # is the incoming gradient.
    hardswish_backward_keeps_nan: bool
    # Whether half `logit` and its gradient apply `eps` in a way that depends on the layout.
    half_logit_depends_on_layout: bool
    # Whether half `arange` rounds the start of each SIMD vector, and then the steps from it.
    half_arange_rounds_per_vector: bool

    # Reductions.

    # Whether variances, scans and fractional `arange`s are computed in fp64 for every float type.
    accumulates_in_float64: bool
    # Whether `mean` with a half `dtype` rounds its input to that type before it sums in fp32.
    mean_rounds_input: bool
    # Whether softmax's gradient rounds `grad * y` to the tensors' type, and then computes
    # `grad * y - y * sum`. Otherwise it computes `(grad - sum) * y`.
    softmax_backward_rounds_products: bool
    # Whether `index_add` and its like use atomics, so that the order of their sums varies.
    # Generated scatters then do too.
    scatters_use_atomics: bool

    # Images.

    # Whether linear and cubic upsampling just copy the input if no size changes.
    upsampling_copies_at_same_size: bool
    # Whether linear upsampling, along an axis whose size stays, blends each element with itself.
    # Otherwise it blends in the neighbour with weight 0, and an infinite neighbour gives NaN.
    upsampling_blends_element_with_itself: bool
    # Whether `grid_sample` multiplies the zeros outside the image by their weights, so that a
    # position that is not finite gives NaN. Otherwise it skips those pixels, and gives 0.
    grid_sample_weighs_padding: bool
    # Whether the gradient of a channels-last `avg_pool2d` ignores the padding when it looks for
    # the windows that hold an element.
    avg_pool_backward_ignores_padding: bool

    # Speed.

    # Whether the library's half matmul is much slower on rows that fill no whole vectors.
    matmul_prefers_aligned_rows: bool
    # Whether the library's half convolution is faster on channels-last tensors. The library must
    # also add a bias only after rounding, in every type, since the rule then adds the bias itself.
    convolution_prefers_channels_last: bool
    # Whether `erf` would make half `gelu` and its gradient compute-bound. Their rules then use
    # the shorter formulas of `lowering/ops/gaussian.py`.
    gelu_prefers_polynomial: bool
