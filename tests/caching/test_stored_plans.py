"""A second process runs no pass, and a stored plan never serves what it was not made for."""

import dataclasses
import functools
import importlib
import logging
import os
import stat
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion as rf
from ruda_fusion import compiler
from ruda_fusion.caching import package, store
from ruda_fusion.cli import main
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.lowering import probe
from ruda_fusion.planning import drafts
from tests.compare import compare

pytestmark = pytest.mark.usefixtures("stored_plans")


@pytest.fixture
def anew(passes, monkeypatch):
    """A function that runs a program as a new process would. It returns how often passes ran."""

    def run(program, *args, backend="numpy", tolerance=None, **options):
        rf.context.engine.forget_plans()
        monkeypatch.setattr(BACKENDS[backend], "_cache", KernelCache())
        passes.clear()
        with rf.fuse(backend=backend, **options) as context:
            got = program(*args)
        compare(got, program(*args), tolerance=tolerance)
        run.stats = context.stats
        assert context.stats.kernels
        return len(passes)

    return run


def chain(x, scale=2.5):
    return (x * scale + 1).abs().amax(1)


def plans_in(folder):
    return list(folder.rglob("*.plans"))


@pytest.mark.parametrize("backend", ["llvm", "numpy"], indirect=True)
def test_a_plan_is_made_once_and_takes_any_scalars(anew, backend):
    x = torch.randn(5, 7)
    runs = [anew(chain, x, scale, backend=backend, tolerance=0) for scale in (2.5, 2.5, 2.75)]
    assert (runs, anew.stats.compiled) == ([1, 0, 0], 0)


def test_a_slow_probe_runs_once_for_each_layout(anew, set_features, monkeypatch):
    set_features(convolution_prefers_channels_last=True)
    probed, run = [], probe._result_layouts
    monkeypatch.setattr(
        probe, "_result_layouts", lambda *args: probed.append(str(args[1].func)) or run(*args)
    )

    def gradients(x, weight):
        return torch.autograd.grad(F.conv2d(x, weight, groups=4).abs().sum(), (x, weight))

    def probes(layout):
        probed.clear()
        compiler._inferrer._known.clear()
        x = torch.randn(2, 4, 9, 9).contiguous(memory_format=layout)
        anew(gradients, x.requires_grad_(), torch.randn(4, 1, 3, 3, requires_grad=True))
        return probed.count("aten.convolution_backward.default")

    layouts = [torch.contiguous_format, torch.channels_last]
    assert list(map(probes, 2 * layouts)) == [1, 1, 0, 0]


X = torch.arange(24.0).reshape(4, 6) - 7
FLAT = torch.arange(30.0)
# Each differs from the one before it in one respect.
RELATIVES = {
    "first": lambda: chain(X),
    "size": lambda: chain(X[:3]),
    "strides": lambda: chain(X.t().contiguous().t()[:3]),
    "offset 1": lambda: chain(FLAT[1:25].view(4, 6)),
    "offset 2": lambda: chain(FLAT[2:26].view(4, 6)),
    "type": lambda: chain(X.double()),
    "integer scalar": lambda: chain(X.double(), 7),
    "rows": lambda: X[:, :4].amax(1),
    "columns": lambda: X[:, :4].amax(0),
    "op": lambda: X[:, :4].amin(0),
    "square": lambda: X**2,
    "cube": lambda: X**3,
    "one operand twice": lambda: FLAT[:24].view(4, 6) - FLAT[:24].view(4, 6),
    "two operands": lambda: FLAT[:24].view(4, 6) - X,
    "one result": lambda: X.neg().abs(),
    "two results": lambda: ((y := X.neg()), y.abs()),
    "floor": lambda: X.div(X.abs() + 3.5, rounding_mode="floor"),
    "trunc": lambda: X.div(X.abs() + 3.5, rounding_mode="trunc"),
    "left": lambda: F.pad(X, (1, 0)),
    "right": lambda: F.pad(X, (0, 1)),
}


def test_no_plan_serves_a_relative_of_its_trace(anew):
    assert [name for name, own in RELATIVES.items() if not anew(own, tolerance=0)] == []
    assert [name for name, own in RELATIVES.items() if anew(own, tolerance=0)] == []


def test_the_key_covers_the_settings(anew, monkeypatch, set_features, request):
    def program():
        return X.long() / 3

    assert [anew(program), anew(program, numerics="fast")] == [1, 1]
    assert anew(program, verify=True, lines=True, replay=False) == 0
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.float32))
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    target = dataclasses.replace(BACKENDS["numpy"].target, stream_tile=8)
    changes = [
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.set_num_threads(torch.get_num_threads() + 1),
        lambda: monkeypatch.setattr(drafts, "source_digest", lambda: "another release's"),
        lambda: monkeypatch.setattr(torch, "__version__", "2.99"),
        lambda: monkeypatch.setattr(BACKENDS["numpy"], "target", target),
        lambda: set_features(divides_by_reciprocal=True),
    ]
    assert [(change(), anew(program), anew(program))[1:] for change in changes] == [(1, 0)] * 6


def test_a_stored_plan_keeps_its_guards(anew):
    def program(sizes):
        results = []
        for rows in sizes:
            results.append(torch.cat([X[:rows, 1:], -X[:rows]], 1).roll(2, 0))
            rf.sync()
        return results

    assert anew(program, [4, 3], tolerance=0) == 2
    assert anew(program, [4, 3], tolerance=0) == 0
    assert anew(program, [4, 3, 2, 1], tolerance=0) >= 1


def test_a_library_step_that_a_rule_has_changed(anew, set_features, monkeypatch):
    set_features(convolution_prefers_channels_last=True)
    x, w, b = (torch.randint(-2, 3, s).bfloat16() for s in ([2, 8, 5, 5], [8, 8, 3, 3], [8]))
    for padding, runs in ((1, 1), (1, 0), (2, 1)):
        assert anew(lambda p: F.conv2d(x + 1, w, b, 1, p).relu(), padding, tolerance=0) == runs
        assert (anew.stats.library_ops, anew.stats.eager_ops) == (1, 0)


def test_a_replay_with_symbols_and_opaque_ops(anew):
    def program(descending):
        def step(x):
            return (x * 2).sort(descending=descending).values.neg()

        step = rf.fuse(backend="numpy")(step) if rf.context.binary.module.journals() else step
        return [step(FLAT[:length].flip(0)) for length in (5, 6, 7, 8, 9)]

    assert anew(program, True, tolerance=0) and anew.stats.replays
    assert anew(program, True, tolerance=0) == 0 and anew.stats.replays
    anew(program, False, tolerance=0)


def test_a_plan_outlives_its_kernels(anew, stored_plans):
    anew(chain, X)
    for path in stored_plans.rglob("*.kernels"):
        path.unlink()
    assert (anew(chain, X), anew.stats.compiled) == (0, 1)


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda p: p.chmod(0o666)]
)
def test_a_plan_that_cannot_be_trusted_is_made_again(anew, stored_plans, damage):
    anew(chain, X)
    (path,) = plans_in(stored_plans)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    damage(path)
    assert [anew(chain, X), anew(chain, X)] == [1, 0]


def test_the_passes_run_for_whoever_logs_them(anew, caplog):
    anew(chain, X)
    with caplog.at_level(logging.DEBUG, "ruda_fusion.passes"):
        assert anew(chain, X) == 1
    assert "after group_into_kernels" in caplog.text


def test_the_digest_follows_the_source(tmp_path, monkeypatch):
    def digest(imported_ns):
        monkeypatch.setattr(package, "IMPORTED_NS", imported_ns)
        return package.source_digest.__wrapped__()

    later = time.time_ns() + 10**12
    monkeypatch.setattr(package, "_FOLDER", tmp_path)
    assert digest(later) is None
    (path := tmp_path / "rule.py").write_text("one")
    first, status = digest(later), path.stat()
    path.write_text("two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len({None, first, digest(later)}) == 3
    assert digest(status.st_ctime_ns) is None, "this process may have imported either"


TARGET = """
import torch
from torch import nn

def serve(device):
    net = nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.LayerNorm(9)).requires_grad_(False)
    return (lambda x: net(x + 1) if (x > 0).all() else None), (torch.ones(4, 9),)

def train(device):
    net = nn.Sequential(nn.Linear(9, 9), nn.Tanh())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)

    def step(x):
        net(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, (torch.ones(4, 9),)
"""


@pytest.mark.parametrize("name, options", [("serve", []), ("train", ["--run"])])
def test_warm_reaches_the_replays(name, options, passes, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planned.py").write_text(TARGET)
    assert main(["warm", f"planned:{name}", "--backend", "numpy", "--device", "cpu", *options]) == 0
    assert len(store.usage()["plans"]) == len(passes) > 0
    rf.context.engine.forget_plans()
    passes.clear()
    fn, args = getattr(importlib.import_module("planned"), name)("cpu")
    context = rf.fuse(backend="numpy")
    for _ in range(7):
        context(fn)(*args)
    assert context.stats.replays >= 4 and not passes


def test_the_same_bits_from_a_stored_plan():
    def run():
        rf.context.engine.forget_plans()
        torch.manual_seed(0)
        net = nn.Sequential(nn.GELU(), nn.LayerNorm(300), nn.Softmax(-1)).requires_grad_(False)
        with rf.fuse(backend="llvm") as context:
            return [net(torch.randn(rows, 300)) for rows in (9, 20, 31, 42)], context.stats.replays

    (first, replays), (second, _) = run(), run()
    assert replays and all(map(torch.equal, first, second))
