"""Code that is neither plain Python nor one of PyTorch's ops: TorchScript, and custom ops."""

import signal
import types

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import ruda_fusion
from ruda_fusion.replay.recording.observer import Observer
from tests.compare import compare

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
state = types.SimpleNamespace(factor=2.0, calls=[])


def script(function):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this version of PyTorch has no TorchScript compiler")
    return torch.jit.script(function)


def snake(x: Tensor, alpha: float = 1.5):
    return x + (alpha * x).sin().pow(2) / alpha


def relative_positions(x: Tensor, buckets: int):
    length = x.size(0)
    places = torch.arange(length, dtype=torch.long, device=x.device)
    scale = torch.sqrt(torch.tensor(x.size(-1), dtype=torch.float) * buckets)
    if length + 1 > buckets:
        places = places.clamp(max=buckets)
    return (places[:, None] - places[None, :]).expand([2, length, length]) / scale.to(x.dtype)


def looping(x: Tensor, bias: Tensor | None = None):
    for step in range(3):
        x = F.softmax(x, -1) * step
    first, second = x.chunk(2, -1)
    return first if bias is None else first + bias, [second.to(x.dtype), x.max(0)[0]]


def branching_on_data(x: Tensor):
    return x * 2 if bool(x.abs().sum() > 0) else x


def run_at_many_sizes(step, fn, randn):
    for rows in (5, 7, 9, 11, 6, 12):
        x = randn(rows, 8)
        compare(step(x), fn(x))


@pytest.mark.parametrize(
    ("source", "more"), [(snake, ()), (relative_positions, (3,)), (looping, ())]
)
def test_a_scripted_helper_replays_at_any_size(capture, randn, source, more):
    scripted = script(source)

    def fn(x):
        return scripted(x + 1, *more)

    run_at_many_sizes(step := capture(fn), fn, randn)
    assert (step.stats.recordings, step.stats.replays) == (2, 4)


def hashing(x: Tensor):
    return x + (x.size(0) * 6364136223846793005 + 1) % 1000


def test_the_integers_of_a_script_wrap_around(capture, randn):
    step = capture(scripted := script(hashing))
    for rows in (5, 5, 5, 7, 9, 11):
        compare(step(x := randn(rows, 8)), scripted(x))
    assert step.stats.replays


def test_a_value_that_a_script_reads_is_guarded(capture, randn):
    step = capture(scripted := script(branching_on_data))
    for x in (randn(4), randn(4), randn(4), randn(4) * 0 - 0.0):
        compare(step(x), scripted(x))
    assert step.stats.replays == 1


def test_another_script_in_its_place_is_noticed(capture, randn):
    holder = types.SimpleNamespace(helper=script(snake))
    step, x = capture(lambda x: holder.helper(x)), randn(4)
    for _ in range(3):
        step(x)
    holder.helper = script(branching_on_data)
    compare(step(x), x * 2)
    assert step.stats.replays == 1


@torch.jit.ignore
def factor() -> float:
    return state.factor


def calling_python(x: Tensor):
    return x * factor()


def printing(x: Tensor):
    print("called")
    return x + 1


def filling_unseen(x: Tensor):
    return torch.tensor([x.size(0), 3])


def seeding(x: Tensor):
    torch.manual_seed(3)
    return torch.rand_like(x)


@pytest.mark.parametrize("source", [calling_python, printing, filling_unseen, seeding])
def test_a_script_that_does_more_than_compute_is_not_replayed(capture, randn, source, monkeypatch):
    step, x = capture(scripted := script(source)), randn(4)
    for value in (2.0, 2.0, 2.0, 3.0):
        monkeypatch.setattr(state, "factor", value)
        compare(step(x), scripted(x))
    assert not step.stats.replays


def checking(x: Tensor, axis: int):
    assert x.dim() == 1, "it takes a vector"
    return x.sum(axis)


def test_a_script_raises_as_in_eager(capture, randn):
    step = capture(scripted := script(checking))
    for function in (scripted, step):
        with pytest.raises(torch.jit.Error, match="it takes a vector"):
            function(randn(2, 2), 0)
        with pytest.raises(RuntimeError, match="out of range"):
            function(randn(2), 3)
        with pytest.raises(RuntimeError, match="Expected a value of type 'int'"):
            function(randn(2), "last")


@torch.library.custom_op("foreign_code::scaled", mutates_args=())
def scaled(x: Tensor, others: list[Tensor], shift: float) -> Tensor:
    state.calls.append(shift)
    return F.linear(x * state.factor, others[0]) + shift


scaled.register_autograd(lambda _, grad: (grad * state.factor, [None], None))


@torch.library.custom_op("foreign_code::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    total += x.sum(0)


@pytest.mark.parametrize("op", [scaled, torch.ops.foreign_code.scaled], ids=["defined", "by name"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_custom_op_replays_with_its_guards_and_effects(capture, randn, op, mode, monkeypatch):
    monkeypatch.setattr(state, "calls", [])
    weight = randn(8, 8)

    def fn(x):
        return op(x.relu(), [weight], 0.5).tanh()

    with mode():
        run_at_many_sizes(step := capture(fn), fn, randn)
        assert step.stats.replays == 4
        assert state.calls == [0.5] * 12
        monkeypatch.setattr(state, "factor", -1.0)
        run_at_many_sizes(step, fn, randn)


def test_a_custom_op_that_writes_replays(check, randn):
    def fn(total, x):
        accumulate(total, x * 2)
        return total * 3

    assert check(fn, lambda: (randn(8), randn(4, 8))).replays == 3


def test_a_kernel_that_is_registered_later_is_used(capture, randn, device):
    @torch.library.custom_op(f"foreign_code::replaced_{device}", mutates_args=())
    def replaced(x: Tensor) -> Tensor:
        return x + 1

    step, x = capture(lambda x: replaced(x) * 2), randn(4)
    for _ in range(4):
        step(x)
    assert step.stats.replays
    replaced.register_kernel(device, lambda x: x - 1)
    compare(step(x), (x - 1) * 2)


def test_the_gradient_of_a_custom_op_is_not_replayed(capture, randn):
    def fn(x):
        return torch.autograd.grad(scaled(x, [torch.eye(4, device=x.device)], 1.0).sum(), x)

    step, x = capture(fn), randn(4, 4, requires_grad=True)
    for _ in range(4):
        compare(step(x), fn(x))
    assert not step.stats.replays


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "CompositeExplicitAutograd"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_kernel_that_cannot_be_watched_runs_at_every_call(capture, randn, key, mode, monkeypatch):
    with torch.library._scoped_library("foreign_library", "FRAGMENT") as library, mode():
        library.define("times(Tensor x) -> Tensor")
        library.impl("times", lambda x: x * state.factor, key)
        step, x = capture(lambda x: torch.ops.foreign_library.times(x) + 1), randn(4)
        for value in (2.0, 2.0, 2.0, 3.0):
            monkeypatch.setattr(state, "factor", value)
            compare(step(x), x * value + 1)


def test_an_op_that_is_defined_again_is_a_new_op(backend, randn):
    def doubled(x):
        return x * 2

    def doubled_in_place(x):
        return x.detach().mul_(2).clone()

    def fn(x):
        before = x + 1
        return before, torch.ops.redefined.double(x)

    for argument, kernel, key in (
        ("Tensor", doubled, "CompositeImplicitAutograd"),
        ("Tensor", doubled, "CompositeExplicitAutograd"),
        ("Tensor(a!)", doubled_in_place, "CompositeExplicitAutograd"),
    ):
        with torch.library._scoped_library("redefined", "FRAGMENT") as library:
            library.define(f"double({argument} x) -> Tensor")
            library.impl("double", kernel, key)
            step, x = ruda_fusion.capture(fn, backend=backend), randn(4)
            with torch.inference_mode():
                for _ in range(3):
                    compare(step(x.clone()), fn(x.clone()))
            with ruda_fusion.fuse(backend=backend):
                got = fn(x.clone())
            compare(got, fn(x.clone()))


class Scaling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * state.factor


class Scaled(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            return result * state.factor if func is torch.ops.aten.neg.default else result


@pytest.mark.parametrize("how", ["mode", "subclass"])
def test_an_override_of_an_op_is_watched(capture, randn, how, monkeypatch):
    def under_a_mode(x):
        with Scaling():
            return torch.ops.aten.neg.default(x)

    fn = under_a_mode if how == "mode" else lambda x: torch.ops.aten.neg.default(x)
    step, x = capture(fn), randn(4) if how == "mode" else randn(4).as_subclass(Scaled)
    for value in (2.0, 2.0, 2.0, 3.0):
        monkeypatch.setattr(state, "factor", value)
        compare(step(x), fn(x))


def test_an_op_that_reads_memory_unseen_is_not_replayed(capture):
    x, cuts = torch.arange(9.0), torch.tensor([2, 5])
    step = capture(lambda: [own * 2 for own in torch.ops.aten.tensor_split(x, cuts)])
    for first in (2, 2, 2, 3):
        cuts[0] = first
        compare(step(), [own * 2 for own in x.tensor_split(cuts)])


def test_a_signal_handler_that_calls_a_captured_function_does_not_end_the_watch(monkeypatch):
    def noting(observer, func, *rest):
        if func is torch.ops.aten.cos.default:
            signal.raise_signal(signal.SIGUSR1)
        return original(observer, func, *rest)

    def fn(x):
        y = x.cos()
        log.append(1)
        return y * settings["factor"]

    x, log, settings, original = torch.ones(3), [], {"factor": 2}, Observer._after
    inner, step = ruda_fusion.capture(lambda x: x.sin() + 1), ruda_fusion.capture(fn)
    monkeypatch.setattr(Observer, "_after", noting)
    before = signal.signal(signal.SIGUSR1, lambda *_: inner(x))
    try:
        for _ in range(4):
            step(x)
        settings["factor"] = 3
        compare(step(x), x.cos() * 3)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(log) == 5 and step.stats.replays


def test_a_custom_op_may_call_a_captured_function_inside_a_context():
    x, inner = torch.ones(3), ruda_fusion.capture(lambda x: x.sin() + 1)

    @torch.library.custom_op("ruda_test::calls_captured", mutates_args=())
    def op(factor: int) -> Tensor:
        return inner(x) * factor

    with ruda_fusion.fuse(replay=False):
        results = [op(3) for _ in range(4)]
    compare(results, [(x.sin() + 1) * 3] * 4)
    assert inner.stats.replays
