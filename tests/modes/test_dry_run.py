"""A dry run compiles what a real run needs, changes nothing, and gives real values to reads."""

import copy
import importlib
import io
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._mode_utils import no_dispatch

import ruda_fusion as rf
from ruda_fusion.caching import store
from ruda_fusion.cli import main
from ruda_fusion.engine import reference
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.dry_run import calls, contents
from tests.compare import compare
from tests.differential.fuzz.check import fuzz, run
from tests.differential.fuzz.programs import namespace
from tests.integration.test_models import forward

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def ran(monkeypatch):
    """The names of the ops that were really computed."""

    def spy(owner, name, describe):
        def noting(first, *rest):
            names.append(describe(first))
            return original(first, *rest)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, noting)

    names = []
    spy(reference, "run_entry", lambda entry: entry.op.name)
    spy(calls._SkippedCall, "run", lambda call: call._func.overloadpacket.__name__)
    return names


def test_it_compiles_and_changes_nothing(backend, device, ran):
    def fn():
        total.add_((x.cumprod(0) @ x).renorm(2, 0, 1).mul(3).sum(0) + torch.rand(9, device=device))
        x.renorm_(2, 0, 1)
        return total * 2

    x, total = torch.rand(9, 9, device=device), torch.ones(9, device=device)
    before = x.clone(), total.clone()
    with rf.fuse(backend=backend, dry_run=True) as dry:
        y = fn()
    assert ran == [] and y.shape == (9,)
    compare((x, total), before, 0)
    for read in (y.tolist, y.sum, y.double, y.__repr__):
        with pytest.raises(RuntimeError, match="made in a dry run"):
            read()
    compare(y.copy_(total), total, 0)
    real = rf.fuse(backend=backend)
    real(fn)()
    assert real.stats.counts() == dry.stats.counts() | {"compiled": 0} and real.stats.kernels > 1


def test_a_read_computes_only_what_it_needs(backend, device, ran):
    x = torch.arange(6.0, device=device)
    with rf.fuse(backend=backend, dry_run=True):
        unread = x.exp().view(2, 3).sort()
        earlier = x * 2
        x.add_(1)
        assert (x.sum().item(), earlier.tolist()) == (21, [0, 2, 4, 6, 8, 10])
    assert sorted(set(ran) - {"_local_scalar_dense", "_to_copy"}) == ["add_", "mul", "sum"]
    assert (x.tolist(), unread.values.shape) == ([0, 1, 2, 3, 4, 5], (2, 3))


def saved(x):
    torch.save({"x": x}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["x"]


def through_numpy(x):
    array, before = x.numpy(), x + 0
    array[0] = 7
    x.mul_(2)
    return before.tolist(), (x + 1).tolist(), array.tolist()


def unseen(x):
    y = x * 2
    with no_dispatch():
        return y.sum().item()


def unfused(x):
    with rf.fuse(enabled=False):
        return x.add_(1).tolist()


def reused_buffer(x):
    array = x.numpy().copy()
    y = torch.from_numpy(array)[None].renorm(2, 0, 1)
    array[:] = 0
    return y.tolist()


@torch.library.custom_op("dry_run_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


READS = {
    "repr": lambda x: repr(x.neg_()),
    "a mask": lambda x: x[x > 2].tolist(),
    "an index": lambda x: x[0, (x[1] - 4).long()].tolist(),
    "split points": lambda x: [p.tolist() for p in x.tensor_split((x[0, :2]).long(), 1)],
    "a deep copy": lambda x: copy.deepcopy(x.add_(1)).add_(1).tolist(),
    "a file": lambda x: saved(x.add_(1)).tolist(),
    "out=": lambda x: torch.sort(-x, out=(x.new_empty(0), x.new_empty(0).long()))[0].tolist(),
    "another type": lambda x: x.view(torch.int32).add_(1).view(torch.float32).tolist(),
    "a conjugate": lambda x: (torch.complex(x, x).conj() @ torch.complex(x, -x).T).tolist(),
    "a sparse tensor": lambda x: (x.mul_(2).to_sparse() @ x.T).tolist(),
    "a constant": lambda x: [(c := torch.tensor([1.0])).exp(), c.add_(1).item()][0].item(),
    "a custom op": lambda x: (double_(x), x.tolist()),
    "ops that no mode sees": unseen,
    "numpy": through_numpy,
    "a buffer that is used again": reused_buffer,
    "a region without fusion": unfused,
}


@pytest.mark.parametrize("older", [True, False], ids=["older", "made in it"])
@pytest.mark.parametrize("case", READS)
def test_what_is_read_is_real(case, older):
    x = torch.arange(1.0, 7).view(2, 3)
    with rf.fuse(backend="numpy", dry_run=True):
        got = READS[case](x if older else x * 1)
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert got == READS[case](x)


def check_dry(program, device, backend):
    """A random program reads what eager reads, and leaves its inputs alone."""

    def shown(scope):
        return {name: repr(t.tolist()) for name, t in scope.items() if isinstance(t, torch.Tensor)}

    def outcome(lines, **options):
        scope = namespace(device) | {"sync": rf.sync}
        exec("\n".join(program.inputs), scope)
        older = {n: t.detach() for n, t in scope.items() if isinstance(t, torch.Tensor)}
        before = shown(older)
        with rf.fuse(backend=backend, **options):
            exec("\n".join(lines), scope)
            read = shown(scope), repr(scope["seen"])
        return read, shown(older) == before

    bad = {line for line, *_ in run(program, device, rf.fuse(enabled=False))[1]}
    good = [line for line in program.lines if line not in bad]
    got, unchanged = outcome(good, dry_run=True)
    assert unchanged and got == outcome(good, enabled=False)[0]
    return {}


def test_random_programs_read_real_values(monkeypatch):
    monkeypatch.setattr(contents, "MAX_CHAIN", 6)
    assert fuzz(25, "cpu", "torch", 0, check_dry)["programs"] == 25


def test_a_training_step_leaves_the_model_and_the_generator(backend, device):
    def step(net, optimizer):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item(), net[0].weight.abs().sum().item(), torch.rand(1, device=device).item()

    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU()).to(device)
    x, before = torch.randn(3, 2, 5, 5, device=device), copy.deepcopy(net)
    torch.manual_seed(0)
    with rf.fuse(backend=backend, dry_run=True) as context:
        got = step(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))
    compare(dict(net.state_dict()), dict(before.state_dict()), 0)
    with pytest.raises(RuntimeError, match="made in a dry run"):
        net[0].weight.grad.sum()
    compare(got, step(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)))
    assert context.stats.kernels > 3


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ConvNextForImageClassification"])
def test_a_model_then_compiles_nothing(backend, device, name):
    fn, real = forward(name, device), rf.fuse(backend=backend)
    with rf.fuse(backend=backend, dry_run=True) as dry:
        rehearsed = fn()
        rf.sync()
        read = rehearsed.tolist()
    real(fn)()
    assert real.stats.compiled == 0 and real.stats.kernels == dry.stats.kernels > 4
    compare(torch.tensor(read, device=device), fn().contiguous())


def test_other_threads_and_outer_contexts_stay_real():
    x, seen = torch.ones(3), []
    other = threading.Thread(target=rf.fuse(backend="numpy")(lambda: seen.append(torch.ones(2))))
    with rf.fuse(backend="numpy"):
        x.add_(1)
        with rf.fuse(backend="numpy", dry_run=True):
            rf.fuse(backend="numpy", verify=True, background=True)(x.mul_)(5)
            assert x.tolist() == [10] * 3
            with rf.fuse():
                other.start()
                other.join()
        x.add_(1)
    assert (x.tolist(), seen[0].tolist()) == ([3] * 3, [1] * 2)


def test_a_captured_function_is_not_replayed(tmp_path):
    x, step = torch.zeros(3), rf.capture(lambda x: x.add_(1) * 2, backend="numpy")
    while not step.stats.replays:
        step(x)
    step.save(tmp_path / "step")
    before, loaded = x.clone(), rf.load(tmp_path / "step")
    with rf.fuse(dry_run=True):
        assert step(x).tolist() == [before[0].item() * 2 + 2] * 3
        with pytest.raises(RuntimeError, match="cannot skip a saved graph"):
            loaded(x)
    compare(x, before, 0)


def test_it_changes_nothing_even_if_fusion_is_disabled(monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_DISABLE", "1")
    x = torch.ones(3)
    with rf.fuse(backend="numpy", dry_run=True) as context, rf.fuse():
        x.add_(1)
    assert (x.tolist(), context.stats.kernels) == ([1] * 3, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_process_gets_real_values(start):
    x = torch.arange(4.0)
    with rf.fuse(backend="numpy", dry_run=True):
        loader = torch.utils.data.DataLoader(
            x * 2, 4, num_workers=1, timeout=60, multiprocessing_context=start
        )
        assert [(batch + 1).tolist() for batch in loader] == [[1, 3, 5, 7]]


def test_converting_a_model_is_refused_before_a_weight_is_lost():
    layer, x = torch.nn.Linear(3, 3), torch.ones(3)
    want = layer(x)
    with rf.fuse(backend="numpy", dry_run=True):
        layer.to("cpu")
        torch.nn.Linear(3, 3).double()
        for replace in (layer.double, lambda: x.set_(x + 1), lambda: setattr(x, "data", x * 2)):
            with pytest.raises(RuntimeError, match="replacing the data of an older tensor"):
                replace()
    compare(layer(x), want, 0)


def load_legacy(path):
    return torch.load(path, weights_only=False)


def save_legacy(state, path):
    torch.save(state, f=str(path), _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("save", "load"), [(torch.save, torch.load), (save_legacy, load_legacy), (save_file, load_file)]
)
def test_it_saves_to_a_new_file_but_not_over_a_checkpoint(save, load, tmp_path):
    x, old, new = torch.ones(3), tmp_path / "old", tmp_path / "new"
    save({"x": x}, old)
    with rf.fuse(backend="numpy", dry_run=True):
        state = {"x": load(old)["x"] + 1}
        save(state, new)
        with pytest.raises(RuntimeError, match="cannot skip saving over"):
            save(state, old)
    compare((load(old), load(new)), ({"x": x}, {"x": x + 1}), 0)


def test_what_it_cannot_skip_raises():
    x, sparse = torch.ones(3), torch.eye(2).to_sparse()
    with rf.fuse(backend="numpy", dry_run=True):
        with pytest.raises(RuntimeError, match="resizes an older tensor"):
            x.resize_(9)
        with pytest.raises(RuntimeError, match="writes to a sparse"):
            sparse.mul_(2)
        if hasattr(torch.jit, "trace"):
            with pytest.raises(RuntimeError, match=r"cannot skip torch\.jit"):
                torch.jit.trace(torch.neg, x)
        with pytest.raises(IndexError, match="out of bounds"):
            x[x.long() * 5].tolist()
    with pytest.raises(ValueError, match="cannot enable"):
        rf.enable(dry_run=True)
    assert (x.tolist(), sparse.sum().item()) == ([1] * 3, 2)


class NoFloor:
    """Every kernel is as fast as a copy, so that no other schedule is compiled."""

    seconds_to_move = staticmethod(lambda _: 1.0)


GPU = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.mark.parametrize("backend", ["llvm", GPU], indirect=True)
def test_it_tunes_if_asked(backend, device, tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path))
    monkeypatch.setattr(throughput, "remembered", lambda _: NoFloor)
    x = torch.ones(64, 64, device=device)
    with rf.fuse(backend=backend, dry_run=True, autotune=True):
        x.mul_(2).add_(1)
    assert "tuning" in store.usage() and x.eq(1).all()


TARGET = """
import torch

def work(device):
    x = torch.ones(37, 41, device=device)
    return lambda: (x.sinh() @ x.T).softmax(0).mul(x.add_(1).sum(1)), ()
"""


def test_warm_fills_the_cache_for_a_real_run(backend, device, tmp_path, monkeypatch, capsys, ran):
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "warmed.py").write_text(TARGET)
    command = ["warm", "warmed:work", "--backend", backend, "--device", device]
    assert main(command) == 0 and ran == []
    stored = len(store.usage()["kernels"])
    assert capsys.readouterr().out.startswith(f"compiled {stored} new kernels")
    rf.context.engine.forget_plans()
    real = rf.fuse(backend=backend)
    real(importlib.import_module("warmed").work(device)[0])()
    assert real.stats.kernels >= stored > real.stats.compiled == 0
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "0")
    with pytest.raises(SystemExit):
        main(command)
    assert "cannot fill the cache" in capsys.readouterr().err
