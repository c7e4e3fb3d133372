"""Odd strides and axes of one element, in the ops that move elements about."""

import math

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager


@pytest.mark.parametrize("shift", [0, 1, 4, -8])
def test_roll_by_whole_turns_has_eagers_strides(backend, device, shift):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    check_against_eager(lambda: x.roll(shift, 2).add_(0), backend)


def test_roll_beside_a_unit_axis_has_eagers_strides(backend, device):
    x = torch.randn(144, device=device).as_strided((6, 4, 6, 1), (24, 1, 4, 1))
    check_against_eager(lambda: x.roll(3, 1).add_(0), backend)


@pytest.mark.parametrize("size", [(4, 4), (8, 4)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_interpolation_spreads_infinity_as_eager_does(backend, device, size, align_corners):
    x = torch.randn(1, 1, 4, 4, device=device)
    x[0, 0, 1, 1] = math.inf
    check_against_eager(
        lambda: F.interpolate(x, size, mode="bilinear", align_corners=align_corners), backend
    )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("op", "shape"), [(F.pixel_unshuffle, (2, 1, 6, 9)), (F.pixel_shuffle, (2, 18, 1, 5))]
)
def test_pixel_shuffles_of_unit_axes_fuse(backend, device, op, shape, memory_format):
    x = torch.randn(shape, device=device).clone(memory_format=memory_format)
    assert check_against_eager(lambda: op(x, 3), backend).eager_ops == 0


@pytest.mark.parametrize("step", [2, 3, 9, 10])
def test_an_axis_of_one_element_keeps_its_odd_stride(backend, device, step):
    x = torch.ones(12, 1, device=device)[2:11, ::step]
    with ruda_fusion.fuse(backend=backend) as context:
        y = x.double()
    assert (y.stride(), context.stats.kernels) == (x.double().stride(), 1)


@pytest.mark.parametrize("pad", [[0, -1, -1, -1], [-3, 0, 0, 0], [0, -1, 0, -1], [1, -1, -1, -1]])
def test_cropping_gives_eager_strides(backend, device, pad):
    x = torch.ones(3, 4, device=device)
    with ruda_fusion.fuse(backend=backend):
        y = torch.nn.functional.pad(x, pad)
    assert y.stride() == torch.nn.functional.pad(x, pad).stride()
