"""A large first call compiles little, and kernels take over at a call that only counts decide."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import ruda_fusion as rf
from ruda_fusion import compiler
from ruda_fusion.codegen import BACKENDS, pool
from ruda_fusion.modes import tiering
from ruda_fusion.replay import profit
from tests.compare import compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

STEPS = [torch.tanh, torch.sigmoid, torch.erf, torch.abs, torch.relu]


class Net(nn.Module):
    """Each step is a trace of its own, and the last one comes in three layers."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        for step in [*STEPS, *STEPS[-1:] * 2]:
            x = step(x * 0.75) @ self.weight
        return x


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    """numpy's kernels are quick to compile. It is made the default, and worth it at any size."""
    monkeypatch.setattr(tiering, "TRACES_AT_ONCE", 2)
    monkeypatch.setattr(compiler, "backend_for", lambda *_: BACKENDS["numpy"])
    monkeypatch.setattr(BACKENDS["numpy"], "min_op_bytes", 0)
    monkeypatch.setattr(BACKENDS["numpy"], "pays", lambda *_: True)
    monkeypatch.setattr(profit, "ON_A_CPU", profit.ON_A_CPU._replace(overhead=0))
    yield
    rf.context.engine.forget_plans()


@pytest.fixture
def batches(monkeypatch):
    """The number of traces in each call of the compiler."""

    def noting(requests, *rest, **more):
        sizes.append(len(requests))
        return original(requests, *rest, **more)

    sizes, original = [], compiler.compile_traces
    monkeypatch.setattr(compiler, "compile_traces", noting)
    return sizes


def waiting(stats):
    return sum(n for (_, why), n in stats.eager_reasons.items() if why == tiering.NOT_REPEATED)


def calls(count, **options):
    """The stats of each call, in a context of its own."""
    net, x, found = Net().requires_grad_(False), torch.randn(4, 8), []
    for _ in range(count):
        with rf.fuse(**options) as context:
            y = net(x)
        compare(y, net(x))
        found.append(context.stats)
    return found


def test_what_a_replay_replaces_is_never_compiled(batches):
    first, second, third = calls(3)
    assert (first.kernels, waiting(first), second.recordings, third.replays) == (2, 10, 1, 1)
    assert (batches, third.kernels, third.eager_ops) == ([1, 1, 1], 7, 0)


def test_without_a_replay_all_are_compiled_together(batches, monkeypatch):
    monkeypatch.setattr(profit, "MAX_OPS", 0)
    assert [own.kernels for own in calls(3)] == [2, 4, 7]
    assert batches == [1, 1, 3]


def test_the_bits_do_not_depend_on_the_caches(stored_plans, passes, monkeypatch):
    def run():
        rf.context.engine.forget_plans()
        passes.clear()
        with rf.fuse() as context:
            return [(own(x), waiting(context.stats)) for own in [copy.deepcopy(net)] * 4]

    monkeypatch.setattr(profit, "MAX_OPS", 0)
    net, x = Net().requires_grad_(False), torch.randn(4, 8)
    cold, warm = run(), run()
    assert not passes and [count for _, count in cold] == [10, 16, 16, 16]
    compare(warm, cold, tolerance=0)


def test_a_backward_pass_waits_for_its_replay(passes):
    net, x = Net(), torch.randn(4, 8)
    twin, counts = copy.deepcopy(net), []
    for _ in range(4):
        net.weight.grad = twin.weight.grad = None
        with rf.fuse() as context:
            net(x).sum().backward()
        twin(x).sum().backward()
        counts.append(len(passes))
    compare(net.weight.grad, twin.weight.grad)
    # The third is what is still pending when the backward pass has returned.
    assert counts[:2] == [3, 3] and context.stats.replays == 2 and not waiting(context.stats)


def test_the_backward_pass_of_a_recorded_call_waits_too(passes, monkeypatch):
    """In the first call it joins what is still pending, and so has other traces."""
    monkeypatch.setattr(tiering, "TRACES_AT_ONCE", 100)
    monkeypatch.setattr(
        BACKENDS["numpy"], "target", replace(BACKENDS["numpy"].target, recomputed_bytes=0)
    )
    net, x, counts = Net(), torch.randn(4, 8), []
    for _ in range(2):
        with rf.fuse() as context:
            net(x).sum().backward()
        counts.append(len(passes))
    # One is what is still pending when the backward pass has returned.
    assert counts[1] == counts[0] + 1 and context.stats.recordings and waiting(context.stats)


def test_a_loop_within_one_call_takes_over(monkeypatch):
    class Loop(Net):
        def forward(self, x):
            return [super(Loop, self).forward(x) for _ in range(6)]

    monkeypatch.setattr(tiering, "MAX_RUNS", 5)
    net, x = Loop().requires_grad_(False), torch.randn(4, 8)
    with rf.fuse() as context:
        got = net(x)
    compare(got, net(x))
    assert 0 < waiting(context.stats) <= 3 * 10


@pytest.mark.parametrize("option", ["backend", "verify", "lines", "replay", "dry_run"])
def test_some_options_compile_at_once(option):
    net, x = Net().requires_grad_(False), torch.randn(4, 8)
    with rf.fuse(**{option: {"backend": "numpy", "replay": False}.get(option, True)}) as context:
        _result = net(x)
    assert context.stats.kernels == 7


def test_what_follows_the_call_does_not_wait():
    net, x = Net().requires_grad_(False), torch.randn(4, 8)
    with rf.fuse() as context:
        y = net(x).neg().exp()
    compare(y, net(x).neg().exp())
    assert (context.stats.kernels, waiting(context.stats)) == (3, 10)


def test_long_traces_wait_sooner(monkeypatch):
    monkeypatch.setattr(tiering, "RESULTS_AT_ONCE", 3)
    assert calls(1)[0].kernels == 1


def test_a_trace_that_would_need_much_memory_does_not_wait(monkeypatch):
    monkeypatch.setattr(tiering, "HUGE_BYTES", 4 * 8 * 4)
    assert calls(1)[0].kernels == 7


class Large(Net):
    def __init__(self):
        super().__init__()
        self.unused = nn.ModuleList(nn.Identity() for _ in range(tiering.MANY_PARTS))


@pytest.fixture
def _on_a_gpu(monkeypatch):
    target = replace(BACKENDS["numpy"].target, is_gpu=True)
    monkeypatch.setattr(BACKENDS["numpy"], "target", target)


@pytest.mark.usefixtures("_on_a_gpu")
@pytest.mark.parametrize(("kind", "kernels"), [(Net, 3), (Large, 0)])
def test_on_a_gpu_a_large_first_call_compiles_nothing(kind, kernels):
    net, x = kind().requires_grad_(False), torch.randn(4, 8)
    with rf.fuse() as context:
        y = net(x).neg().exp()
    compare(y, net(x).neg().exp())
    assert context.stats.kernels == kernels


def test_on_a_cpu_a_large_first_call_compiles_its_first_traces():
    net, x = Large().requires_grad_(False), torch.randn(4, 8)
    with rf.fuse() as context:
        _result = net(x)
    assert context.stats.kernels == 2


@pytest.mark.usefixtures("_on_a_gpu")
def test_a_loop_after_a_large_first_call_takes_over():
    net, x = Large().requires_grad_(False), torch.randn(4, 8)

    def program():
        y = net(x)
        for _ in range(6):
            y = y.neg().tanh() @ net.weight
        return y

    with rf.fuse() as context:
        got = program()
    compare(got, program())
    assert context.stats.kernels == 4


@pytest.mark.parametrize("is_busy", [False, True])
def test_an_optimizer_is_drafted_while_workers_compile(stored_plans, passes, monkeypatch, is_busy):
    """It only fills the cache, so the steps are the same, and no pass runs twice."""

    def train(net, count):
        optimizer, counts = torch.optim.Adam(net.parameters(), foreach=True), []
        for _ in range(count):
            loss = net(x).sum()
            counts.append(len(passes))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(len(passes))
        return counts

    monkeypatch.setattr(pool, "is_busy", lambda: is_busy)
    net, x = Net(), torch.randn(4, 8)
    twin = copy.deepcopy(net)
    with rf.fuse() as context:
        *_, before, after_forward, after_update = train(net, 3)
    train(twin, 3)
    compare(net.weight, twin.weight)
    assert context.stats.replays == 2 and after_update - before == 3
    assert after_forward - before == 1 + is_busy


def test_a_model_may_have_children_that_are_no_modules():
    net, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    net._modules["activation"] = torch.relu
    with rf.fuse():
        got = net(x)
    compare(got, net(x))


def test_the_parts_of_a_backward_pass_are_drafted_with_the_first(stored_plans, passes, monkeypatch):
    def noting(requests, *rest, **more):
        before = len(passes)
        compiled = original(requests, *rest, **more)
        drafted.append(len(passes) - before)
        return compiled

    net, x = nn.Sequential(Net(), Net()), torch.randn(4, 8)
    net[1].weight.register_hook(lambda gradient: None)  # it ends a part
    twin, drafted, original = copy.deepcopy(net), [], compiler.compile_traces
    monkeypatch.setattr(pool, "is_busy", lambda: True)
    monkeypatch.setattr(compiler, "compile_traces", noting)
    for _ in range(4):
        net.zero_grad()
        with rf.fuse():
            y = net(x)
            drafted.clear()
            y.backward(x)
    twin(x).backward(x)
    compare(net[0].weight.grad, twin[0].weight.grad)
    assert drafted == [2, 0]


@pytest.mark.usefixtures("_on_a_gpu")
def test_what_is_pending_at_a_first_recording_is_not_compiled(passes, monkeypatch):
    monkeypatch.setattr(tiering, "MANY_PARTS", 1)
    net, x = Net(), torch.randn(4, 8)
    optimizer = torch.optim.Adam(net.parameters(), foreach=True)
    with rf.fuse() as context:
        for _ in range(2):
            optimizer.zero_grad()
            net(x.requires_grad_()).backward(x.detach())
            optimizer.step()
    assert context.stats.recordings == 2 and not passes
