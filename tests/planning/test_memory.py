"""Values take turns in memory, and nothing that the program can still see is overwritten."""

import copy
import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import pad

import ruda_fusion as rf
from ruda_fusion import compiler
from ruda_fusion.cli.bench.timing import peak_bytes
from ruda_fusion.engine import memory
from ruda_fusion.replay.cuda_graphs import memory as graph_memory
from tests.compare import check_against_eager, compare
from tests.differential.fuzz.check import fuzz
from tests.replay import compiled_graph

ROWS, COLUMNS = 8192, 32
ACTIVATION = 4 * ROWS * COLUMNS
GPU = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.fixture
def x(device):
    return torch.randn(ROWS, COLUMNS, device=device)


@pytest.fixture
def w(device):
    return torch.randn(COLUMNS, COLUMNS, device=device)


@pytest.fixture(autouse=True)
def _activations_are_worth_reusing(set_limit):
    set_limit("MIN_DONATED_BYTES", ACTIVATION)


def peak(fn, backend, device):
    """In activations, once the results are known to be eager's."""
    check_against_eager(fn, backend)
    return round(peak_bytes(rf.fuse(backend=backend)(fn), device) / ACTIVATION)


IN_PLACE = {
    "a chain": lambda y: y.relu() * 2,
    "in-place ops": lambda y: y.relu_().add_(1) * 2,
    "whole rows": lambda y: y.softmax(1),
    "another type": lambda y: (y * 8).int(),
}


@pytest.mark.parametrize("backend", ["numpy", "driver", GPU], indirect=True)
@pytest.mark.parametrize("case", IN_PLACE)
def test_a_result_takes_the_memory_of_a_donatable_input(backend, device, x, w, case):
    assert peak(lambda: IN_PLACE[case](x @ w), backend, device) == 1


@pytest.mark.usefixtures("without_gc", "fresh_plans")
@pytest.mark.parametrize("backend", ["torch", "numpy", "llvm", GPU], indirect=True)
def test_no_memory_waits_for_the_garbage_collector(backend, device):
    # The first round compiles, and the second finds its plans.
    for _ in range(2):
        x, w = torch.randn(64, 64, device=device), torch.randn(64, 64, device=device)
        with rf.fuse(backend=backend) as context:
            y = ((x + 1) @ w).relu().sort().values * 2
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, w, y)]
        del x, w, y
        assert [storage.expired() for storage in storages] == [True] * 3
    assert context.stats.library_ops == 2


def test_a_fused_result_dies_in_its_turn(backend, device, x):
    def fn():
        y = x + 1
        for _ in range(3):
            y[0, 0].item()
            y = y * 2
        return y

    assert peak(fn, backend, device) == 1


def test_a_result_takes_memory_that_an_earlier_kernel_is_done_with(backend, device, x, w):
    assert peak(lambda: x.flip(0) - (x @ w).amax(), backend, device) == 1


@pytest.mark.parametrize("backend", ["numpy", "llvm", GPU], indirect=True)
def test_a_replay_peaks_no_higher_than_its_widest_layer(backend, device, x):
    widths = [COLUMNS * factor for factor in (1, 4, 4, 1, 3, 6, 1)]
    weights = [torch.randn(a, b, device=device) / a for a, b in itertools.pairwise(widths)]

    def fn(x):
        for weight in weights:
            x = (x @ weight).roll(1, 0)
        return x

    step = rf.capture(fn, backend=backend)
    for _ in range(3):
        compare(step(x), fn(x), tolerance=1e-4)
    assert step.stats.replays == 1
    assert peak_bytes(lambda: step(x), device) <= 12.1 * ACTIVATION
    (segment,) = compiled_graph(step).segments
    assert graph_memory.peak_bytes(segment.plan, segment.trace) == 12 * ACTIVATION


def test_a_temporary_borrows_the_memory_of_a_later_result(backend, device, x):
    def fn():
        rows = x[::2].cumsum(1)
        return x - (rows.flip(0) * rows).amax()

    assert check_against_eager(fn, backend).kernels >= 3
    assert peak_bytes(rf.fuse(backend=backend)(fn), device) < 1.25 * ACTIVATION


ELSEWHERE = {
    "reversed": lambda y: y.flip(0) * 2,
    "transposed": lambda y: y.t().contiguous(),
    "neighbours": lambda y: y + y.roll(1, 0),
    "one row for all": lambda y: y - y[0],
    "read again later": lambda y: (z := y * 2, y.flip(0) - z.amax()),
    "two results": lambda y: (y * 2, y + 1),
    "a part": lambda y: y[: ROWS // 2] * 2,
    "narrower": lambda y: y.view(torch.int16)[:, :COLUMNS].int(),
}


@pytest.mark.parametrize("backend", ["numpy", "interpreter", GPU], indirect=True)
def test_a_kernel_that_overwrites_its_input_waits_for_its_loads(backend, x, w, document):
    with rf.fuse(backend=backend) as context:
        got = (x @ w).relu() * 2
        got @ w
    compare(got, (x @ w).relu() * 2)
    dump = document(context)
    assert [step["inputs"] for step in dump["steps"]] == [[], [0], [1]]
    assert backend == "numpy" or "debug_barrier" in dump["kernels"][0]["source"]


@pytest.mark.parametrize("case", ELSEWHERE)
def test_an_input_is_not_overwritten_before_its_last_read(backend, x, w, case):
    assert check_against_eager(lambda: ELSEWHERE[case](x @ w), backend).fused_ops


def swapped_channels(image):
    return (image + 1).flip(1)


# What to do with a tensor of rows of three, its type, and whether a result may take it over.
SCHEDULED = {
    "a bundle": (lambda y: (y * 2, torch.randn(7, device=y.device) + 1), torch.float32, True),
    "a bundle whose parts share it": (lambda y: (y * 2, y[:5].flip(0) + 1), torch.float32, False),
    "runs": (swapped_channels, torch.float32, True),
    "words": (swapped_channels, torch.uint8, True),
    "a loose mask": (lambda y: pad((y + 1).view(-1, 96)[:, 1:], (1, 0)), torch.float32, True),
    "a shifted loose mask": (lambda y: pad(y.view(-1, 96), (1, -1)) + 1, torch.float32, False),
    "a scan": (lambda y: y.view(4, -1).cumsum(1, dtype=y.dtype), torch.int32, True),
}


@pytest.mark.parametrize(
    "backend", [pytest.param("interpreter", marks=pytest.mark.exhaustive), GPU], indirect=True
)
@pytest.mark.parametrize("case", SCHEDULED)
def test_reuse_under_each_schedule(backend, device, set_limit, case):
    set_limit("MIN_DONATED_BYTES", 2**17)
    fn, dtype, reused = SCHEDULED[case]
    x = (torch.rand(2**17, 3) * 100).to(device, dtype)
    torch.manual_seed(0)
    with rf.fuse(backend=backend) as context:
        given = [x.sort(0).values]
        address = memory.address_of(memory.storage_of(given[0]))
        got = fn(given.pop())
    torch.manual_seed(0)
    compare(got, fn(x.sort(0).values), tolerance=0)
    assert context.stats.kernels == 1
    assert ((got[0] if isinstance(got, tuple) else got).data_ptr() == address) == reused


@pytest.mark.parametrize("backend", ["numpy-small", "driver"], indirect=True)
def test_random_programs_that_reuse_all_they_can(backend, set_limit):
    set_limit("MIN_DONATED_BYTES", 1)
    assert fuzz(40, "cpu", backend, seed=1)["programs"] == 40


def of_storage(storage):
    return torch.empty(0, device=storage.device).set_(storage)


# How to hold on to a tensor's memory, and how to read it again.
HOLDERS = {
    "the tensor": (lambda y: y, lambda held: held),
    "a view": (lambda y: y[3], lambda held: held),
    "a shallow copy": (copy.copy, lambda held: held),
    "its storage": (lambda y: y.untyped_storage(), of_storage),
    "its storage, unseen": (memory.storage_of, of_storage),
    "a capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "a pending op": (lambda y: y + 1, lambda held: held),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_is_held_is_not_overwritten(backend, x, w, holder):
    hold, read = HOLDERS[holder]

    def fn():
        y = x @ w
        held, y = hold(y), y * 2
        return y @ w, y, read(held)

    check_against_eager(fn, backend)


def test_what_autograd_saved_is_not_overwritten(backend, x, w):
    def fn():
        leaf = x.clone().requires_grad_()
        ((leaf @ w).sin() @ w).backward(x)
        return leaf.grad

    check_against_eager(fn, backend, tolerance=1e-3)


def test_memory_from_before_the_context_is_left_alone(backend, x):
    given = [x.clone()]
    address = given[0].data_ptr()
    with rf.fuse(backend=backend):
        y = given.pop() * 2
    compare(y, x * 2)
    assert y.data_ptr() != address


@pytest.mark.gpu
@pytest.mark.parametrize("pending", [False, True])
def test_memory_of_another_stream_is_left_alone(pending):
    x, side = torch.randn(ROWS, COLUMNS, device="cuda"), torch.cuda.Stream()
    w = torch.randn(COLUMNS, COLUMNS, device="cuda")

    def fn():
        with torch.cuda.stream(side):
            y = x + 1 if pending else x @ w
        # Not through `torch.cuda.Stream`'s own method, which is a barrier.
        torch.Stream.wait_stream(torch.cuda.current_stream(), side)
        return y * 2

    torch.cuda.synchronize()
    assert peak(fn, "triton", "cuda") == 2


@pytest.mark.usefixtures("fresh_plans")
def test_sizes_too_small_to_reuse_count_toward_a_symbol(backend, device, set_limit, monkeypatch):
    set_limit("MIN_DONATED_BYTES", 4096)
    runs, optimise = [], compiler.optimise
    monkeypatch.setattr(compiler, "optimise", lambda *args: runs.append(args) or optimise(*args))
    for length in (512, 2048, 3072, 4096):
        x = torch.randn(length, device=device)
        check_against_eager(lambda x=x: x.sort().values * 2, backend)
    assert len(runs) == 2
