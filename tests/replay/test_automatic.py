"""A context replays the calls that repeat, unasked, and nothing else about them changes."""

import copy
import gc
import pickle
import sys
import threading
import time
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn

import ruda_fusion
from ruda_fusion.modes import background
from ruda_fusion.replay import automatic, offers, profit
from ruda_fusion.trace.options import Options
from tests.compare import compare
from tests.replay import CALLS

X = torch.linspace(-1, 1, 8).view(2, 4)


def network(layers=2):
    pairs = ((nn.Linear(4, 4), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*(own for pair in pairs for own in pair)).requires_grad_(False)


class Around(nn.Module):
    def __init__(self, inner, body):
        super().__init__()
        self.inner, self.body = inner, body

    def forward(self, x):
        return self.body(self.inner, x)


def run(fn, x=X, calls=CALLS, **options):
    """Call `fn` in one context, compare each result with eager's, and return the stats."""
    with ruda_fusion.fuse(**{"backend": "llvm"} | options) as context:
        results = [fn(x) for _ in range(calls)]
    compare(results, [fn(x)] * calls)
    return context.stats


def test_the_third_call_replays_in_whichever_context_it_comes(backend, device):
    net, x = network().to(device), X.to(device)
    all_stats = [run(net, x, calls=1, backend=backend) for _ in range(4)]
    counts = [(own.recordings, own.replays, own.variants) for own in all_stats]
    assert counts == [(0, 0, 0), (1, 0, 1), (0, 1, 1), (0, 1, 1)]
    first, last = all_stats[0], all_stats[-1]
    assert (last.kernels, last.fused_ops, last.library_ops) == (2, 2, first.library_ops)
    assert (first.reasons, last.reasons) == ({"it has not repeated yet": 1}, {})


def test_a_function_keeps_what_was_learnt_when_it_is_decorated_anew():
    def fn(x):
        return x * 2 + 1

    with ruda_fusion.fuse() as outer:
        for _ in range(CALLS):
            compare(ruda_fusion.fuse(backend="llvm")(fn)(X), X * 2 + 1)
    assert (outer.stats.recordings, outer.stats.replays) == (1, CALLS - 2)


def test_a_decorated_module_is_replayed_once_within_another_context():
    inner = ruda_fusion.fuse(backend="llvm")
    net = inner(network())
    stats = run(net)
    assert (stats.recordings, stats.replays) == (1, CALLS - 2)


def test_the_calls_within_one_that_is_refused_are_replayed():
    net = Around(network(), lambda inner, x: inner(x) * (time.time() > 0))
    stats = run(net, calls=8)
    assert (stats.recordings, stats.replays, stats.variants) == (2 + 1, 4, 1)
    assert any("calls time.time" in reason for reason in stats.reasons)


def test_no_recording_is_spent_within_a_call_that_may_yet_replay():
    stats = run(Around(network(), lambda inner, x: inner(inner(inner(x)))))
    assert (stats.recordings, stats.replays) == (1, CALLS - 2)


@pytest.mark.parametrize("outer", ["function", "module"])
def test_a_loop_within_a_first_call_is_replayed(outer):
    def loop(inner, x):
        return [inner(x) for _ in range(30)]

    net, context = network(), ruda_fusion.fuse(backend="llvm")
    got = context(loop)(net, X) if outer == "function" else context(Around(net, loop))(X)
    compare(got, loop(net, X))
    assert context.stats.replays == 28 - (outer == "module") * automatic.MAX_HELD_BACK


def test_by_default_only_what_pays_is_replayed(monkeypatch):
    assert run(network(8), backend=None).replays == CALLS - 2
    small = run(network(1)[0], calls=100, backend=None)
    assert small.recordings == 0
    assert small.reasons["it has too few ops for a replay to pay"] == 99
    assert run(network(8), torch.ones(2**18, 4), calls=3, backend=None).recordings == 0
    monkeypatch.setattr(profit, "MAX_OPS", 10)
    assert run(network(8), backend=None).recordings == 0


def test_a_recording_never_stores_a_large_result_that_fusion_does_without(monkeypatch):
    monkeypatch.setattr(profit, "HARMLESS_BYTES", 2**20)
    monkeypatch.setattr(profit, "SMALL_BYTES", 0)
    net = Around(None, lambda _, x: (x[:, None] - x).abs().amax(1))
    assert run(net, torch.rand(8), calls=1).recordings == 0
    assert run(net, torch.rand(1024)).recordings == 0


def test_training_in_the_background_is_not_watched_and_soon_not_looked_at(monkeypatch):
    net, assess, assessed = network().requires_grad_(), profit.assess, []
    monkeypatch.setattr(profit, "assess", lambda *a, **k: assessed.append(1) or assess(*a, **k))
    with ruda_fusion.fuse(backend="torch", background=True) as context:
        for _ in range(100):
            net(X).sum().backward()
        assert context.stats.recordings == 0 and len(assessed) < 5 * 15
        with torch.no_grad():
            for _ in range(3):
                net(X)
    assert context.stats.recordings == 1


def test_a_training_step_is_replayed():
    def step(net):
        net.zero_grad()
        (loss := net(X).sum()).backward()
        return loss

    net, context = network().requires_grad_(), ruda_fusion.fuse(backend="llvm")
    twin = copy.deepcopy(net)
    for _ in range(CALLS):
        compare(
            (context(step)(net).item(), net[0].weight.grad),
            (step(twin).item(), twin[0].weight.grad),
        )
    assert context.stats.replays


def test_a_variant_whose_values_never_come_back_is_dropped():
    net = Around(None, lambda _, x: x * x.sum().item())
    with ruda_fusion.fuse(backend="torch") as context:
        for value in range(30):
            compare(net(torch.full((2,), float(value))), torch.full((2,), 2.0 * value * value))
    ((_, site),) = offers._sites[id(net)]._items.items()
    assert (context.stats.variants, site._variants) == (1, [])


def test_nothing_outlives_the_module(without_gc):
    net = network()
    assert run(net).replays
    (site,) = offers._sites[id(net)]._items.values()
    references = [weakref.ref(own) for own in (net, net[0].weight, site._variants[0])]
    del net, site
    assert [own() for own in references] == [None] * 3


@pytest.mark.parametrize("how", ["argument", "variable", "region", "autotune", "debugger"])
def test_ways_to_have_all_python_run(how, monkeypatch):
    def body(inner, x):
        with ruda_fusion.fuse(replay=how != "region"):
            return inner(x)

    options = {"argument": {"replay": False}, "autotune": {"autotune": True}}.get(how, {})
    monkeypatch.setenv("RUDA_FUSION_REPLAY", "0" if how == "variable" else "")
    before = sys.gettrace()
    sys.settrace((lambda *_: None) if how == "debugger" else before)
    try:
        stats = run(Around(nn.Identity(), body), **options)
    finally:
        sys.settrace(before)
    assert stats.replays == 0
    assert how in ("argument", "variable") or any(how in reason for reason in stats.reasons)


def test_options_from_before_there_was_replay_still_load():
    assert Options.__new__(Options, None, "eager", False, False, False, False).replay


def test_a_dump_shows_a_replayed_plan_once_with_its_lines(document):
    net = Around(None, lambda _, x: (x * 2).exp())
    run(net, lines=True)
    with ruda_fusion.fuse(backend="llvm", lines=True) as context:
        net(X), net(X)
    shown = document(context)
    assert (shown["stats"]["replays"], [step["kind"] for step in shown["steps"]]) == (2, ["kernel"])
    numbers = {shown["lines"][call["line"]]["number"] for call in shown["calls"]}
    assert numbers == {net.body.__code__.co_firstlineno}


def test_verify_and_a_dry_run():
    net = network()
    assert run(net, verify=True).replays == CALLS - 2
    with ruda_fusion.fuse(backend="llvm", dry_run=True) as context:
        for _ in range(3):
            net(X)
    assert list(context.stats.reasons) == ["a dry run is active"]


def test_background_never_waits_for_a_replays_plans():
    net, may_compile = network(), threading.Event()
    background.worker().offer(may_compile.wait)
    try:
        stats = run(net, background=True)
    finally:
        may_compile.set()
    assert (stats.recordings, stats.replays, stats.reasons[background.WAITING]) == (1, 0, 3)
    background.worker().jobs.join()
    assert run(net, background=True).replays == CALLS


def test_threads_under_enable():
    net, results = network(), []
    context = ruda_fusion.enable(backend="llvm")
    try:
        work = lambda: results.extend(net(X) for _ in range(10))  # noqa: E731
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        ruda_fusion.disable()
    compare(results, [net(X)] * 30)
    assert context.stats.replays >= 20


def test_hooks_and_a_call_of_the_classs_own_run_once_each():
    class Counted(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x) + 1

    net, seen = Counted(), []
    net.register_forward_hook(lambda *_: seen.append(1))
    assert run(net).replays == CALLS - 2 and len(seen) == CALLS + 1
    net.register_forward_pre_hook(lambda _, args: args[0] * 2)
    assert run(net).replays == CALLS - 1


def test_a_call_that_runs_lazily_has_eagers_frames():
    net = Around(None, lambda *_: [frame.name for frame in traceback.extract_stack()])
    with ruda_fusion.fuse(backend="llvm"):
        got = net(X)
    assert got == net(X)


@pytest.mark.parametrize("level", [1, 4, 5])
def test_a_warning_names_eagers_file(level):
    net = Around(None, lambda _, x: warnings.warn("old", stacklevel=level) or x + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for enabled in (False, *[True] * 6):
            with ruda_fusion.fuse(backend="torch", enabled=enabled):
                net(X)
    assert len(caught) == 7
    if level == 5:  # the caller of the two recorded calls is the watcher
        del caught[2:4]
    assert {own.filename for own in caught} == {caught[0].filename}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_copies_and_tracers_see_a_plain_module():
    net = network()
    assert run(net).replays
    with ruda_fusion.fuse(backend="llvm"):
        assert net._compiled_call_impl is None
        twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
        twins += [torch.fx.symbolic_trace(net) for _ in range(3)]
        if hasattr(torch.jit, "script"):
            twins += [torch.jit.script(net), torch.jit.trace(net, X)]
        got = [twin(X) for twin in twins for _ in range(4)]
    compare(got, [net(X)] * len(got))


def test_torch_compile_sees_through_the_hook_and_its_backend_replays():
    from ruda_fusion.dynamo import backend

    net, graphs = network(), []
    net[0].register_forward_hook(lambda _, args, out: out + 1)
    other = torch.compile(net, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    run(other)
    assert len(graphs) == 1
    ours = torch.compile(net, backend=backend, options={"backend": "llvm"}, fullgraph=True)
    with ruda_fusion.fuse(replay=False) as context:
        compare([ours(X) for _ in range(CALLS)], [net(X)] * CALLS)
    assert context.stats.replays >= CALLS - 3  # PyTorch runs the first call under a mode
    # Now torch.compile is told of each new module, as of this slice.
    slices = Around(network(), lambda inner, x: inner[:2](x))
    assert run(slices).recordings == 1
    other(X)
    assert run(slices).replays == CALLS


def test_a_module_that_is_made_anew_for_a_few_calls_is_recorded_only_once(monkeypatch):
    def solve(steps):
        stepper, x = Around(net, lambda inner, x: inner(x)), X
        for _ in range(steps):
            x = stepper(x)
        return x

    def stats_of(steps):
        with ruda_fusion.fuse() as context:
            got = solve(steps)
        compare(got, solve(steps))
        return context.stats.recordings, context.stats.replays

    net = torch.tanh
    monkeypatch.setattr(profit, "ON_A_CPU", profit.ON_A_CPU._replace(overhead=0))
    assert [stats_of(5) for _ in range(3)] == [(1, 3), (0, 0), (0, 0)]
    recordings, replays = stats_of(3 * automatic.CALLS_TO_PAY)
    assert recordings == 1 and replays >= automatic.CALLS_TO_PAY / 2


def test_a_module_that_outlives_its_context_does_not_hold_the_next_one_back(monkeypatch):
    monkeypatch.setattr(profit, "ON_A_CPU", profit.ON_A_CPU._replace(overhead=0))
    assert [run(network(), calls=3, backend=None).replays for _ in range(3)] == [1, 1, 1]


def test_a_death_that_the_collector_finds_holds_nothing_back(monkeypatch, without_gc):
    """When the collector runs depends on what was compiled, and so on the disk cache."""

    def replays():
        with ruda_fusion.fuse() as context:
            net = Around(torch.tanh, lambda inner, x: inner(x))
            vars(net)["cycle"] = net
            for _ in range(3):
                net(X)
            del net
            gc.collect(0)
        return context.stats.replays

    monkeypatch.setattr(profit, "ON_A_CPU", profit.ON_A_CPU._replace(overhead=0))
    assert [replays(), replays()] == [1, 1]
