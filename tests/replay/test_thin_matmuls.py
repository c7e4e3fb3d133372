"""Matmuls of a few rows, which a replay generates on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_fusion
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def replayed(fn, operands, backend):
    """The stats of one replay, whose result equals eager's."""
    step = ruda_fusion.capture(fn, backend=backend)
    for _ in range(3):
        got = step(*operands)
    compare(got, fn(*operands), 0)
    assert step.stats.replays == 1
    return step.stats


def whole(device, *shape, dtype=torch.bfloat16):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-1, 2, shape, device=device).to(dtype)


@settings(settings.get_profile("seeded"), max_examples=10)
@given(
    sizes=st.tuples(st.sampled_from([1, 2, 5, 16]), st.integers(1, 40), st.integers(17, 130)),
    transposed=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_size_and_layout(backend, device, sizes, transposed, dtype):
    rows, depth, columns = sizes[0], 16 * sizes[1], sizes[2]
    x, weight = whole(device, rows, depth, dtype=dtype), whole(device, columns, depth, dtype=dtype)
    x, weight = (
        t.T.contiguous().T if flips else t for t, flips in zip((x, weight), transposed, strict=True)
    )
    weight[3, 0], weight[4, -1] = torch.inf, torch.nan
    operands = x, weight, whole(device, columns, dtype=dtype)
    assert replayed(lambda *own: F.linear(*own) + 0, operands, backend).library_ops == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_projections_of_one_row_share_a_launch(backend, device, dtype):
    def project(x, *weights):
        gate, up, *others = (F.linear(x, weight) for weight in weights)
        return [own + 0 for own in (gate.relu() * up, *others)]

    operands = [whole(device, rows, 77, dtype=dtype) for rows in (1, 96, 96, 40, 24)]
    stats = replayed(project, operands, backend)
    assert (stats.kernels, stats.library_ops) == (1, 0)


@pytest.mark.parametrize("sizes", [(17, 64, 96), (4, 72, 96), (4, 8192, 8)], ids=str)
def test_more_rows_and_odd_or_great_depths_stay_with_the_library(backend, device, sizes):
    rows, depth, columns = sizes
    operands = whole(device, rows, depth), whole(device, depth, columns)
    assert replayed(lambda a, b: a @ b + 0, operands, backend).library_ops == 1


def test_each_layer_adds_its_residual_once(backend, device, document):
    def layers(x, *weights):
        for weight in weights:
            x = x + F.linear(x - x.amax(-1, keepdim=True), weight)
        return x

    operands = [whole(device, rows, 16, dtype=torch.float32) for rows in (1, *[16] * 5)]
    step = ruda_fusion.capture(layers, backend=backend)
    for _ in range(3):
        with ruda_fusion.fuse(backend=backend) as context:
            got = step(*operands)
    compare(got, layers(*operands), 0)
    sources = [kernel["source"] for kernel in document(context)["kernels"]]
    assert 0 < max(source.count("tl.load(") for source in sources) <= 4


def written_out(x, scale):
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


NORMS = {
    "written out": written_out,
    "rms_norm": lambda x, scale: F.rms_norm(x, scale.shape, scale),
    "layer_norm": lambda x, scale: F.layer_norm(x, scale.shape, scale, scale),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("depth", "spoiled"), [(77, 1), (1100, 1e30), (64, torch.nan)])
def test_the_norm_before_them_joins_the_launch(backend, device, name, depth, spoiled):
    def layer(x, scale, gate, up, other):
        x = NORMS[name](x, scale)
        return F.silu(F.linear(x, gate)) * F.linear(x, up), F.linear(x, other) + 0

    shapes = (1, depth), (depth,), (37, depth), (37, depth), (10, depth)
    x, *weights = (torch.randn(own, device=device).bfloat16() / 4 for own in shapes)
    step, x[0, 5] = ruda_fusion.capture(layer, backend=backend), spoiled
    for _ in range(3):
        got = step(x, *weights)
    # Eager's variance overflows, and it then gives no right number.
    wide = torch.float64 if spoiled > 1 and name == "layer_norm" else x.dtype
    want = [own.to(x.dtype) for own in layer(*(own.to(wide) for own in (x, *weights)))]
    torch.testing.assert_close(got, want, atol=0.05, rtol=0.03, equal_nan=True)
    assert (step.stats.replays, step.stats.kernels) == (1, 1)


def test_a_norm_that_the_program_keeps_has_a_kernel_of_its_own(backend, device):
    def layer(x, weight):
        return (x := x - x.amax()), F.linear(x, weight) + 0

    assert replayed(layer, [whole(device, rows, 77) for rows in (1, 40)], backend).kernels == 2


def test_a_matrix_whose_rows_are_all_one(backend, device):
    def fn(weight, x):
        return torch.full((10, 8), 2.0, device=device) @ x, weight[:1].expand(10, 8) @ x + 0

    operands = (whole(device, *shape, dtype=torch.float32) + 2 for shape in ([8, 8], [8]))
    assert replayed(fn, [*operands], backend).kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(11, 11), (1, 37), (130, 1), (70, 300)])
def test_an_outer_product_fuses_even_outside_a_replay(backend, device, dtype, rows, columns):
    x, weight, bias = (
        whole(device, *shape, dtype=dtype) for shape in ([rows, 1], [columns, 1], [columns])
    )
    x[0], weight[-1] = 0, torch.inf

    def fn():
        return [(x * 3) @ weight.T + 0, F.linear(x, weight, bias) + 0]

    stats = check_against_eager(fn, backend, tolerance=0)
    assert (stats.library_ops, stats.eager_ops) == (0, 0)
