"""The forms that only large kernels get, and those for other adapters, at small sizes."""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch

from ruda_fusion.codegen.wgsl import MIN_BINDINGS, WgslBackend
from ruda_fusion.codegen.wgsl.workgroups import Abilities
from ruda_fusion.tensors.replays import LazyDevice
from ruda_fusion.webgpu.plans import Planner
from tests.webgpu import fuzz
from tests.webgpu.checks import check


@contextlib.contextmanager
def as_if_large(is_core=False):
    """Compile for a machine that any kernel fills. Gives the sources, once the block has ended.

    With `is_core`, the adapter has nothing beyond what WebGPU promises.
    """
    recorder, sources = LazyDevice.recorder, []
    own = recorder.runtime._planner._backend
    backend = WgslBackend(MIN_BINDINGS, Abilities() if is_core else own._abilities)
    backend.target = dataclasses.replace(backend.target, launch_cost=4096, parallel_tiles=1)
    torch.wgpu.synchronize()
    with (
        mock.patch.object(recorder.runtime, "_planner", Planner(backend)),
        mock.patch.object(backend, "build", wraps=backend.build) as build,
    ):
        yield sources
    sources += [source.text for call in build.call_args_list for source in call.args[0]]


def whole(*shape, dtype=torch.float32):
    """Numbers that every type holds, and whose sums are exact in any order."""
    return torch.randint(-9, 10, shape).to(dtype)


def shifted_rows(x):
    x[1:, 3:-2] += 1
    return x


# Each has a function, its inputs, and a piece of the source that shows the form was used.
ELEMENTWISE = {
    "vectors": (
        lambda x, b: x + b,
        [((72, 64), torch.bfloat16), ((64,), torch.bfloat16)],
        "vec4u(",
    ),
    "int64 vectors": (lambda x: x * 3, [((4100,), torch.int64)], "vec4u("),
    "odd turns": (lambda x: x[1:] - x[:-1], [((8200,), torch.float32)], " + 768;"),
    "outer": (
        lambda a, b: a[:, None] * b,
        [((70,), torch.float32), ((520,), torch.float32)],
        "vec4u",
    ),
    "transpose": (lambda x: x.T.contiguous(), [((72, 40), torch.float16)], "vec4u("),
    "odd transpose": (lambda x: x.mT.contiguous(), [((2, 131, 35), torch.bfloat16)], "staged["),
    "odd bools": (lambda x: x > 0, [((4099,), torch.float32)], "staged["),
    "odd rows in place": (shifted_rows, [((41, 70), torch.int8)], "staged["),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_forms(wgpu, name):
    fn, inputs, mark = ELEMENTWISE[name]
    with as_if_large() as sources:
        check(wgpu, fn, *(whole(*shape, dtype=dtype) for shape, dtype in inputs), rtol=0, atol=0)
    assert mark in "".join(sources)


@pytest.mark.parametrize("is_core", [False, True])
def test_held_rows_and_columns(wgpu, is_core):
    def fn(x, counts):
        return x - x.amax(1, keepdim=True), x.sum(0), counts.sum(1)

    with as_if_large(is_core) as sources:
        check(wgpu, fn, whole(37, 300), whole(3, 90, dtype=torch.int64) << 35, rtol=0, atol=0)
    assert not is_core or "subgroup" not in "".join(sources)


@pytest.mark.parametrize(("length", "dtype"), [(4099, torch.bfloat16), (8200, torch.float32)])
def test_a_long_softmax_takes_one_pass(wgpu, length, dtype):
    x = torch.randn(6, length).to(dtype)
    x[1, :-1], x[2], x[3, 77], x[4, -1] = -math.inf, -math.inf, math.inf, math.nan
    with as_if_large() as sources:
        check(wgpu, lambda x: x.float().log_softmax(1)[:, -3:].clone(), x)
    assert "".join(sources).count("for (var k") == 1 + length % 2


@pytest.mark.parametrize(
    "layout", ["plain", pytest.param("transposed", marks=pytest.mark.exhaustive)]
)
def test_large_tiles_of_a_matmul(wgpu, layout):
    a, b = whole(132, 20), whole(20, 136)
    if layout == "transposed":
        a, b = a.T.contiguous().T, b.T.contiguous().T
    with as_if_large() as sources:
        check(wgpu, torch.mm, a, b, rtol=0, atol=0)
    assert "array<vec4f, 512>" in "".join(sources)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_core", [False, True])
def test_random_programs_in_the_forms_for_large_kernels(wgpu, is_core):
    with as_if_large(is_core) as sources:
        for seed in range(150):
            fuzz.check_program(2 * seed + is_core, wgpu)
    assert "array<vec4u>" in "".join(sources)


def test_layers_of_a_residual_stream_share_their_kernels(wgpu):
    """Recomputing the stream from its start would give each layer a longer kernel of its own."""

    def fn(x, *weights):
        for weight in weights:
            x = x + torch.nn.functional.linear(x - x.amax(), weight).sign()
        return x

    def compiled_for(layers):
        before = torch.wgpu.stats().compiled
        check(wgpu, fn, whole(1, 24), *(whole(24, 24) for _ in range(layers)), rtol=0, atol=0)
        return torch.wgpu.stats().compiled - before

    assert compiled_for(4) > 0
    assert compiled_for(7) == 0


@pytest.mark.parametrize(("shape", "op"), [((3000, 256), torch.sum), ((9000, 32), torch.cumsum)])
def test_long_divisions_count_toward_a_lanes_iterations(wgpu, shape, op):
    """lavapipe ends a lane's loops silently, those of its helpers included."""
    check(wgpu, lambda x: op(x % 1_000_003, 0), torch.randint(2**50, shape), rtol=0, atol=0)


def test_two_parts_of_a_launch_each_write_half_a_vector(wgpu):
    def fn(out, x, y):
        out[:, 0], out[:, 1] = x.sum(1), y.amax(1)
        return out

    before = torch.wgpu.stats().kernels
    check(wgpu, fn, whole(64, 2), whole(64, 40), whole(64, 24), rtol=0, atol=0)
    assert torch.wgpu.stats().kernels - before <= 2


def test_a_tiny_number_goes_into_itself_once(wgpu):
    x = (torch.rand(4000) + 1) * torch.logspace(-37, -10, 4000)
    check(wgpu, lambda a, b: a.div(b, rounding_mode="trunc"), x, x.clone(), rtol=0, atol=0)
