"""Each failure ends in eager's result or a clear error, and spares the work beside it."""

import dataclasses
import os
import signal
import sys
import warnings

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion import compiler
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.backend import Obstacle
from ruda_fusion.codegen.numpy import tiling
from ruda_fusion.context import engine
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.usefixtures("fresh_plans")


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture
def failing_sin(backend, monkeypatch, request):
    """Every launch of a kernel that has `sin` in it fails, from Python or through the driver."""

    def fail(*arguments):
        raise RuntimeError("the launch failed")

    def build(self, sources, device):
        codes, count = original(self, sources, device)
        return [
            dataclasses.replace(c, compiled=fail) if "sin" in c.name else c for c in codes
        ], count

    kind = type(BACKENDS["numpy"])
    original = kind.build
    monkeypatch.setattr(kind, "build", build)
    yield "the launch failed" if backend == "numpy" else "CUDA error"
    rf.context.engine.forget_plans()


launching = pytest.mark.parametrize("backend", ["numpy", "driver"], indirect=True)


@launching
def test_a_failed_launch_spoils_only_what_depends_on_it(backend, failing_sin):
    x, other = torch.randn(20, 20), torch.randn(7)
    with rf.fuse(backend=backend, lines=True):
        before = other * 2
        line = next_line()
        failed = x.cumsum(0).sin()
        derived, after = failed.cumsum(1), before.cumsum(0)
    compare((before, after), (other * 2, (other * 2).cumsum(0)))
    for tensor in (failed, derived):
        for read in (tensor.tolist, tensor.sum, tensor.numpy, tensor.__repr__):
            with pytest.raises(RuntimeError, match=f"never computed: {failing_sin}") as raised:
                read()
            assert f"The op was sin, recorded at {line}" in str(raised.value)


@launching
@pytest.mark.parametrize("where", ["inside", "outside", "in a later context"])
def test_overwriting_clears_a_failure(backend, failing_sin, where):
    x = torch.nn.Parameter(torch.randn(4, 6))
    fresh, view = torch.randn(4, 6), x.detach()[1]

    @torch.no_grad()
    def repair():
        for harmless in (lambda: x[1:].copy_(fresh[1:]), lambda: x.add_(1), lambda: x.copy_(x)):
            with pytest.raises(RuntimeError, match="never computed"):
                harmless()
        with pytest.raises(RuntimeError, match="must match"):
            x.copy_(fresh.t())
        with pytest.raises(RuntimeError, match="never computed"):
            view.tolist()
        x.copy_(fresh)

    with rf.fuse(backend=backend), torch.no_grad():
        x.sin_()
        rf.sync()
        if where == "inside":
            repair()
    if where != "inside":
        assert x.shape == (4, 6)
        rf.fuse(backend=backend, enabled=where != "outside")(repair)()
    assert (x.tolist(), view.tolist()) == (fresh.tolist(), fresh[1].tolist())
    assert type(x) is torch.nn.Parameter


def test_running_out_of_memory_is_followed_by_a_smaller_batch():
    x, tried = torch.randn(1, 64), []
    with rf.fuse(backend="llvm") as context:
        for batch in (2**52, 2**51, 16):
            tried.append(batch)
            try:
                y = x.expand(batch, -1) * 2 + 1
                y[0, 0].item()
                break
            except RuntimeError as error:
                assert "memory" in str(error) and "The op was mul" in str(error)
    assert tried == [2**52, 2**51, 16] and context.stats.fused_ops == 2
    compare(y, x.expand(16, -1) * 2 + 1)


def test_a_result_that_no_memory_holds_names_its_line_unasked():
    x = torch.ones(1)
    with rf.fuse(backend="numpy"):
        small = x + 1
        line = next_line()
        huge = small.expand(2**58) * 2
        with pytest.raises(RuntimeError, match=f"The op was mul, recorded at .*{line}"):
            huge[0].item()
    assert small.item() == 2


@pytest.mark.gpu
def test_a_gpu_runs_out_of_memory_and_goes_on():
    x = torch.ones(1, device="cuda")
    with rf.fuse():
        with pytest.raises(torch.OutOfMemoryError):
            y = x.expand(2**40) + 1
            y[0].item()
        y = x.expand(4) + 1
    assert y.tolist() == [2] * 4


def test_a_pending_overwrite_clears_the_failure_before_it():
    x, buffer = torch.ones(1), torch.ones(4)
    with rf.fuse(backend="llvm"):
        y = x.expand(2**58) + 1
        buffer.copy_(y[:4])
        buffer.fill_(3)
    assert buffer.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="memory"):
        y[:1].sum()


@launching
def test_a_result_that_failed_can_be_overwritten(backend, failing_sin):
    x = torch.randn(2000)
    with rf.fuse(backend=backend):
        y = x.sin()
    with pytest.raises(RuntimeError, match="on a line that fuse\\(lines=True\\) would name"):
        y.sum()
    compare(y.copy_(x), x)


def test_a_broken_compiler_gives_eager_results_and_one_warning(monkeypatch):
    def broken(graph, target):
        raise OSError(f"no assembler for {id(graph)}")

    monkeypatch.setattr(compiler, "optimise", broken)
    monkeypatch.setattr("ruda_fusion.notices._given", set())
    x = torch.randn(2**23)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stats = check_against_eager(lambda: [(x * 2).sum().item(), x + 1], None, fuses=False)
    assert stats.eager_reasons["add", "compiling failed"] == 1 and stats.kernels == 0
    assert ["no assembler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(OSError, match="no assembler"), rf.fuse(backend="numpy"):
        y = x + 1
    compare(y, x + 1)


@pytest.fixture
def _ctrl_c_raises():
    """A job that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_ctrl_c_raises")
@pytest.mark.parametrize("stage", [(compiler, "optimise"), (tiling, "run")], ids=lambda s: s[1])
def test_ctrl_c_leaves_results_right_and_pytorch_usable(stage, monkeypatch):
    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return original(*arguments)

    original, x = getattr(*stage), torch.ones(4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), rf.fuse(backend="numpy"):
        patch.setattr(*stage, interrupted)
        y, z = x.mul_(3) + 1, torch.arange(9.0) * 2
        y.tolist()
    compare((x, y, z), (torch.full([4], 3.0), torch.full([4], 4.0), torch.arange(9.0) * 2))
    assert check_against_eager(lambda: y * 2, "numpy").kernels == 1


@pytest.mark.parametrize("backend", ["driver"], indirect=True)
def test_a_driver_that_refuses_kernels_gives_eager_results_and_one_warning(
    backend, stand_ins, monkeypatch
):
    monkeypatch.setattr(stand_ins["driver"], "cuModuleLoadData", lambda *_: 222, raising=False)
    monkeypatch.setattr("ruda_fusion.notices._given", set())
    x, step = torch.randn(37), rf.capture(lambda x: x.cos() * 3, backend=backend)
    with pytest.warns(UserWarning, match=r"driver refused a kernel .*222.* update it") as caught:
        stats = check_against_eager(lambda: [x.sin().sum().item(), x - 1], backend, fuses=False)
        for _ in range(4):
            compare(step(x), x.cos() * 3)
    assert len(caught) == 1 and step.stats.replays
    assert stats.eager_reasons["sub", "the driver refused a kernel"] == 1


def test_a_device_without_a_backend_is_named_once(monkeypatch):
    obstacle = Obstacle("it is old", "buy another")
    for name in ("llvm", "numpy"):
        monkeypatch.setattr(BACKENDS[name], "unavailable", lambda device=None: obstacle)
    monkeypatch.setattr("ruda_fusion.notices._given", set())
    monkeypatch.setattr(compiler, "backend_for", compiler.backend_for.__wrapped__)
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="on cpu unfused, because it is old; buy") as caught:
        check_against_eager(lambda: [x * 2, x.neg(), x.to("meta") + 1], None, fuses=False)
    assert [warning.filename for warning in caught] == [__file__]
    engine.forget_plans()
