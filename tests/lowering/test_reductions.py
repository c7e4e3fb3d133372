"""Reductions, scans and indexing, under each schedule."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

GPU = pytest.param("triton", marks=pytest.mark.gpu)
at_full_size = pytest.mark.parametrize("backend", ["numpy", "interpreter", GPU], indirect=True)
with_small_tiles = pytest.mark.parametrize(
    "backend", ["numpy", "numpy-small", "interpreter-small", GPU], indirect=True
)
INF, NAN = math.inf, math.nan


def whole_numbers(device, *shape):
    """Their sums are exact in any order, so a single lost element shows."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-9, 10, shape, generator=generator).float().to(device)


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def fused(fn, backend, document):
    """The result, and the source of each kernel that ran."""
    with ruda_fusion.fuse(backend=backend) as context:
        got = fn()
    assert context.stats.eager_ops == 0, context.stats
    dump = document(context)
    return got, [dump["kernels"][s["kernel"]]["source"] for s in dump["steps"] if "kernel" in s]


def loops(source):
    return len(re.findall(r"^\s*for ", source, re.MULTILINE))


@at_full_size
def test_rows_that_fit_take_no_loop(backend, device, document):
    x = whole_numbers(device, 37, 300)
    got, (source,) = fused(lambda: (x * 2).sum(1, keepdim=True) - x, backend, document)
    compare(got, (x * 2).sum(1, keepdim=True) - x, tolerance=0)
    assert loops(source) == 0


@at_full_size
def test_long_rows(backend, device, document):
    x = whole_numbers(device, 3, 40_000)
    got, (source,) = fused(lambda: (x.sum(1), x.amax(1), x.amin(1)), backend, document)
    compare(got, (x.sum(1), x.amax(1), x.amin(1)), tolerance=0)
    if backend != "numpy":
        assert loops(source) == 1


@at_full_size
@pytest.mark.parametrize("length", [40_000, 40_001, 50_257])
def test_a_long_softmax_finds_maximum_and_sum_in_one_pass(backend, device, document, length):
    x = normal(device, 4, length) * 5
    x[1, : length // 2] = -INF
    x[2] += torch.linspace(0, 200, length, device=device)
    x[3, -1] = 90
    got, sources = fused(lambda: x.log_softmax(1), backend, document)
    compare(got, x.double().log_softmax(1).float())
    if backend in ("interpreter", "triton") and length > 50_000:
        assert len(sources) > 1  # So few rows that are so long are split, to fill a GPU.
    elif backend != "numpy":
        # One pass reduces and one stores. An odd row takes a second loop for its ends.
        assert [*map(loops, sources)] == [4 if length % 2 else 2]


@at_full_size
@pytest.mark.parametrize("shape", [(50, 70), (700, 130)])
def test_columns(backend, device, shape):
    x = whole_numbers(device, *shape)
    stats = check_against_eager(lambda: (x + 1).sum(0), backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


@at_full_size
@pytest.mark.parametrize(("shape", "dim"), [((600_001,), 0), ((2, 300_007), 1), ((30_011, 24), 0)])
def test_few_outputs_from_much_data_take_two_stages(backend, device, shape, dim):
    x = whole_numbers(device, *shape)
    stats = check_against_eager(lambda: (x + 1).sum(dim) * 2, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (2, 0)


@at_full_size
def test_rows_and_columns_at_once(backend, device, document):
    x = whole_numbers(device, 8_192, 64)

    def fn():
        shifted = x - x.amax(1, keepdim=True)
        return shifted, shifted.sum(0)

    got, (first, _) = fused(fn, backend, document)
    compare(got, fn(), tolerance=0)
    assert re.search(r"def fused_amax_sub_sum\(", first)


@at_full_size
@pytest.mark.parametrize(("shape", "dim"), [((5, 100), 1), ((2, 150_001), 1), ((3_001, 20), 0)])
def test_scans(backend, device, shape, dim):
    x = whole_numbers(device, *shape)
    stats = check_against_eager(lambda: (x + 1).cumsum(dim) - x, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


@pytest.mark.parametrize("backend", ["numpy-small", "interpreter-small"], indirect=True)
@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_any_axes_of_a_permuted_slice(backend, dims):
    x = whole_numbers("cpu", 11, 14, 13)[:, 1:-1].permute(2, 0, 1)

    def fn():
        return x.sum(dims), x.amin(dims, keepdim=True), (x > 8).any(dims), x.long().sum(dims)

    stats = check_against_eager(fn, backend, tolerance=0)
    assert (stats.fused_ops, stats.eager_ops) == (6, 0)


def awkward_rows(device):
    x = whole_numbers(device, 8, 45)
    x[0, 17] = x[0, 30] = NAN
    x[1, 44] = NAN
    x[2] = -INF
    x[3, 5] = x[3, 40] = INF
    x[4, 0], x[4, 9] = INF, -INF
    x[5] = 3
    return x


@with_small_tiles
@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: (x.sum(1), x.mean(1), x.amax(1), x.amin(1)), id="values"),
        pytest.param(lambda x: (*x.max(1), x.argmin(1)), id="positions"),
        pytest.param(lambda x: (x.argmax(), x[2:].argmin(), x[6:].argmax()), id="flat positions"),
        pytest.param(lambda x: (x.softmax(1), x.logsumexp(1)), id="softmax"),
        pytest.param(lambda x: (x.var(1), x.norm(dim=1), x.cumsum(1)), id="spread"),
    ],
)
def test_nan_infinities_and_ties(backend, device, fn):
    x = awkward_rows(device)
    stats = check_against_eager(lambda: fn(x), backend)
    assert stats.kernels > 0
    assert stats.eager_ops == 0


@at_full_size
@pytest.mark.parametrize("name", ["max", "min"])
def test_the_extreme_of_a_long_row_takes_one_pass(backend, device, name, document):
    tiny = 2.0**-140
    kinds = [[0.0, -0.0], [-0.0, 0.0, -1], [0.0, -0.0, 1], [tiny, -tiny, 0.0], [1, 2, 3], [-3, -2]]
    kinds += [[math.inf, 1], [-math.inf], [math.inf, -math.inf, math.nan], [-math.nan, 5]]
    rows = [torch.tensor(k, dtype=torch.float32)[torch.randint(len(k), (20_001,))] for k in kinds]
    x = torch.stack([*rows, torch.randn(20_001)]).to(device)
    with ruda_fusion.fuse(backend=backend) as context:
        got = getattr(x, name)(1)
    compare(tuple(got), tuple(getattr(x, name)(1)), tolerance=0)
    source = document(context)["kernels"][0]["source"]
    assert len(re.findall(r"\.reduce\(", source)) == 1


def test_empty_axes(backend, device):
    x = torch.ones(3, 0, device=device)

    def fn():
        y = x + 1
        return y.sum(1) + 1, y.prod(1), y.mean(1), y.any(1), y.all(1), y.amax(0), y.cumsum(1)

    assert check_against_eager(fn, backend).kernels == 1
    with ruda_fusion.fuse(backend=backend), pytest.raises(IndexError, match="non-zero size"):
        x.amax(1)


@at_full_size
def test_variance_far_from_zero(backend, device, document):
    x = normal(device, 6, 1000) + 1e4
    (variance, normed), _ = fused(lambda: (x.var(1), F.layer_norm(x, [1000])), backend, document)
    compare(variance, x.double().var(1).float())
    truth = F.layer_norm(x.double(), [1000])
    assert (normed - truth).abs().max() <= 2 * (F.layer_norm(x, [1000]) - truth).abs().max()


@pytest.mark.parametrize("backend", ["numpy", GPU], indirect=True)
def test_chunks_serve_lengths_that_change(backend, device, monkeypatch):
    monkeypatch.setattr("ruda_fusion.lowering.ops.reductions.MIN_TO_CHUNK", 1)
    for length in (20_011, 30_000, 2**15, 8193, 8192, 50, 70_001):
        x = torch.randn(3, length, device=device) + 100
        check_against_eager(lambda x=x: (torch.std_mean(x, 1), x.T.var(0), x.var()), backend)


@with_small_tiles
def test_a_prime_length_is_cut_into_chunks_of_more_than_one(backend, device):
    x = torch.rand(17, device=device)
    check_against_eager(lambda: (x.argmin(0, True), x.softmax(0), x.var()), backend)


def test_each_run_gives_the_same_bits(backend, device):
    x = normal(device, 30_011, 48)
    runs = []
    for _ in range(5):
        with ruda_fusion.fuse(backend=backend) as context:
            runs.append((x.sum(), x.sum(0)))
        assert context.stats.fused_ops == 2
    compare(runs[1:], runs[:1] * 4, tolerance=0)


def test_the_number_of_threads_does_not_change_a_sum():
    x, before, sums = normal("cpu", 2**21), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with ruda_fusion.fuse(backend="numpy") as context:
                sums.append(x.sum())
            assert context.stats.fused_ops == 1
    finally:
        torch.set_num_threads(before)
    compare(*sums, tolerance=0)


def written_out_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms": lambda x: F.rms_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 2),
    "softmax": lambda x: x.softmax(-1),
    "written-out softmax": written_out_softmax,
    "written-out layer": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
}


@at_full_size
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_reads_its_input_once(backend, device, document, name):
    x = normal(device, 5, 4, 96)
    got, (source,) = fused(lambda: NORMS[name](x * 2).relu(), backend, document)
    compare(got, NORMS[name](x * 2).relu())
    assert source.count(".load(") == 1
    assert loops(source) == 0


LOOKUPS = {
    "embedding": lambda x, at: F.embedding(at.view(2, 3), x),
    "index_select": lambda x, at: x.index_select(1, at),
    "gather": lambda x, at: x.gather(1, at.expand(10, 6)),
    "two indices": lambda x, at: x[at[:, None], at],
    "negative index": lambda x, at: x[:, at],
}


@with_small_tiles
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_joins_its_consumer(backend, device, name):
    x, at = normal(device, 10, 12), torch.tensor([9, 0, 3, 3, 7, 1], device=device)
    at = at - 10 if name == "negative index" else at
    stats = check_against_eager(lambda: LOOKUPS[name](x, at) * 2, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


CACHE_WRITES = {
    "index_copy_": lambda cache, at, new: cache.index_copy_(2, at, new),
    "index_put_": lambda cache, at, new: cache.__setitem__((slice(None), slice(None), at), new),
    "scatter_": lambda cache, at, new: cache.scatter_(2, at[:, None].expand_as(new), new),
    "slice": lambda cache, at, new: cache[:, :, 5:7].copy_(new),
}


@with_small_tiles
@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_kv_cache_is_written_by_the_kernel_that_computes_the_keys(backend, device, name):
    cache, new = normal(device, 2, 3, 16, 8), whole_numbers(device, 2, 3, 2, 8)
    at, want = torch.tensor([11, 4], device=device), cache.clone()
    with ruda_fusion.fuse(backend=backend) as context:
        CACHE_WRITES[name](cache, at, new * 2 + 1)
        ruda_fusion.sync(cache)
        assert context.stats.kernels == 1
        CACHE_WRITES[name](cache, at, new * 3)
        read_back = cache + 1
    CACHE_WRITES[name](want, at, new * 3)
    compare((cache, read_back), (want, want + 1), tolerance=0)
    assert context.stats.eager_ops == 0


BAD_INDICES = {
    "embedding": "torch.nn.functional.embedding(at, x)",
    "index": "x[at]",
    "index_select": "x.index_select(0, at)",
    "gather": "x.gather(0, at[:, None])",
    "scatter": "x.scatter_(0, at[:, None], 1.0)",
    "index_copy": "x.index_copy_(0, at, torch.ones(2, 4, device=x.device))",
    "cross_entropy": "torch.nn.functional.cross_entropy(x.t()[:2], at)",
}


@pytest.mark.parametrize("bad", [5, -6, 2**32])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises_at_its_line_on_a_cpu(name, bad):
    x, at = torch.ones(5, 4), torch.tensor([bad, 0])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        eval(BAD_INDICES[name])
    with ruda_fusion.fuse(backend="numpy") as context:
        other, at = x[0].clone() * 2, (at.double() * 1).long()
        with pytest.raises(eager.type, match=re.escape(str(eager.value))):
            eval(BAD_INDICES[name])
    compare(other, torch.full((4,), 2.0))
    assert context.stats.fused_ops >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["embedding", "scatter"])
def test_a_bad_index_trips_an_assertion_on_a_gpu(python, name):
    """In a process of its own, since the assertion ends all use of the device."""
    printed = python(
        f"""
        import os, torch, ruda_fusion
        x, at = torch.ones(5, 4, device="cuda"), torch.tensor([5, 0], device="cuda")
        context = ruda_fusion.fuse(backend="triton")
        try:
            with context:
                y = {BAD_INDICES[name]}
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"eager_ops={{context.stats.eager_ops}}", error, flush=True)
        os._exit(0)
        """
    )
    assert "eager_ops=0" in printed
    assert "device-side assert" in printed


def test_exact_numerics_leave_sums_and_transcendentals_to_pytorch(backend, device):
    x = normal(device, 30, 500)

    def fn():
        y = x * 3 + 1
        return y.sum(1) * 2, y.softmax(1), y.exp(), y.amax(1), y.argmin(1), (y > 0).sum(1)

    stats = check_against_eager(fn, backend, tolerance=0, numerics="exact")
    assert stats.eager_reasons == {(op, "not bit for bit"): 1 for op in ("sum", "_softmax", "exp")}
    assert stats.fused_ops == 7
