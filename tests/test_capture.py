"""A captured function gives eager's results, and its replays run none of its Python."""

import collections
import copy
import dataclasses
import functools
import gc
import os
import random
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from ruda_fusion.capturing import budget, function
from ruda_fusion.program.trace import Trace
from tests.compare import compare

# Two recordings, a replay, and on a GPU one as a CUDA graph.
CALLS = 5


@pytest.fixture
def capture(backend):
    return functools.partial(ruda_fusion.capture, backend=backend)


@pytest.fixture
def randn(device):
    return functools.partial(torch.randn, device=device)


@pytest.fixture
def check(capture):
    """A function that calls `fn` both ways on each of `make()`'s arguments, and returns stats."""

    def run(fn, make, calls=CALLS, tolerance=None):
        step, pairs = capture(fn), []
        for seed in range(calls):
            outcomes = []
            for contender in (step, fn):
                torch.manual_seed(seed)
                args = make()
                outcomes.append((contender(*args), args, torch.rand(2, device=_device_of(args))))
            pairs.append(outcomes)
        # Only now, since a later call must leave earlier results alone.
        for got, want in pairs:
            compare(got, want, tolerance)
        return step.stats

    return run


def _device_of(args):
    return next((arg.device for arg in args if isinstance(arg, torch.Tensor)), "cpu")


def mlp(device):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.25), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device)


def test_replays_run_no_python_and_fuse_across_library_calls(capture, randn, device):
    calls, weight = [], randn(8, 8)

    def fn(x):
        calls.append(None)
        return ((x * 2 + 1) @ weight).relu() + x

    step = capture(fn)
    inputs = [randn(4, 8) for _ in range(CALLS)]
    got = [step(x) for x in inputs]
    assert len(calls) == 2
    compare(got, [fn(x) for x in inputs])
    stats = step.stats
    assert (stats.recordings, stats.replays, stats.variants) == (2, 3, 1)
    assert (stats.kernels, stats.library_ops, stats.eager_ops) == (3 * 2, 3, 0)
    assert stats.cuda_graphs == (2 if device == "cuda" else 0)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    name: str


def test_a_whole_function_computes_shared_values_once(capture, randn):
    weights = randn(8, 16, 16) / 4

    def fn(x):
        turn = x.cos().exp()
        for weight in weights:
            x = x + (F.layer_norm(x, (16,)) @ weight) * turn
        return x

    step = capture(fn)
    compare([step(x := randn(4, 16)) for _ in range(3)][-1], fn(x), tolerance=1e-4)
    (part,) = step._variants[0].replayer.program.parts
    assert max(len(launch.read) for launch in part.plan.template.launches) <= 4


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


def test_each_kind_of_arguments_gets_its_own_variant(capture, randn):
    def fn(x, y, scale):
        return (x + y) * scale

    x, y, step = randn(4, 4), randn(4, 4), capture(fn)
    kinds = [(x, y, 0.0), (x, y, -0.0), (x.int(), y.int(), 1), (x.int(), y.int(), 1.0)]
    kinds += [(x.t(), y, 1), (x, x, 1), (x[:2], y[:2], 1), (x[:2], x[2:], 1)]
    for args in kinds * 3:
        compare(step(*args), fn(*args), tolerance=0)
    assert step.stats.variants == step.stats.replays == len(kinds)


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


def _seeds(x):
    torch.manual_seed(1234)
    return x + torch.rand_like(x)


def _catches(x):
    try:
        return x @ x
    except RuntimeError:
        return x + 1


REFUSED = {
    "depends on the data": lambda x: x[x > 0],
    "calls numpy": lambda x: x * float(x.cpu().numpy().sum()),
    "calls data_ptr": lambda x: x * bool(x.data_ptr()),
    "sets the seed": _seeds,
    "catches an error": _catches,
    "generator of its own": lambda x: x * torch.rand((), generator=torch.Generator()),
    "random numbers from Python": lambda x: x * (random.random() < 2),
    "more of its arguments": lambda x: x.t_() + 1,
    "shares memory with numpy": lambda x: x * torch.from_numpy(np.ones(4)).to(x),
    "sparse": lambda x: x.to_sparse().to_dense(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_captured_runs_fused_and_says_why(check, randn, reason):
    fn = REFUSED[reason]
    stats = check(lambda x: fn(x) * 2 + 1, lambda: (randn(3, 4),))
    if reason == "sparse":
        reason = ""
    assert [reason in text for text in stats.reasons] == [True], stats
    assert (stats.replays, stats.recordings) == (0, 2)
    assert stats.fused_ops >= 2 * (CALLS - 2)


READS = {
    "bool": lambda flag: bool(flag),
    "item": lambda flag: flag.item(),
    "tolist": lambda flag: flag[None].tolist()[0],
    "constructor": lambda flag: torch.tensor([flag.int()]).item(),
    "host": lambda flag: flag.cpu().item(),
}


@pytest.mark.parametrize("read", READS)
def test_a_failed_value_guard_applies_no_write_twice(capture, randn, device, read):
    def make():
        before, after = torch.zeros(2, device=device), torch.zeros(2, device=device)

        def fn(x):
            before.add_(torch.rand(2, device=device))
            x.mul_(2)
            if READS[read]((x.sum() + before.sum() * 1e-9) > 0):
                after.add_(1)
                return x.sin(), before.clone(), after.clone()
            after.sub_(5)
            return x.cos(), before.clone(), after.clone()

        return fn

    step, outcomes = capture(make()), []
    for fn in (step, make()):
        torch.manual_seed(0)
        inputs = [sign * randn(4).abs() for sign in (1, 1, 1, 1, -1, 1, -1, -1, 1, -1)]
        outcomes.append(([fn(x) for x in inputs], inputs))
    compare(*outcomes)
    assert (step.stats.variants, step.stats.replays) == (2, 6)


def test_a_result_that_no_op_wrote_is_not_replayed(capture, randn):
    step = capture(torch.empty_like)
    assert [step(randn(3)).shape for _ in range(3)] == [(3,)] * 3
    assert step.stats.reasons == {"it returns memory that no op has written": 3}


def test_nothing_runs_past_a_failed_guard(capture, randn, device):
    table = randn(4)
    step = capture(lambda at: table[at] * 2 if at.max() < 4 else table[:1] * 0)
    for at in (0, 1, 2, 3, 2**40):
        got = step(torch.tensor([at], device=device))
        compare(got, table[at : at + 1] * 2 if at < 4 else table[:1] * 0)
    assert step.stats.replays == 2


def test_guards_share_a_stage_unless_one_overwrites_another(capture, randn):
    def fn(x):
        low = (x - 1).floor()
        signs = [bool(low > 0), bool(x + 1 > 0), int(low), int(low.mul_(0))]
        return x * sum(signs)

    step = capture(fn)
    for value in (2.25, 2.5, 2.75, 3.5, 0.5, -1.5, 2.125):
        compare(step(x := randn(()).fill_(value)), fn(x))
    guards = step._variants[0].replayer.program.guards
    assert (step.stats.replays, list(map(len, guards))) == (2, [3, 1, 0])


def test_a_bad_index_raises_eagers_error_after_eagers_writes():
    table, before, after = torch.randn(4, 2), torch.zeros(()), torch.zeros(())

    def fn(at):
        before.add_(1)
        rows = F.embedding(at, table)
        after.add_(1)
        return rows

    step = ruda_fusion.capture(fn, backend="numpy")
    for at in range(4):
        compare(step(torch.tensor([at])), table[at : at + 1])
    with pytest.raises(IndexError, match="index out of range"):
        step(torch.tensor([4]))
    assert (before, after, step.stats.replays) == (5, 4, 2)


def test_an_error_of_a_library_is_not_lost(capture, device):
    step = capture(lambda x: torch.linalg.cholesky(x) * 2)
    for _ in range(3):
        step(torch.eye(2, device=device))
    with pytest.raises(torch.linalg.LinAlgError):
        step(-torch.eye(2, device=device))
    assert step.stats.replays == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.scales, self.enabled = {"default": 2.0}, True
        self.config = Batch(torch.ones(()), "relu")
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        x = F.dropout(self.inner(x), 1.0, self.training) + self.shift
        return getattr(F, self.config.name)(x) * self.scales["default"] if self.enabled else x


def _replace_data(net):
    net.inner.weight.data = torch.randn_like(net.inner.weight)


def _transpose_data(net):
    net.inner.weight.data = net.inner.weight.data.t()


CHANGES = {
    "train": lambda net: net.train(),
    "flag": lambda net: setattr(net, "enabled", False),
    "item of a dict": lambda net: net.scales.update(default=3.0),
    "attribute of an attribute": lambda net: setattr(net.config, "name", "silu"),
    "parameter": lambda net: setattr(net.inner, "bias", nn.Parameter(net.inner.bias + 1)),
    "no parameter": lambda net: setattr(net.inner, "bias", None),
    "buffer": lambda net: setattr(net, "shift", net.shift + 1),
    "child": lambda net: setattr(net, "inner", nn.Identity()),
    "data": _replace_data,
    "layout of data": _transpose_data,
    "hook": lambda net: net.inner.register_forward_hook(lambda _, args, out: out * 2),
    "pre-hook": lambda net: net.inner.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "forward": lambda net: setattr(net.inner, "forward", torch.sin),
    "parametrization": lambda net: nn.utils.parametrize.register_parametrization(
        net.inner, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("by_sight", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_modules_are_seen(capture, randn, device, name, by_sight, monkeypatch):
    if not by_sight:
        monkeypatch.setattr("ruda_fusion.capturing.watch.fingerprint", lambda *_: None)
    net, x = Scaled().to(device).eval(), randn(8, 4)
    # Neither in a variable of the function's, nor called in the way that runs hooks.
    find = lambda: net  # noqa: E731
    step = capture(torch.no_grad()(lambda x: find().forward(x)))
    before = [step(x) for _ in range(4)][-1]
    CHANGES[name](net)
    for _ in range(3):
        compare(step(x), want := net.forward(x).detach())
    assert not torch.allclose(before, want)
    assert step.stats.replays == 3


def test_hooks_that_change_places_are_seen(capture, randn, device):
    net, x = nn.Linear(4, 4).to(device).requires_grad_(False), randn(8, 4)
    first = net.register_forward_hook(lambda _, args, out: out * 2)
    net.register_forward_hook(lambda _, args, out: out + 1)
    step = capture(net)
    before = [step(x) for _ in range(4)][-1]
    net._forward_hooks.move_to_end(first.id)
    compare(step(x), net(x))
    assert step.stats.replays == 2 and not torch.allclose(before, net(x))


def test_weights_updated_in_place_need_no_new_variant(capture, randn, device):
    net, x = Scaled().to(device).eval().requires_grad_(False), randn(2, 4)
    step = capture(net)
    for _ in range(CALLS):
        net.inner.weight.data.mul_(1.5)
        net.load_state_dict(net.state_dict() | {"shift": randn(4)})
        net.scales["default"] = float("2.0")
        compare(step(x), net(x))
    assert step.stats.replays == CALLS - 2


def test_a_global_hook_is_seen(capture, randn, device):
    net, x = nn.Tanh(), randn(3)
    step = capture(net)
    for _ in range(3):
        step(x)
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out + 1):
        compare(step(x), x.tanh() + 1)
    compare(step(x), x.tanh())
    assert step.stats.replays == 2


def test_a_module_that_counts_its_calls_is_not_replayed(capture, randn):
    class Warming(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls > 4)

    step, x = capture(Warming()), randn(3)
    compare([step(x) for _ in range(6)], [x * (call > 3) for call in range(6)])
    assert "each call changes Warming.calls" in step.stats.reasons


def test_variables_of_the_function_are_seen(capture, randn):
    scale, weight, x = 2, randn(3), randn(3)
    step = capture(lambda x: x * scale + weight)
    for scale, weight in [(2, weight), (3, weight), (3, weight + 1)]:  # noqa: B020
        for _ in range(3):
            compare(step(x), x * scale + weight)
    assert step.stats.replays == 3


def test_an_argument_that_is_also_state(capture, randn):
    state, other = randn(3), randn(3)
    step = capture(lambda x: x - state)
    for x in (state, state, other, other, other, state, other):
        compare(step(x), x - state)
    assert any("shares memory" in reason for reason in step.stats.reasons)


def test_modes_get_variants_and_autocast_follows_the_weights(capture, randn, device):
    net, x = nn.Linear(8, 8).to(device), randn(2, 8)
    step = capture(net)
    for mode in [torch.no_grad, torch.inference_mode]:
        for cast in (True, False, True):
            net.weight.data.mul_(2)
            with mode(), torch.autocast(device, torch.bfloat16, enabled=cast):
                for _ in range(3):
                    compare(step(x), net(x))
    assert (step.stats.variants, step.stats.replays) == (4, 10)
    step(x).sum().backward()
    compare(net.bias.grad, torch.full_like(net.bias, 2))
    assert any("requires grad" in reason for reason in step.stats.reasons)


def _optimizer(name, parameters, device):
    if name == "sgd":
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    on_device = {"capturable": True} if device == "cuda" else {"fused": True}
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-2, **on_device)


@pytest.mark.parametrize("zeroing", ["first", "last", "in place", "outside", "never"])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_training_step(capture, randn, device, name, zeroing):
    def train(net, wrap):
        optimizer = _optimizer(name, net.parameters(), device)

        def fn(x, y):
            if zeroing in ("first", "in place"):
                optimizer.zero_grad(set_to_none=zeroing == "first")
            loss = F.cross_entropy(net(x), y) + 0.1 * net[0].weight.square().sum()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            if zeroing == "last":
                optimizer.zero_grad()
            return loss

        step, losses = wrap(fn), []
        torch.manual_seed(0)
        for count in range(10):
            if count == 6:
                optimizer.param_groups[0]["lr"] /= 2
            if zeroing == "outside":
                optimizer.zero_grad()
            losses.append(step(randn(16, 8), torch.randint(4, (16,), device=device)))
        return step, (losses, net.state_dict(), [p.grad for p in net.parameters()])

    net = mlp(device)
    _, want = train(copy.deepcopy(net), lambda fn: fn)
    step, got = train(net, capture)
    compare(got, want)
    assert step.stats.replays >= 4, step.stats
    with pytest.raises(RuntimeError, match="already run backward"):
        got[0][-1].backward()


def test_the_gradient_of_an_argument(capture, randn):
    step = capture(lambda x: (x * x).sum().backward())
    for _ in range(CALLS):
        x = randn(3, requires_grad=True)
        step(x)
        compare(x.grad, 2 * x.detach())
    assert step.stats.replays == CALLS - 2


def test_hooks_on_tensors_are_seen(capture, randn, device):
    net = nn.Linear(3, 1, bias=False).to(device)

    def fn(x):
        return torch.autograd.grad(net(x).sum(), [net.weight, x])

    step = capture(fn)
    for call in range(3 * CALLS):
        x = randn(2, 3, requires_grad=True)
        if call in (CALLS, 2 * CALLS):
            net.weight.register_hook(torch.neg)
        if call == CALLS - 1:
            x.register_hook(torch.neg)
        compare(step(x), fn(x))
    assert step.stats.replays == 3 * (CALLS - 2) - 1


@pytest.mark.parametrize("packs", [False, True])
def test_packed_lengths_are_not_taken_for_constants(capture, randn, device, packs):
    net, pack = nn.GRU(2, 2).to(device), nn.utils.rnn.pack_padded_sequence

    @torch.no_grad()
    def fn(x, lengths):
        return pack(x, lengths).data if packs else net(x)[1]

    step, x = capture(fn), randn(4, 3, 2)
    for lengths in torch.tensor([[4, 2, 2]] * 3 + [[4, 3, 1], [4, 1, 1]]):
        args = (x, lengths) if packs else (pack(x, lengths), None)
        compare(step(*args), fn(*args))
    assert step.stats.replays == 0


def test_a_value_that_never_repeats_soon_stops_being_recorded(check, randn):
    stats = check(lambda x: x * x.sum().item(), lambda: (randn(3),), calls=budget.MOST_DEBT + 3)
    assert (stats.replays, stats.recordings, stats.fused_ops) == (0, budget.MOST_DEBT, 6)
    assert "a value that it reads from a tensor changes between calls" in stats.reasons


def test_variants_are_bounded(capture, randn, monkeypatch):
    monkeypatch.setattr(function, "MOST_VARIANTS", 2)
    step = capture(lambda x: x + 1)
    for size in [1, 2, 3, 4] * 4:
        compare(step(x := randn(size)), x + 1)
    assert (step.stats.variants, step.stats.replays) == (2, 4)
    assert "it has 2 variants already" in step.stats.reasons


def test_a_variant_keeps_neither_arguments_nor_replaced_memory_alive(capture, randn, device):
    net = nn.Linear(4, 4).to(device).requires_grad_(False)
    step, x = capture(net), randn(2, 4)
    storages = [weakref.ref(t.untyped_storage()) for t in (x, net.weight, *map(step, [x] * 4))]
    del x
    net.double()
    gc.collect()
    assert [storage() for storage in storages] == [None] * 6
    assert step.stats.replays == 2


def test_inside_a_context_and_inside_another_capture(capture, backend, recorder, randn):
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
    assert "__getattribute__" not in vars(nn.Module)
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


def test_verify_sees_the_state_that_a_replay_cannot(capture, randn, monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    step = capture(lambda x: x * int(os.environ["SCALE"]), verify=True)
    for _ in range(CALLS):
        compare(step(x := randn(3)), x * 2)
    monkeypatch.setenv("SCALE", "3")
    with pytest.raises(RuntimeError, match=r"differ from the function: a scalar .* of mul"):
        step(x)


def test_verify_writes_and_draws_once_and_sees_a_wrong_number(capture, randn, monkeypatch):
    def fn(x):
        torch.rand_like(x)
        return F.dropout(x.add_(1) @ x).exp() * 2

    step = capture(fn, verify=True)
    for seed, x in enumerate(randn(CALLS, 4, 4)):
        both = [(torch.manual_seed(seed), f(y := x.clone()), y, randn(1))[1:] for f in (step, fn)]
        compare(*both, tolerance=0)
    assert step.stats.replays == CALLS - 2
    right = Trace.scalars
    monkeypatch.setattr(Trace, "scalars", lambda trace: [2 * n for n in right(trace)])
    step = capture(fn, verify=True)
    with pytest.raises(RuntimeError, match="result of add_ differs from PyTorch's"):
        for _ in range(3):
            step(x)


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
    from tests.test_lanes import block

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
