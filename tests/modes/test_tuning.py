"""`autotune=True`. The clock is scripted here, so that no outcome depends on a real timing."""

import itertools

import pytest
import torch

import ruda_fusion
from ruda_fusion import compiler, context
from ruda_fusion.devices import DEVICES
from ruda_fusion.engine.memory import flat_tensor
from ruda_fusion.modes.autotune import throughput, tuner
from ruda_fusion.modes.autotune.scratch import Scratch
from tests.compare import compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

BACKENDS_WITH_TILES = pytest.mark.parametrize(
    "backend",
    [
        "numpy-small",
        pytest.param("interpreter-small", marks=pytest.mark.exhaustive),
        pytest.param("triton", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


class Clock:
    """Runs each call twice, and takes the time from `script`."""

    def __init__(self):
        self.calls = 0
        self.script = (0.5**count for count in itertools.count())

    def __call__(self, call, *_):
        call()
        call()
        self.calls += 1
        # Restoring inputs is free.
        return 0 if call.__name__ == "restore" else next(self.script)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """By default each schedule beats the one before, so the tuner walks as far as it may."""
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path))
    scripted, figures = Clock(), throughput.Throughput(((1, 1e-300),), 1, 1, 1e-300, 1)
    for kind in DEVICES.values():
        monkeypatch.setattr(kind, "seconds", scripted)
        monkeypatch.setattr(kind, "host_seconds", scripted)
    monkeypatch.setattr(throughput, "measure", lambda device: figures)
    return scripted


def sources(finished, document):
    return [kernel["source"] for kernel in document(finished)["kernels"]]


def run(fn, args, backend):
    with ruda_fusion.fuse(backend=backend, autotune=True) as finished:
        got = fn(*args)
    compare(got, fn(*args))
    return finished


PROGRAMS = {
    "stream": lambda x: (x * 2).relu(),
    "transpose": lambda x: (x + 1).t().contiguous(),
    "broadcast": lambda x: x - x[0],
    "rows": lambda x: x.softmax(1),
    "columns": lambda x: x.amax(0),
    "scan": lambda x: x.gt(0).cumsum(1),
}


@BACKENDS_WITH_TILES
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_hot_kernel_gets_another_schedule(backend, device, name, clock, document, monkeypatch):
    monkeypatch.setattr(tuner, "MAX_MOVES", 2)
    x = torch.randn((700, 1100) if device == "cuda" else (12, 44), device=device)
    first = run(PROGRAMS[name], [x], backend)
    assert clock.calls == 0
    *_, last = (run(PROGRAMS[name], [x], backend) for _ in range(tuner.HOT_RUNS))
    timed = clock.calls
    assert timed > 1
    # Triton's number of warps is no part of the source, and numpy's blocks are.
    assert backend == "triton" or sources(first, document) != sources(last, document)
    run(PROGRAMS[name], [x], backend)
    assert clock.calls == timed


@BACKENDS_WITH_TILES
def test_writes_in_place_happen_once(backend, device, clock):
    table = torch.randn(9, 16, device=device)
    rows = torch.zeros(4, dtype=torch.int64, device=device)
    total = torch.zeros(4, 16, device=device)
    want = total.clone()
    for step in range(1, 9):
        with ruda_fusion.fuse(backend=backend, autotune=True):
            # Run once too often, it would leave the table.
            rows += 1
            total += table[rows]
        want += table[step]
    assert clock.calls
    compare((rows, total), (torch.full_like(rows, 8), want), tolerance=0)


@pytest.mark.parametrize(
    "backend", ["numpy-small", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
def test_later_kernels_are_timed_on_sums_that_were_added_once(backend, device, clock, monkeypatch):
    """On a GPU, a count that indexes a table would otherwise fail an assertion."""
    at = torch.arange(40, device=device) % 4
    ones, counts, run_step = torch.ones_like(at), [], Scratch.run

    def spy(scratch, plan, position):
        run_step(scratch, plan, position)
        (written,) = plan.template.steps[position].written
        counts.append(flat_tensor(scratch._buffers[written], torch.int64).tolist())

    monkeypatch.setattr(Scratch, "run", spy)
    for _ in range(tuner.HOT_RUNS):
        degrees = at.new_zeros(4)
        with ruda_fusion.fuse(backend=backend, autotune=True):
            degrees.index_add_(0, at, ones)
        assert degrees.tolist() == [10] * 4
    assert counts == [[10] * 4]


def test_the_winner_is_remembered_on_disk(stand_ins, clock, document):
    x = torch.randn(12, 44)
    runs = [run(PROGRAMS["transpose"], [x], "numpy-small") for _ in range(tuner.HOT_RUNS + 1)]
    context.engine.forget_plans()
    timed = clock.calls
    again = [run(PROGRAMS["transpose"], [x], "numpy-small") for _ in range(tuner.HOT_RUNS + 1)]
    assert sources(again[0], document) == sources(runs[-1], document) != sources(runs[0], document)
    assert clock.calls == timed


def test_a_kernel_at_the_floor_is_left_alone(stand_ins, clock):
    clock.script = itertools.repeat(1e-300)
    for _ in range(tuner.HOT_RUNS + 1):
        run(PROGRAMS["stream"], [torch.randn(12, 44)], "numpy-small")
    assert clock.calls == 1


@pytest.mark.parametrize("named", [False, True])
def test_ops_run_in_pytorch_where_that_is_faster(clock, monkeypatch, named):
    best = compiler.backend_for(torch.device("cpu"), None)
    monkeypatch.setattr(best, "pays", lambda *_: True)
    x = torch.zeros(max(2**20, best.min_op_bytes // 4))
    for step in range(1, 2 * tuner.HOT_RUNS):
        with ruda_fusion.fuse(backend="numpy" if named else None, autotune=True) as finished:
            x.add_(1).abs_()
        assert x.min() == x.max() == step
    reasons = {reason for _, reason in finished.stats.eager_reasons}
    assert reasons == (set() if named else {tuner.UNFUSED})


def test_tuning_without_memory_changes_nothing(stand_ins, clock, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuner, "Scratch", fail)
    for _ in range(tuner.HOT_RUNS + 1):
        assert run(PROGRAMS["rows"], [torch.randn(4, 6)], "numpy-small").stats.kernels == 1


@pytest.mark.gpu
def test_tuning_by_the_real_clock(monkeypatch, tmp_path, caplog):
    caplog.set_level("DEBUG", tuner.__name__)
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path))
    x = torch.randn(2049, 2051, device="cuda")
    for _ in range(tuner.HOT_RUNS + 1):
        run(lambda x: (x * 2 + 1).t().contiguous(), [x], None)
    # The kernel's schedule, unless it is at the floor, and the verdict on the plan.
    assert len(list(tmp_path.glob("store/*/*.tuning"))) in (1, 2)
