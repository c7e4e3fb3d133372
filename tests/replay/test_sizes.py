"""One recording serves other sizes, integers and floats, and only those that it is right for."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion.caching.lru import Lru
from ruda_fusion.replay.sizes import shadow
from tests.replay.fuzz.sizes import attempt, compare_all

# Pairs of a length and an integer. The first two are recorded.
USUAL = [(10, 3), (14, 5), (18, 4), (22, 6)]


pytestmark = pytest.mark.usefixtures("without_grad")


@pytest.fixture
def run(capture):
    """A function that calls `fn` both ways on `make(*numbers)` for each call, and returns stats."""

    def run(fn, make, calls, **options):
        step = capture(fn, **options)
        for seed, numbers in enumerate(calls):
            seen = []
            for contender in (step, fn):
                torch.manual_seed(seed)
                args = make(*numbers)
                seen.append([attempt(contender, *args), args])
            compare_all(*seen)
        return step.stats

    return run


@pytest.fixture
def run_on_batches(run, randn):
    """Like `run`, for a function of a batch of some length, an integer and a float."""

    def make(length, k):
        return randn(3, length, 8, dtype=torch.float64), k, length / 32

    return lambda fn, calls=USUAL, **options: run(fn, make, calls, **options)


def _set(x, key, value):
    x[key] = value


def _set_in_a_loop(x, k, t):
    for row in range(2):
        x[row, k:] = 0


def _subtract_from(x, k, t):
    k -= x
    return k


def _rotate(x, k, t):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * 2)


def _convolve(x, k, t):
    weight = x.new_ones(8, 8, 3)
    return F.conv1d(x.mT, weight, padding=1), F.conv_transpose1d(x.mT, weight, stride=2)


def _on(x):
    return {"dtype": x.dtype, "device": x.device}


IDIOMS = {
    "numbers": lambda x, k, t: (x.shape, len(x[0]) // 2 + k**2, 1 / math.sqrt(k), t * k),
    "views": lambda x, k, t: (x[:, 1:k], x.view(3, -1, 2, 4).transpose(1, 2), x.diagonal(k - k)),
    "integer_index": lambda x, k, t: (x[:, k], x[..., -k, None, 2], x[None, 1, k, k + 1]),
    "matmul": lambda x, k, t: (x @ x.mT, x @ x[0, :8], x @ x[0, 0], x.mT @ x[0]),
    "einsum": lambda x, k, t: torch.einsum("bid,bjd->bij", x, x),
    "convolution": _convolve,
    "interpolate": lambda x, k, t: F.interpolate(x[None], scale_factor=2),
    "pad_and_repeat": lambda x, k, t: F.pad(x, (0, 0, k, 1)).repeat(1, k, 1),
    "dropout": lambda x, k, t: F.dropout(x, 0.5),
    "random": lambda x, k, t: torch.randint(k, x.shape, device=x.device),
    "empty": lambda x, k, t: x.new_empty(k, 2).fill_(t),
    "out": lambda x, k, t: torch.mul(x, t, out=torch.empty_like(x)),
    "tensor_of_a_number": lambda x, k, t: (torch.tensor(k, **_on(x)), torch.tensor([t], **_on(x))),
    "in_place_views": lambda x, k, t: x.clone().unsqueeze_(0).transpose_(1, 2) + 1,
    "complex": _rotate,
    "write_with_gaps": lambda x, k, t: x[:, 1:k].mul_(t),
    "write_in_a_loop": _set_in_a_loop,
    "index_add": lambda x, k, t: x.index_add(1, torch.arange(k, device=x.device), x[:, :k]),
    "generator": lambda x, k, t: x.reshape(tuple(n for n in reversed(x.shape))),
    "any_and_all": lambda x, k, t: (any(n > 99 for n in x.shape), all(n > 0 for n in (k, 3))),
    "reflected": _subtract_from,
    "sum_and_hasattr": lambda x, k, t: sum([x, x]) if hasattr(x, "shape") else None,
    "an_empty_view": lambda x, k, t: x[:, :, :0],
    "an_empty_part": lambda x, k, t: torch.cat([x * 2, x[..., 8:]], -1),
    "tensor_split": lambda x, k, t: [part * 2 for part in torch.tensor_split(x, [2, 3], dim=2)],
    "global_pooling": lambda x, k, t: F.adaptive_avg_pool1d(x.mT, 1),
    "fourier": lambda x, k, t: torch.fft.irfft(torch.fft.rfft(x) * 2),
    "by_a_meta_function": lambda x, k, t: torch.histc(x, 4, -1, 1),
    "no_limit": lambda x, k, t: (x[:, : min(x.shape[1], int(1e30))], k - 3 <= sys.maxsize),
    "shift": lambda x, k, t: ((x * 9).long() << (k - 1), (x * 99).long() >> (20 - k)),
    "scalar_on_the_host": lambda x, k, t: x * torch.tensor(2.0),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_one_recording_serves_other_sizes(run_on_batches, backend, name):
    # On a CPU it is quicker to compile nothing, and the fuzzer's test runs the kernels.
    options = {"backend": "torch"} if backend == "llvm" else {}
    stats = run_on_batches(IDIOMS[name], **options)
    assert (stats.recordings, stats.replays) == (2, 2)


def test_kernels_serve_a_scalar_in_any_range_that_their_rules_treat_alike(capture, randn):
    def fn(x, k):
        return (torch.arange(k, device=x.device) + k).sum() * x, x.to(torch.int8).fill_(k)

    step, x = capture(fn), randn(4)
    for k in (10, 12, 14, 3, 2, 100, 127, 128, 40):
        compare_all(attempt(step, x, k), attempt(fn, x, k))
    # 128 does not fit the type, so that call raises in PyTorch.
    assert step.stats.replays == 6
    assert len(step._manner._variants[-1].replayers) <= 2


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_one_compilation_serves_short_rows_and_longer_ones(capture, randn):
    def fn(x):
        return F.pad(x.softmax(-1), (0, 8 - x.shape[1] % 8))

    step = capture(fn)
    for length in (41, 50, 64, 130, 1000):
        x = randn(80, length)
        compare_all(step(x), fn(x))
    assert step.stats.replays == 3
    assert len(step._manner._variants[0].replayers) == 1


def test_a_refused_scalar_of_a_foreach_op_reaches_the_programs_handler(capture, randn):
    def fn(x, alpha, log):
        try:
            torch._foreach_add_([x], [x * 2], alpha=alpha)
        except RuntimeError:
            log.append("refused")
        log.append(alpha)

    step = capture(fn)
    for alpha in (0.3, 0.4, 0.6, 0.7, 0.8, 1e39):
        x, got, want = randn(4), [], []
        step(own := x.clone(), alpha, got)
        fn(x, alpha, want)
        compare_all([own, got], [x, want])
    assert step.stats.replays >= 3


def test_variants_with_the_same_ops_may_have_different_symbols(backend, randn):
    class LastPart(torch.nn.Module):
        def forward(self, x, size):
            return x.split(size, 2)[-1]

    model, context = LastPart(), ruda_fusion.fuse(backend=backend)
    for batch, width, size in [(4, 4, 3), (4, 4, 5), (3, 10, 5), (4, 4, 5)]:
        x = randn(batch, 3, width)
        with context:
            got = model(x, size)
        compare_all(got, model(x, size))
    assert context.stats.replays


def test_an_assigned_number_is_a_symbol(run_on_batches, device):
    stats = run_on_batches(lambda x, k, t: (_set(x, (0, k), k), _set(x, 1, t)))
    # For a GPU, PyTorch makes a tensor of the number on the host.
    assert stats.replays == (2 if device == "cpu" else 0)


def test_the_rules_for_composite_ops_call_the_ops_of_their_cpp(run_on_batches, monkeypatch):
    repeat = shadow.Shadows._repeat

    def only_with_rules(self, *args):
        if args[-1] is not shadow.below_autograd:
            raise RuntimeError
        return repeat(self, *args)

    monkeypatch.setattr(shadow.Shadows, "_repeat", only_with_rules)
    assert run_on_batches(IDIOMS["matmul"], backend="torch").replays == 2


def test_symbols_pass_through_a_default_device(run_on_batches, device):
    with torch.device(device):
        stats = run_on_batches(lambda x, k, t: x[:, k] + torch.ones(x.shape[1], 1, 1))
    assert (stats.recordings, stats.replays) == (2, 2)


def test_verify_accepts_tensors_that_are_made_from_symbols(run_on_batches):
    def fn(x, k, t):
        return torch.tensor(k, device=x.device), x.new_empty(k).fill_(t)

    assert run_on_batches(fn, verify=True).replays == 2


def test_a_module_may_count_and_keep_a_growing_cache(capture, randn):
    class Decoder(torch.nn.Module):
        def __init__(self, cache):
            super().__init__()
            self.cache, self.steps, self.floor = cache, 2, -math.inf

        def forward(self, x):
            self.cache, self.steps = torch.cat([self.cache, x]), self.steps + 1
            return F.threshold(self.cache, self.floor, 0).sum(0) / self.steps

    first, second = Decoder(cache := randn(9, 4).double()), Decoder(cache.clone())
    step = capture(first)
    for x in randn(5, 1, 4).double():
        got, want = step(x), second(x)
        compare_all([got, first.cache, first.steps], [want, second.cache, second.steps])
    assert (step.stats.recordings, step.stats.replays) == (2, 3)


PINNING = {
    "empty_by_its_numbers": lambda x, k, t: x[:, k + 20 :],
    "huge_product": lambda x, k, t: k * 2**30 * 2**30 * 2**30 % 1009,
    "huge_coefficient": lambda x, k, t: (k % 1 + k // 2**70 + k % 2**64, max(k, 2**70) - k),
    "bound_method": lambda x, k, t: list(map(k.__add__, [1])),
    "text": lambda x, k, t: f"{x.shape[1]} {t}",
    "loop": lambda x, k, t: [x + at for at in range(k)],
    "key": lambda x, k, t: {3: "a", 5: "b"}.get(k),
    "consumed_generator": lambda x, k, t: (sum(n for n in x.shape), [*map(abs, (n for n in [k]))]),
}


@pytest.mark.parametrize("name", PINNING)
def test_a_use_that_cannot_be_followed_serves_only_its_own_numbers(run_on_batches, name):
    assert not run_on_batches(PINNING[name], backend="torch").replays


def test_a_view_that_has_died_still_bounds_its_storage(run_on_batches):
    def fn(x, k, t):
        rows = torch.ones(x.shape[1], device=x.device)[:4]
        for _ in range(8):  # without autograd, one of these takes the dead base's address
            rows = rows[:4]
        return rows.as_strided((10,), (1,)) + 1

    with torch.inference_mode():
        run_on_batches(fn, [*USUAL, (6, 3)], backend="torch")


def _after_a_write(fn):
    """An error must also leave the effects that eager has made before it."""
    return lambda x, k, t: (x.add_(1), fn(x, k, t))


# Each of these is valid at the usual numbers, and raises at the last.
ERRORS = {
    "index": (lambda x, k, t: x[:, k], (5, 5)),
    "view": (lambda x, k, t: x.view(-1, 16), (11, 3)),
    "reflection": (lambda x, k, t: F.pad(x, (0, 0, k, 0), mode="reflect"), (5, 5)),
    "topk": (lambda x, k, t: x.topk(k, 1), (5, 6)),
    "division": (lambda x, k, t: 1 / (k - 7), (10, 7)),
    "overlap": (lambda x, k, t: x[0, :3].copy_(x[0, k : k + 3]), (10, 2)),
    "overlap_unfollowed": (lambda x, k, t: list(map(_COPY, [(x[0, :3], x[0, k : k + 3])])), (9, 2)),
    "empty_range": (lambda x, k, t: torch.randint(k, 7, (4,), device=x.device), (10, 7)),
    "bias": (lambda x, k, t: F.conv1d(x[:, :4], x[:, :4, :2], x[0, : max(k - 3, 3), 0]), (10, 7)),
    "overflow": (lambda x, k, t: x.new_ones(2, dtype=torch.uint8).fill_(k * 30), (10, 9)),
}


def _COPY(pair):
    return pair[0].copy_(pair[1])


@pytest.mark.parametrize("name", ERRORS)
def test_a_size_at_which_eager_raises_gives_its_error(run_on_batches, name):
    fn, last = ERRORS[name]
    stats = run_on_batches(_after_a_write(fn), [*USUAL, last], backend="torch")
    assert stats.replays <= 2


def test_strides_follow_the_sign_of_a_padding(run_on_batches):
    stats = run_on_batches(lambda x, k, t: F.pad(x.mT, (0, 7 - k)), [*USUAL, (10, 7), (10, 9)])
    assert stats.replays == 2


def test_the_stride_of_a_unit_axis_is_not_guessed_from_a_coincidence(run, randn):
    def make(rows, width):
        return (randn(rows, 1, width)[:, :, :4], randn(rows, 1, 4).transpose(0, 1))

    def fn(x, y):
        return x.clone(), x + 1, y.clone(), y * 2

    assert run(fn, make, [(3, 9), (4, 6), (5, 7), (6, 4), (7, 8)], backend="torch").replays


def test_an_index_is_checked_at_a_symbolic_offset(run, randn, device):
    def make(k, last):
        return randn(9, 4), torch.tensor([0, 1, 2, 3, 4, 5, 6, last], device=device), k

    def fn(table, ids, k):
        return table[ids[:2]] + table[ids[k : k + 2]]

    calls = [(2, 7), (3, 7), (4, 7), (5, 7), (6, 99 if device == "cpu" else 7)]
    assert run(fn, make, calls).replays >= 2


def test_a_recorded_call_leaves_the_shared_small_integers(capture, randn):
    step, kept = capture(lambda x, k: kept.append(k + 1) or (x.shape, k is int("5"))), []
    for length, k in USUAL[:2]:
        shape, is_five = step(randn(length), k)
    assert is_five and shape[0] is length and kept[-1] is int("6")


def test_threads_replay_at_their_own_sizes(capture, randn):
    def fn(x, k):
        return (x * k).cumsum(0)

    def work(first):
        barrier.wait()
        with torch.no_grad():
            for length in range(first, first + 30):
                compare_all(step(x := randn(length, 4).double(), first), fn(x, first))

    step, barrier = capture(fn, backend="torch"), threading.Barrier(3)
    for length, k in USUAL:
        step(randn(length, 4).double(), k)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (10, 20, 30)))
    assert step.stats.recordings == 2


def test_a_binding_may_be_dropped_while_another_thread_looks_it_up():
    class Key:
        def __hash__(self):
            if next(turns, False):  # as another thread might, between two lookups
                recent["other"] = 2
            return 0

    recent, key, turns = Lru(1), Key(), iter(())
    recent[key] = 1
    turns = iter([False, True])
    assert recent.get(key) == 1


def test_fuse_replays_a_module_at_new_lengths(backend, randn, device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.LayerNorm(8))
    model.to(device, torch.float64)
    batches = [randn(3, length, 8).double() for length in range(10, 18)]
    with ruda_fusion.fuse(backend=backend) as context:
        got = list(map(model, batches))
    compare_all(got, list(map(model, batches)))
    assert context.stats.replays >= 4
