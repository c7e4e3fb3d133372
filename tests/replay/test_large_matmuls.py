"""Large matmuls with epilogues, which a replay generates on Hopper."""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_fusion
from ruda_fusion.codegen.triton import TritonBackend, toolchain
from ruda_fusion.lowering.ops import libraries
from tests.compare import compare
from tests.replay.test_thin_matmuls import replayed, whole

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter-hopper", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def _two_programs(set_target):
    """Small matrices then take the paths of large ones, on any card."""
    set_target(persistent_tiles=2)


@settings(settings.get_profile("seeded"), max_examples=4)
@given(
    sizes=st.tuples(
        st.sampled_from([232, 256, 376]), st.integers(8, 25), st.sampled_from([240, 384])
    ),
    transposed=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_size_and_layout(backend, device, sizes, transposed, dtype):
    rows, depth, columns = sizes[0], 8 * sizes[1], sizes[2]
    x, weight = whole(device, rows, depth, dtype=dtype), whole(device, columns, depth, dtype=dtype)
    x, weight = (
        t.T.contiguous().T if flips else t for t, flips in zip((x, weight), transposed, strict=True)
    )
    weight[3, 0], weight[4, -1], x[-1, 2] = torch.inf, torch.nan, torch.nan
    operands = x, weight, whole(device, columns, dtype=dtype)
    stats = replayed(lambda *own: F.linear(*own).relu() + 1, operands, backend)
    assert (stats.kernels, stats.library_ops) == (1, 0)


def test_tiles_go_by_bands(backend, device):
    operands = whole(device, 7, 331, 128)[..., 64:], whole(device, 64, 384)
    assert not replayed(lambda a, b: (a @ b).square_() + 1, operands, backend).library_ops


def test_rows_change_without_another_kernel(backend, device):
    def layer(x, weight):
        return F.gelu(F.linear(x, weight))

    step, weight = ruda_fusion.capture(layer, backend=backend), whole(device, 256, 64) / 8
    for rows in 120, 125, 127, 3, 301:
        compare(step(x := whole(device, 2, rows, 64), weight), layer(x, weight))
    assert (step.stats.replays, step.stats.library_ops) == (3, 0)
    assert len(step._manner._variants[0].replayers) == 1


def test_odd_rows_are_written_directly(backend, device, set_features, monkeypatch):
    set_features(matmul_prefers_aligned_rows=True)
    monkeypatch.setattr(libraries, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(libraries, "MIN_ODD_INTENSITY", 0)
    x, weight = whole(device, 256, 64), whole(device, 253, 64)
    with ruda_fusion.fuse(backend=backend) as context:
        got = F.linear(x, weight)
    compare(got + 0, F.linear(x, weight) + 0, 0)
    assert (context.stats.kernels, context.stats.library_ops) == (1, 0)


@pytest.mark.parametrize(
    "after",
    [
        lambda y, other: y,
        lambda y, other: y * other,
        lambda y, other: y.relu().sum(1),
        lambda y, other: (y.relu(), y + 1),
        lambda y, other: y.flip(1),
    ],
)
def test_without_a_plain_epilogue_the_library_keeps_it(backend, device, after):
    operands = whole(device, 256, 64), whole(device, 64, 256), whole(device, 256, 256)
    assert replayed(lambda a, b, c: after(a @ b, c), operands, backend).library_ops == 1


@pytest.mark.parametrize(("depth", "start"), [(1088, 0), (68, 0), (64, 4)])
def test_so_it_does_with_deep_or_unaligned_operands(backend, device, depth, start):
    operands = whole(device, 256, depth + 2 * start), whole(device, depth, 256)

    def layer(a, b):
        return (a[:, start : start + depth] @ b).relu() + 1

    assert replayed(layer, operands, backend).library_ops == 1


def test_it_uses_the_copy_engine_and_has_a_form_for_ampere(backend, device, monkeypatch):
    def noting(self, *args):
        sources.append(emit(self, *args))
        return sources[-1]

    sources, emit = [], TritonBackend.emit
    monkeypatch.setattr(TritonBackend, "emit", noting)
    replayed(lambda a, b: a @ b.T + 1, [whole(device, 256, 192)] * 2, backend)
    hopper, ampere = (toolchain.compile_for_cuda(sources[-1], own) for own in (90, 80))
    assert "cp.async.bulk.tensor" in hopper.assembly and hopper.scratch_bytes
    assert 2 * hopper.shared_bytes <= 227 * 1024
    assert "mma.sync" in ampere.assembly and not ampere.scratch_bytes


def test_64_bit_indices_with_one_block_of_columns(backend, device, monkeypatch):
    monkeypatch.setattr(
        sys.modules["ruda_fusion.codegen.triton.emit"], "fits_int32", lambda _: False
    )
    operands = whole(device, 512, 64), whole(device, 64, 128)
    stats = replayed(lambda x, weight: (x @ weight).relu() + 3, operands, backend)
    assert (stats.kernels, stats.library_ops) == (1, 0)
