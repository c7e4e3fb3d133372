"""A captured function gives eager's results, and its replays run none of its Python."""

import collections
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from tests.compare import compare
from tests.replay import CALLS, Batch, compiled_graph


def test_replays_run_no_python_and_fuse_across_library_calls(capture, randn, device):
    calls, weight = [], randn(8, 8)

    def fn(x):
        return ((x * 2 + 1) @ weight).relu() + x

    step = capture(fn)
    inputs = [randn(4, 8) for _ in range(CALLS)]
    sys.setprofile(
        lambda frame, event, _: (frame.f_code, event) == (fn.__code__, "call") and calls.append(1)
    )
    try:
        got = [step(x) for x in inputs]
    finally:
        sys.setprofile(None)
    assert len(calls) == 2
    compare(got, [fn(x) for x in inputs])
    stats = step.stats
    assert (stats.recordings, stats.replays, stats.variants) == (2, 3, 1)
    assert (stats.kernels, stats.library_ops, stats.eager_ops) == (3 * 2, 3, 0)
    assert stats.cuda_graphs == (2 if device == "cuda" else 0)


Pair = collections.namedtuple("Pair", "low high")


def test_a_whole_function_computes_shared_values_once(capture, randn):
    weights = randn(8, 16, 16) / 4

    def fn(x):
        turn = x.cos().exp()
        for weight in weights:
            x = x + (F.layer_norm(x, (16,)) @ weight) * turn
        return x

    step = capture(fn)
    compare([step(x := randn(4, 16)) for _ in range(3)][-1], fn(x), tolerance=1e-4)
    (part,) = compiled_graph(step).segments
    assert max(len(launch.read) for launch in part.plan.template.kernel_steps) <= 4


def test_structures_of_arguments_and_results(capture, randn):
    def fn(batch, *, options):
        pair = Pair(*batch.x.aminmax(dim=0))
        return {"pair": pair, "batch": Batch(batch.x * options["scale"], "out"), "n": [1, None]}

    step = capture(fn)
    for _ in range(CALLS):
        batch, options = Batch(randn(3, 4), "in"), {"scale": 2.0}
        got, want = step(batch, options=options), fn(batch, options=options)
        compare(vars(got.pop("batch")), vars(want.pop("batch")))
        compare(got, want)
    assert step.stats.replays == CALLS - 2


def test_slices_of_a_data_set_share_a_variant(capture, randn):
    data = randn(CALLS * 2, 3)
    want = data.clone()
    step = capture(lambda rows: (rows.mul_(2).sum(), rows[1:]))
    for start in range(0, len(data), 2):
        total, view = step(data[start : start + 2])
        compare(total, want[start : start + 2].mul_(2).sum())
        assert view.data_ptr() == data[start + 1].data_ptr()
    compare(data, want, tolerance=0)
    assert step.stats.replays == CALLS - 2


def test_writes_to_arguments_and_aliased_results(capture, randn):
    def fn(x):
        y = x.add_(1) * 2
        return x, y, y[1:].t(), y

    step = capture(fn)
    for _ in range(CALLS):
        x = randn(3, 4)
        want, version = fn(x.clone()), x._version
        got = step(x)
        compare(got, want, tolerance=0)
        assert got[0] is x and got[1] is got[3] and x._version > version
        assert got[2].data_ptr() == got[1][1].data_ptr()
    assert step.stats.replays == CALLS - 2


PROGRAMS = {
    "random": lambda x: (F.dropout(x, 0.5) + torch.randn_like(x), torch.rand(3, device=x.device)),
    "unused draw": lambda x: (torch.rand_like(x), x * 2)[1],
    "python data": lambda x: torch.tensor([1.0, 2, 3, 4], device=x.device).mul_(x[0]),
    "list index": lambda x: x[[2, 0]] * torch.tensor(0.5),
    "empty tensors": lambda x: (torch.cat([x[:0], x]), x[:0] * 2, x.new_empty(0, 3)),
    "filled by parts": lambda x: torch.stack([_filled(x), x.sort().values]),
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)) * 2,
    "overlapping write": lambda x: x[:, ::2].copy_(x[:, 1::2]) + 1,
    "attention": lambda x: F.scaled_dot_product_attention(*[x.repeat(2, 2, 2, 4)] * 3),
    "constant read": lambda x: x * torch.arange(4, device=x.device).sum().item(),
    "equal": lambda x: x + torch.equal(x, x.neg()) + torch.allclose(x, x),
    "own context": ruda_fusion.fuse(backend="torch")(lambda x: x * (x.abs() + 1 > 0).all().item()),
    "inference mode": torch.inference_mode()(lambda x: F.linear(x, x).reshape(-1).softmax(0)),
    "linear algebra": lambda x: torch.linalg.inv(x @ x.t() + 4 * torch.eye(3, device=x.device)),
    "writes through a mask": lambda x: x.index_put((x > 99,), x[0, :1]),
}


def _filled(x):
    out = torch.empty_like(x)
    out[:1], out[1:] = x[2:], x[:2]
    return out


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_that_replay(check, randn, name):
    stats = check(PROGRAMS[name], lambda: (randn(3, 4),))
    assert stats.replays == CALLS - 2, stats


@pytest.mark.usefixtures("without_gc")
def test_a_variant_keeps_neither_arguments_nor_replaced_memory_alive(capture, randn, device):
    net = nn.Linear(4, 4).to(device).requires_grad_(False)
    step, x = capture(net), randn(2, 4)
    storages = [weakref.ref(t.untyped_storage()) for t in (x, net.weight, *map(step, [x] * 4))]
    del x
    net.double()
    assert [storage() for storage in storages] == [None] * 6
    assert step.stats.replays == 2


def test_inside_a_context_and_inside_another_capture(capture, backend, randn):
    inner = capture(lambda x: x.sin() * 2)
    outer = capture(lambda x: inner(x + 1) - 1)
    for _ in range(CALLS):
        x = randn(4)
        with ruda_fusion.fuse(backend=backend):
            got = outer(x * 3) + inner(x * 2)
        compare(got, (x * 3 + 1).sin() * 2 - 1 + (x * 2).sin() * 2)
    assert outer.stats.replays == inner.stats.replays == CALLS - 2


def test_another_mode_sees_every_op(capture, randn):
    from torch.utils.flop_counter import FlopCounterMode

    step, x = capture(lambda x: x @ x), randn(4, 4)
    for _ in range(3):
        step(x)
    with FlopCounterMode(display=False) as counter:
        step(x)
    assert counter.get_total_flops() == 2 * 4**3
    compare(torch.vmap(step)(x[None])[0], x @ x)


def test_threads_share_a_function(capture, randn):
    step, inputs, got = capture(lambda x: (x * 2).sum(0)), randn(4, 20, 3, 5).round(), {}
    for _ in range(3):
        step(inputs[0, 0])

    def work(at):
        got[at] = torch.stack([step(x) for x in inputs[at]])

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    compare(torch.stack([got[at] for at in range(4)]), (inputs * 2).sum(2))
    assert step.stats.replays == 81


def test_a_thread_that_runs_the_same_code_hides_nothing(capture, randn):
    settings, x, stop = [1.0] * 50, randn(3), threading.Event()

    def total(values):
        result = 0
        for at in range(len(values)):
            result += values[at]
        return result

    def run_beside():
        while not stop.is_set():
            total([0])

    interval, thread = sys.getswitchinterval(), threading.Thread(target=run_beside)
    steps = [capture(lambda x: x * total(settings)) for _ in range(5)]
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for step in steps * 2:
            step(x)
    finally:
        stop.set(), thread.join(), sys.setswitchinterval(interval)
    settings[-1] = 7.0
    compare([step(x) for step in steps], [x * 56.0] * 5)


def test_it_decorates_methods_and_keeps_their_names(randn, device):
    class Net(nn.Module):
        @ruda_fusion.capture
        def forward(self, x):
            return x * self.scale

    net, x = Net(), randn(3)
    for net.scale in (2, 2, 2, 3):
        compare(net(x), x * net.scale)
    assert (Net.forward.__name__, Net.forward.stats.replays) == ("forward", 1)


def test_an_exception_in_a_recorded_call_leaves_nothing_behind(capture, randn):
    with pytest.raises(ZeroDivisionError):
        capture(lambda x: x * (1 / 0))(randn(2))
    assert sys.gettrace() is None and gc.isenabled()
    step = capture(torch.neg)
    compare([step(x := randn(2)) for _ in range(3)][-1], -x)
    assert step.stats.replays == 1


def test_bad_input_and_the_switch(monkeypatch):
    with pytest.raises(TypeError, match="a function or a module instance"):
        ruda_fusion.capture(nn.Linear)
    with pytest.raises(ValueError, match="unknown backend"):
        ruda_fusion.capture(torch.neg, backend="fortran")
    monkeypatch.setenv("RUDA_FUSION_DISABLE", "1")
    step = ruda_fusion.capture(torch.neg)
    assert [step(torch.ones(())) for _ in range(3)] == [-1] * 3
    assert step.stats.recordings == 0


def test_a_dump_shows_the_plan_once(capture, randn, document):
    step = capture(lambda x: (x @ x).sort().values.relu() + 1)
    for _ in range(CALLS):
        step(randn(4, 4))
    assert [entry["kind"] for entry in document(step)["steps"]] == ["library", "library", "kernel"]


@pytest.mark.gpu
def test_large_arguments_may_move_and_streams_may_change():
    step, stream = ruda_fusion.capture(lambda x: x.mul_(2).sum(1)[:4] + 1), torch.cuda.Stream()
    first, other = torch.ones(2, 4, 2**16, device="cuda")
    for x in [first] * 4 + [other, first] * 2:
        want = x.sum(1) * 2 + 1
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream if x is other else torch.cuda.current_stream()):
            got = step(x)
        torch.cuda.synchronize()
        compare(got, want)
    assert step.stats.replays == 6 and step.stats.cuda_graphs >= 1


@pytest.mark.gpu
def test_branches_of_a_cuda_graph_and_its_memory():
    from tests.replay.test_lanes import block

    def run(calls):
        step = ruda_fusion.capture(block, backend="triton")
        for _ in range(calls):
            got = step(x.normal_(), weights.clone())
            compare(got, block(x, weights.clone()), tolerance=1e-4)
            # As torch.compile does, around its own captures.
            if calls > 9 and step.stats.cuda_graphs:
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()
        assert step.stats.cuda_graphs >= calls - 5

    def reserved_after(calls):
        run(calls)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x = torch.randn(64, 256, device="cuda")
    weights = torch.randn(3, 5, 256, 256, device="cuda") / 64
    reserved = [reserved_after(calls) for calls in (6, 16, 6, 6, 6)]
    assert reserved[-1] <= reserved[2]


def test_a_library_that_conjugates_a_view_of_its_own(check, randn):
    stats = check(torch.linalg.pinv, lambda: (randn(3, 4, dtype=torch.complex128),))
    assert stats.replays == CALLS - 2
