"""The features of each device."""

import torch

from ruda_fusion.trace.features import DeviceFeatures

CPU = DeviceFeatures(
    checks_operands_at_once=True,
    has_foreach_kernels=False,
    rounds_scalar_operands=True,
    reads_uniform_factor_as_scalar=True,
    divides_by_reciprocal=False,
    float16_pow_is_general=True,
    sqrt_is_correctly_rounded=False,
    lerp_subtracts_from_end=False,
    clamp_keeps_sign_of_zero=True,
    threshold_rounds_scalars=False,
    half_logit_depends_on_layout=True,
    half_arange_rounds_per_vector=True,
    accumulates_in_float64=True,
    mean_rounds_input=False,
    softmax_backward_rounds_products=False,
    upsampling_copies_at_same_size=False,
    upsampling_blends_element_with_itself=True,
    grid_sample_weighs_padding=True,
    avg_pool_backward_ignores_padding=False,
    matmul_prefers_aligned_rows=False,
    convolution_prefers_channels_last=False,
    gelu_prefers_polynomial=False,
)

CUDA = DeviceFeatures(
    checks_operands_at_once=False,
    has_foreach_kernels=True,
    rounds_scalar_operands=False,
    reads_uniform_factor_as_scalar=False,
    divides_by_reciprocal=True,
    float16_pow_is_general=False,
    sqrt_is_correctly_rounded=True,
    lerp_subtracts_from_end=True,
    clamp_keeps_sign_of_zero=False,
    threshold_rounds_scalars=True,
    half_logit_depends_on_layout=False,
    half_arange_rounds_per_vector=False,
    accumulates_in_float64=False,
    mean_rounds_input=True,
    softmax_backward_rounds_products=True,
    upsampling_copies_at_same_size=True,
    upsampling_blends_element_with_itself=False,
    grid_sample_weighs_padding=False,
    avg_pool_backward_ignores_padding=True,
    matmul_prefers_aligned_rows=True,
    convolution_prefers_channels_last=True,
    gelu_prefers_polynomial=True,
)


def features_of(device: torch.device) -> DeviceFeatures:
    return CPU if device.type == "cpu" else CUDA
