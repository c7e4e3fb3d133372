"""`fuse()` as a context and as a decorator, and how it gets on with the rest of PyTorch."""

import asyncio
import copy
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ruda_fusion
from ruda_fusion import compiler
from tests.compare import check_against_eager, compare


@pytest.fixture
def x(device):
    return torch.linspace(-2, 2, 24, device=device).view(4, 6)


def chain(x):
    return (x * 2 + 1).relu()


def counts(context):
    return {name: n for name, n in context.stats.counts().items() if n and name != "compiled"}


def test_a_pending_result_is_a_plain_tensor(backend, x):
    with ruda_fusion.fuse(backend=backend) as context:
        y = chain(x.t())
        assert type(y) is torch.Tensor
        assert (y.shape, y.stride(), y.dtype, y.device) == ((6, 4), (1, 6), x.dtype, x.device)
        assert counts(context) == {}
    assert counts(context) == {"kernels": 1, "fused_ops": 3}
    compare(y, chain(x.t()))


def test_an_outer_context_counts_what_an_inner_one_does(backend, x):
    with ruda_fusion.fuse(backend=backend) as outer:
        y = x + 1
        with ruda_fusion.fuse(backend=backend) as inner:
            y = chain(y)
        y = y - 1
    compare(y, chain(x + 1) - 1)
    assert (outer.stats.fused_ops, inner.stats.fused_ops) == (5, 3)


def test_a_context_can_be_entered_again_even_inside_itself(backend, x):
    context = ruda_fusion.fuse(backend=backend)
    with context:
        y = chain(x)
    y = chain(y)
    with context:
        with context:
            y = chain(y)
        y = chain(y)
    compare(chain(y), chain(chain(chain(chain(chain(x))))))
    assert counts(context) == {"kernels": 3, "fused_ops": 9}


def test_a_disabled_region_is_plain_pytorch(backend, x):
    with ruda_fusion.fuse(backend=backend) as outer:
        y = x + 1
        with ruda_fusion.fuse(enabled=False) as off:
            y = chain(y)
            with ruda_fusion.fuse(backend=backend) as on:
                y = y * 3
        y = y - 1
    compare(y, chain(x + 1) * 3 - 1)
    assert counts(outer) == {"kernels": 3, "fused_ops": 3}
    assert (counts(off), on.stats.fused_ops) == ({}, 1)


@pytest.mark.parametrize(("value", "kernels"), [("1", 0), ("0", 1), ("", 1)])
def test_the_environment_can_turn_every_context_off(backend, x, monkeypatch, value, kernels):
    monkeypatch.setenv("RUDA_FUSION_DISABLE", value)
    stats = check_against_eager(lambda: chain(x), backend, fuses=False)
    assert (stats.kernels, stats.eager_ops) == (kernels, 0)


def test_a_decorated_function(backend, x):
    context = ruda_fusion.fuse(backend=backend)
    decorated = context(chain)
    compare(decorated(x=x), chain(x))
    assert (decorated.__name__, inspect.signature(decorated)) == ("chain", inspect.signature(chain))
    assert counts(context) == {"kernels": 1, "fused_ops": 3}


def test_only_the_steps_of_a_decorated_generator_are_fused(backend, x):
    context = ruda_fusion.fuse(backend=backend)

    @context
    def steps(value):
        try:
            while True:
                value = yield chain(value)
        except KeyError:
            return -value

    running = steps(x)
    compare(next(running), chain(x))
    compare(running.send(x + 5), chain(x + 5))
    with pytest.raises(StopIteration) as stop:
        running.throw(KeyError())
    compare(stop.value.value, -(x + 5))
    assert inspect.isgeneratorfunction(steps)
    assert counts(context) == {"kernels": 3, "fused_ops": 7}


def test_only_the_steps_of_a_decorated_coroutine_are_fused(backend, x):
    async def work():
        y = chain(x)
        await asyncio.sleep(0)
        return y + 1

    context = ruda_fusion.fuse(backend=backend)
    decorated = context(work)

    async def both():
        return await asyncio.gather(decorated(), work())

    compare(*asyncio.run(both()))
    assert inspect.iscoroutinefunction(decorated)
    assert counts(context) == {"kernels": 2, "fused_ops": 4}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0))

    def forward(self, x, shift=1):
        return x * self.weight + shift


def test_a_decorated_module_stays_the_same_module(backend, device, x):
    module, context = Scale().to(device), ruda_fusion.fuse(backend=backend)
    want, signature = module(x, shift=2), inspect.signature(module.forward)
    assert context(module) is module
    assert (type(module), list(module.state_dict())) == (Scale, ["weight"])
    assert inspect.signature(module.forward) == signature
    assert (module.forward.__name__, module.forward.__qualname__) == ("forward", "Scale.forward")
    compare(module(x, shift=2), want)
    assert counts(context) == {"kernels": 1, "fused_ops": 2}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_decorated_module_fuses_with_its_own_weights(backend, device, x, clone):
    context = ruda_fusion.fuse(backend=backend)
    twin = clone(context(Scale().to(device))).requires_grad_(False)
    twin.weight.fill_(3)
    # The copy has a context of its own, which tells an outer one what it does.
    with ruda_fusion.fuse(backend="torch") as outer:
        y = twin(x)
    compare(y, x * 3 + 1)
    assert (counts(outer), counts(context)) == ({"kernels": 1, "fused_ops": 2}, {})


def test_sync_computes_what_it_is_given_or_else_everything(backend, x):
    with ruda_fusion.fuse(backend=backend) as context:
        results = [x + 1, x + 2, x + 3, x + 4]
        ruda_fusion.sync(results[0])
        assert context.stats.fused_ops == 1
        ruda_fusion.sync({"view": [results[1][0]], "other": None}, results[0])
        assert context.stats.fused_ops == 2
        ruda_fusion.sync()
        assert context.stats.fused_ops == 4
    ruda_fusion.sync(*results)
    compare(results, [x + 1, x + 2, x + 3, x + 4])


def test_each_op_counts_once(backend, x):
    with ruda_fusion.fuse(backend=backend) as context:
        x.neg()
        kept = (chain(x) @ x.t()).sort().values.median(0)
    compare(kept.values, (chain(x) @ x.t()).sort().values.median(0).values)
    expected = {"kernels": 1, "fused_ops": 3, "discarded_ops": 1, "library_ops": 2, "eager_ops": 1}
    assert counts(context) == expected
    assert "fused_ops 3" in str(context.stats)
    assert "median" in str(context.stats)


def test_views_and_allocations_count_nowhere(backend, device, x):
    with ruda_fusion.fuse(backend=backend) as context:
        y = x + 1
        others = y.t()[1:], y.view(-1), y.detach(), y.data, nn.Parameter(y), torch.empty_like(y)
        torch.rand(3, device=device).uniform_()
        x[0, 0].item()
        assert counts(context) == {}
    compare(others[3], x + 1)


def test_backends_say_why_they_do_not_work():
    found = ruda_fusion.backends()
    assert list(found) == ["triton", "llvm", "numpy", "torch"]
    assert (found["numpy"], found["torch"]) == (None, None)
    if not torch.cuda.is_available():
        assert found["triton"] in ("Triton is not installed", "PyTorch sees no GPU")


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (
            lambda: ruda_fusion.fuse(backend="cuda"),
            ValueError,
            "'cuda'.*triton, llvm, numpy, torch$",
        ),
        (lambda: ruda_fusion.fuse(numerics="loose"), ValueError, "'loose'.*eager, exact"),
        (lambda: ruda_fusion.fuse(chain), TypeError, "positional"),
        (lambda: ruda_fusion.fuse()(Scale), TypeError, "module instances.*Scale"),
        (lambda: ruda_fusion.fuse()(3), TypeError, "functions.*not 3"),
        (lambda: ruda_fusion.sync("y"), TypeError, "tensors, not str"),
        (lambda: ruda_fusion.fusion, AttributeError, "fusion'"),
    ],
)
def test_a_mistake_gets_one_line(mistake, kind, words):
    with pytest.raises(kind, match=words) as raised:
        mistake()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, x, mode):
    x.requires_grad_()
    fn = mode()(lambda: nn.functional.layer_norm(chain(x).add_(1), [6]))
    with ruda_fusion.fuse(backend=backend) as context:
        y = fn()
    compare(y, fn())
    assert y.is_inference() == (mode is torch.inference_mode)
    assert counts(context) == {"kernels": 1, "fused_ops": 5}


def test_autocast(backend, device, x):
    def fn():
        with torch.autocast(device, torch.bfloat16):
            return chain(chain(x) @ x.t())

    stats = check_against_eager(fn, backend, tolerance=0)
    assert (stats.library_ops, stats.eager_ops) == (1, 0)
    assert stats.kernels <= 3


def test_backward_fuses_too(backend, x):
    def fn():
        leaf = x.clone().requires_grad_()
        y = (leaf * x).exp() * leaf
        y.sum().backward()
        return y, y.grad_fn.name(), leaf.grad

    stats = check_against_eager(fn, backend)
    assert stats.fused_ops >= 9
    assert stats.kernels <= 3
    assert stats.eager_ops == 0


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen.append(func)
        return result


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_a_mode_of_the_user_sees_what_it_would_in_eager(backend, x, inside):
    with Watch() as eager:
        want = chain(x)
    watch, context = Watch(), ruda_fusion.fuse(backend=backend)
    with context if inside else watch, watch if inside else context:
        got = chain(x)
    compare(got, want)
    assert watch.seen == eager.seen
    assert counts(context) == {"kernels": 1, "fused_ops": 3}


def test_an_exception_leaves_results_computed(backend, x):
    context = ruda_fusion.fuse(backend=backend)
    with pytest.raises(RuntimeError, match="must match the size"), context:
        y = chain(x)
        y + x.t()
    compare(y, chain(x))
    assert counts(context) == {"kernels": 1, "fused_ops": 3}


@pytest.mark.parametrize("read_inside", [True, False], ids=["read inside", "read after"])
def test_a_failed_allocation_raises_when_read_and_spares_other_work(backend, x, read_inside):
    with ruda_fusion.fuse(backend=backend):
        before = chain(x)
        # More bytes than a processor has addresses.
        huge = before[:1, :1].expand(2**30, 2**28) + 1
        derived, after = huge[0, :4] * 2, before + 1
        for _ in range(2 * read_inside):
            with pytest.raises(RuntimeError, match="allocate"):
                huge[0, 0].item()
    for read in (lambda: huge[0, 0].item(), lambda: huge + 1, lambda: derived.tolist()):
        with pytest.raises(RuntimeError, match="allocate"):
            read()
    compare((before, after), (chain(x), chain(x) + 1))
    assert check_against_eager(lambda: chain(after), backend).kernels == 1


def test_a_new_thread_finds_results_computed(backend, x):
    seen = []
    with ruda_fusion.fuse(backend=backend) as context:
        y = chain(x)
        thread = threading.Thread(target=lambda: seen.append(y + 1))
        thread.start()
        thread.join()
    compare(seen, [chain(x) + 1])
    assert counts(context) == {"kernels": 1, "fused_ops": 3}


def test_each_thread_has_its_own_context(backend, x):
    results, together = {}, threading.Barrier(3, timeout=60)

    def work(number):
        with ruda_fusion.fuse(backend=backend) as context:
            together.wait()
            y = x
            for _ in range(number):
                y = y + 1
            together.wait()
        results[number] = y, context.stats.fused_ops

    threads = [threading.Thread(target=work, args=(number,)) for number in (5, 10, 15)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    compare(sorted(results.items()), [(n, (x + n, n)) for n in (5, 10, 15)])


def test_idle_threads_keep_no_temporary_alive(without_gc):
    def fn(x):
        temporary = x + 1
        return temporary * 2, weakref.ref(temporary)

    x, done = torch.ones(3), threading.Event()
    idle = threading.Thread(target=done.wait, name="ruda_fusion idle")
    idle.start()
    try:
        with ruda_fusion.fuse(backend="numpy"):
            y, temporary = fn(x)
            assert temporary() is None
    finally:
        done.set()
        idle.join()
    compare(y, (x + 1) * 2)


def test_by_default_a_cpu_leaves_to_pytorch_what_would_not_pay():
    small, large = torch.ones(100), torch.ones(2**23)
    stats = check_against_eager(lambda: chain(small), None, fuses=False)
    assert stats.eager_reasons == {(op, "too small to gain"): 1 for op in ("mul", "add", "relu")}
    stats = check_against_eager(large.asinh, None, fuses=False)
    assert stats.eager_reasons == {("asinh", "fusing would not pay"): 1}


def test_a_cpu_goes_by_what_an_op_moves_and_cuts_no_chain():
    rows = compiler.backend_for(torch.device("cpu"), None).min_op_bytes // 1024
    x, picks = torch.rand(rows, 256), torch.tensor([[3, 1]])
    for program, too_small in [
        (lambda: x * (x.square().mean(1, keepdim=True) + 1).rsqrt(), []),
        (lambda: (x[:, :1].clone() - x[0]).abs().sqrt(), ["clone"]),
        (lambda: torch.embedding(x, picks), ["embedding"]),
    ]:
        reasons = check_against_eager(program, None, fuses=False).eager_reasons
        assert [op for op, why in reasons if why == "too small to gain"] == too_small


def test_the_torch_backend_defers_and_runs_in_pytorch(device, x):
    with ruda_fusion.fuse(backend="torch") as context:
        y = chain(x)
        assert counts(context) == {}
    compare(y, chain(x), tolerance=0)
    assert counts(context) == {"eager_ops": 3}


def test_a_device_without_a_backend_passes_through():
    x = torch.ones(3, 4, device="meta")
    assert check_against_eager(lambda: chain(x), "numpy", fuses=False).kernels == 0


@pytest.mark.parametrize("name", ["baddbmm", "addbmm"])
def test_batched_matmuls_count_as_library_ops(name):
    x = torch.ones(2, 3, 3)
    with ruda_fusion.fuse(backend="numpy") as context:
        _kept = getattr(torch, name)(x[0], x, x)
    assert (context.stats.library_ops, context.stats.eager_ops) == (1, 0)


@pytest.mark.parametrize(
    "name", ["enabled", "dry_run", "autotune", "verify", "background", "lines"]
)
def test_a_string_is_no_boolean_argument(name):
    for function in [ruda_fusion.fuse, ruda_fusion.enable][: 1 if name == "enabled" else 2]:
        with pytest.raises(TypeError, match=f"{name} must be True or False, not the string '0'"):
            function(**{name: "0"})
