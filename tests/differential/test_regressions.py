"""Programs that once went wrong."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion import compiler
from ruda_fusion.passes import order_loops
from ruda_fusion.symbolic import Guards, floordiv, is_zero, nesting
from tests.compare import check_against_eager


def test_guards_divide_only_by_sizes_that_fit_the_pattern():
    guards = Guards()
    size = guards.symbol(0, 5, 1)
    is_zero(floordiv(size * size + 1, size - 3))
    evaluate = guards.evaluator([size, size - 3], [size])
    assert evaluate([6, 3]) == (6,)
    assert evaluate([3, 7]) is None


def test_templates_refuse_sizes_that_break_a_guessed_relation(backend, device):
    choose = random.Random(0).randint
    for _ in range(30):
        x = torch.randn([choose(1, 5) for _ in range(4)], device=device)
        size = choose(1, 9), choose(1, 9)
        check_against_eager(lambda x=x, size=size: F.interpolate(x * 2, size) + 1, backend)


@pytest.mark.parametrize("shift", [0, 1, 4, -8])
def test_roll_by_whole_turns_has_eagers_strides(backend, device, shift):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    check_against_eager(lambda: x.roll(shift, 2), backend)


def test_roll_beside_a_unit_axis_has_eagers_strides(backend, device):
    x = torch.randn(144, device=device).as_strided((6, 4, 6, 1), (24, 1, 4, 1))
    check_against_eager(lambda: x.roll(3, 1), backend)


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


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_bfloat16_cast_of_one_lane_compiles(backend):
    x = torch.randn(3, 20001).bfloat16()
    check_against_eager(lambda: x.amax(1), backend)


def test_repeated_reshapes_keep_indices_shallow(monkeypatch):
    depths = []
    optimise = compiler.optimise

    def measured(graph, target):
        graph = optimise(graph, target)
        depths.extend(nesting(index) for kernel in graph.kernels for index in kernel.indices)
        return graph

    def scramble(x):
        for _ in range(6):
            x = x.transpose(1, 3).reshape(x.shape) + 1
        return x

    monkeypatch.setattr(compiler, "optimise", measured)
    check_against_eager(lambda: scramble(torch.randn(8, 16, 10, 14)), "numpy")
    assert max(depths) <= 6


@pytest.fixture
def huge(device):
    """On a CPU, only the pages that a test touches take memory."""
    return torch.empty(3 * 2**30, dtype=torch.uint8, device=device)


WIDE = ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", WIDE, indirect=True)
def test_one_element_past_32_bits_broadcasts(backend, device, huge):
    huge[-1] = 3
    x = torch.arange(100, dtype=torch.uint8, device=device)
    check_against_eager(lambda: x + huge[-1], backend)


@pytest.mark.parametrize("backend", WIDE, indirect=True)
def test_a_short_loop_steps_past_32_bits(backend, huge):
    x = huge.as_strided((12, 128, 1024), (2**28, 1024, 1)).random_(4)

    def centred_column_sums():
        wide = x.float()
        return (wide - wide.mean(-1, keepdim=True)).sum(0)

    check_against_eager(centred_column_sums, backend)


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


@pytest.mark.parametrize("backend", ["numpy-small", "interpreter-small"], indirect=True)
def test_a_pass_that_stops_short_loses_no_kernel(backend, monkeypatch):
    def exhausted(*_):
        return next(iter(()))

    monkeypatch.setitem(order_loops.__globals__, "_order", exhausted)
    x = torch.randn(7, 11, 13)
    with pytest.raises((StopIteration, RuntimeError)), ruda_fusion.fuse(backend=backend):
        ruda_fusion.sync(x.sinh().cosh())


@pytest.mark.parametrize("name", ["baddbmm", "addbmm"])
def test_batched_matmuls_count_as_library_ops(name):
    x = torch.ones(2, 3, 3)
    with ruda_fusion.fuse(backend="numpy") as context:
        _kept = getattr(torch, name)(x[0], x, x)
    assert (context.stats.library_ops, context.stats.eager_ops) == (1, 0)


@pytest.mark.parametrize("backend", ["numpy", "llvm"], indirect=True)
@pytest.mark.parametrize("op", [torch.fmod, torch.remainder])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_remainder_is_exact_where_the_quotient_overflows(backend, op, dtype):
    """Eager gives NaN in its vector code, and this value in the elements left over."""
    x = torch.linspace(1e3, 1e4, 67).to(dtype)
    y = torch.full_like(x, 7 * torch.finfo(dtype).tiny)
    with ruda_fusion.fuse(backend=backend) as context:
        got = op(x, y)
    assert context.stats.fused_ops == 1
    assert torch.equal(got, op(x.double(), y.double()).to(dtype))
