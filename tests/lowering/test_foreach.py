"""The `_foreach_` ops, and the optimizers that are made of them."""

import math

import pytest
import torch

import ruda_fusion
from ruda_fusion.lowering import inference, lists
from ruda_fusion.passes.group_into_kernels import _Grouper
from tests.compare import check_against_eager

SCALARS = [0.3, -7.7, 3, 1e-3]
# From two more lists to the arguments after the first. These must match bit for bit.
EXACT = {
    **{f"{op} scalar": lambda y, z: [0.3] for op in ("add", "sub", "mul", "div")},
    **{f"{op} scalars": lambda y, z: [SCALARS] for op in ("add", "sub", "mul", "div", "minimum")},
    **{f"{op} list": lambda y, z: [y] for op in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{f"{op} tensor": lambda y, z: [y[-1]] for op in ("mul", "div")},
    **{f"{op} fp32 tensor": lambda y, z: [y[-1].float() / 3] for op in ("mul", "div")},
    **{f"{op} zero": lambda y, z: [0.0] for op in ("div", "clamp_min", "clamp_max")},
    **{op: lambda y, z: [] for op in ("neg", "abs", "sign", "reciprocal", "round", "zero")},
    "copy list": lambda y, z: [y],
    "copy wider": lambda y, z: [[t.float() / 3 for t in y]],
}
CLOSE = {
    **{op: lambda y, z: [] for op in ("sqrt", "rsqrt", "exp", "log1p", "tanh", "sigmoid")},
    **{f"{op} scalar": lambda y, z: [y, z, 0.3] for op in ("addcmul", "addcdiv")},
    **{f"{op} scalars": lambda y, z: [y, z, SCALARS] for op in ("addcmul", "addcdiv")},
    "addcmul plain": lambda y, z: [y, z],
    "lerp scalar": lambda y, z: [y, 0.1],
    "lerp scalars": lambda y, z: [y, [0.1, 0.9, 0.5, 1.0]],
    "lerp list": lambda y, z: [y, [t.sigmoid() for t in z]],
    "pow scalar": lambda y, z: [2],
    "pow half": lambda y, z: [0.5],
    "pow scalars": lambda y, z: [[0.3, 2, 3, -1]],
    "pow list": lambda y, z: [y],
}


def tensors(device, dtype=torch.float32):
    """Dense ones, since CUDA has kernels of its own for those."""
    odd = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan]).repeat(8)
    made = [
        torch.randn(33, 20).T,
        odd[torch.randperm(len(odd))],
        torch.randn(4, 6, 1, 1).to(memory_format=torch.channels_last),
        torch.randn(()),
    ]
    return [t.to(device, dtype) for t in made]


def fused(fn, backend, **options):
    stats = check_against_eager(fn, backend, **options)
    assert stats.kernels and not stats.eager_ops, stats.eager_reasons


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", EXACT | CLOSE)
def test_form_equals_eager(case, dtype, backend, device):
    name = case.split()[0]
    x, y, z = (tensors(device, dtype) for _ in range(3))
    if device == "cpu" and name in ("maximum", "minimum"):
        x[1][x[1] == 0] = 1  # which of two zeros a CPU takes depends on their position
    rest = (EXACT | CLOSE)[case](y, z)

    def fn():
        own = [t.clone() for t in x]
        getattr(torch, f"_foreach_{name}_")(own, *rest)
        made = [] if name in ("zero", "copy") else getattr(torch, f"_foreach_{name}")(x, *rest)
        return own, made, [t.stride() for t in made], [t._version for t in own]

    fused(fn, backend, tolerance=0 if case in EXACT else None)


@pytest.mark.parametrize("inference", [False, True])
def test_versions_advance_as_in_eager(inference, backend, device):
    """It is up to each kernel, whether the op stays pending or not."""

    def fn():
        x, y, z = ([torch.ones(4, 6, device=device) for _ in range(2)] for _ in range(3))
        with torch.inference_mode(inference):
            torch._foreach_zero_(x)
            torch._foreach_lerp_(y, x, 0.25)
            torch._foreach_mul_(y, 2)
            torch._foreach_zero_([z[0], z[1][:, ::2]])
            torch._foreach_lgamma_(y)
            options = {"weight_decay": 0, "momentum": 0, "lr": 0.1, "dampening": 0}
            torch._fused_sgd_(
                x, y, [], **options, nesterov=False, maximize=False, is_first_step=True
            )
        return [t._version for t in (*x, *y, *z)]

    assert check_against_eager(fn, backend).kernels


def test_alpha_and_a_scalar_base(backend, device):
    x, y = tensors(device), tensors(device)

    def fn():
        scaled = torch._foreach_sub(torch._foreach_add(x, y, alpha=0.3), x, alpha=-2)
        torch._foreach_add_(scaled, y[-1], alpha=1.5)
        return scaled, torch._foreach_pow(0.9, x)

    fused(fn, backend)


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_reductions(order, backend, device):
    x = tensors(device, torch.bfloat16)

    def fn():
        wide = torch._foreach_norm(x, order, dtype=torch.float32)
        return torch._foreach_norm(x, order), wide, torch._foreach_max(x)

    fused(fn, backend)


def test_largest_of_nothing_finite(backend, device):
    x = [torch.full([20], -math.inf, device=device)]
    fused(lambda: torch._foreach_max(x), backend, tolerance=0)


def test_items_of_different_types_and_layouts(backend, device):
    x = [torch.randn(6, 8, device=device)[:, ::2], torch.arange(70, device=device)]
    x += [torch.randn(5, 1, device=device).half(), torch.randn(300, device=device)]
    y = [torch.randn(shape, device=device) for shape in (4, 70, (5, 3), 300)]
    stats = check_against_eager(
        lambda: (torch._foreach_div(x, SCALARS), torch._foreach_mul(x, y)),
        backend,
        tolerance=0,
        fuses=device == "cpu",
    )
    assert stats.eager_ops == (0 if device == "cpu" else 2)


def test_items_that_share_a_storage(backend, device):
    flat = torch.randn(60, device=device)

    def fn():
        own = flat * 2
        parts = list(own.split([10, 20, 30]))
        torch._foreach_mul_(parts, SCALARS[:3])
        torch._foreach_add_(parts, list(flat.split([10, 20, 30])))
        return own

    fused(fn, backend, tolerance=0)


def test_an_item_that_reads_an_earlier_result(backend, device):
    x = torch.randn(3, 50, device=device)

    def fn():
        a, b, c = (row * 2 for row in x)
        torch._foreach_add_([a, b, a], [c, a, c])
        return a, b

    check_against_eager(fn, backend, tolerance=0)


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: torch._foreach_add(x, x[1:]),
        lambda x: torch._foreach_mul_(x, SCALARS[1:]),
        lambda x: torch._foreach_add(x[:2], x[1::-1]),
        lambda x: torch._foreach_mul(x, x[1]),
        lambda x: torch.ops.aten._foreach_neg([]),
        lambda x: torch._foreach_div_([t.int() for t in x], 2),
        lambda x: torch._foreach_sub(x, [1, 2, True, 3]),
        lambda x: torch._foreach_addcmul(x, x, x, torch.ones(3)),
        lambda x: torch._foreach_add_([x[1][:1].expand(4)], 1.0),
    ],
)
def test_bad_arguments_raise_at_once(bad, backend, device):
    x = [t.nan_to_num(0, 0, 0) for t in tensors(device)]
    with pytest.raises(RuntimeError) as eager:
        bad(x)
    with ruda_fusion.fuse(backend=backend), pytest.raises(RuntimeError) as ours:
        bad(x)
    assert str(ours.value) == str(eager.value)


def test_packed_scalars_go_one_to_an_item(backend, device):
    x = list(torch.randn(3, 3, device=device))
    check_against_eager(
        lambda: [y + 0 for y in torch._foreach_addcmul(x, x, x, torch.tensor([1.0, 2, 3]))], backend
    )


def test_equal_items_are_inferred_once(backend, device, monkeypatch):
    x = [torch.randn(7, 11 + at % 3, device=device) for at in range(30)]
    calls, single = [], inference.OpInferrer._single
    monkeypatch.setattr(
        inference.OpInferrer, "_single", lambda *args: calls.append(1) or single(*args)
    )
    fused(lambda: torch._foreach_cos(x), backend)
    assert len(calls) == 3


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, foreach=True),
    "adam": lambda p: torch.optim.Adam(p, 0.1, amsgrad=True, foreach=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.1, foreach=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_with_clipping(name, backend, device):
    start = [torch.randn(shape, device=device) for shape in ((9, 16), 16, (9, 16))]

    def fn():
        parameters = [t.clone().requires_grad_() for t in start]
        optimizer, norms = OPTIMIZERS[name](parameters), []
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True))
            optimizer.step()
        return parameters, norms, optimizer.state_dict()["state"]

    stats = check_against_eager(fn, backend)
    # Adam counts its steps on the host.
    assert all(why == "no backend for cpu" for _, why in stats.eager_reasons), stats.eager_reasons
    assert stats.kernels


ON_THREADS = ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", ON_THREADS, indirect=True)
def test_a_step_over_small_tensors_is_one_launch(backend, device):
    start = [torch.randn(shape, device=device) for shape in ((9, 16), 16, (5, 3), 7)]

    def fn():
        with ruda_fusion.fuse(enabled=False):
            parameters = [t.clone().requires_grad_() for t in start]
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer = OPTIMIZERS["adamw"](parameters)
            optimizer.step()
        optimizer.step()
        return parameters

    # The counts of steps are on the host, and are read before the update is complete.
    assert check_against_eager(fn, backend).kernels == (1 if device == "cuda" else 2)


@pytest.mark.parametrize("backend", ON_THREADS, indirect=True)
def test_parts_of_one_buffer_share_a_launch(backend, device):
    flat, sizes = torch.randn(100, device=device), [10, 20, 30, 40]
    others = [torch.randn(size, device=device) for size in sizes]

    def fn():
        with ruda_fusion.fuse(enabled=False):
            own = flat.clone()
        torch._foreach_add_(own.split(sizes), others)
        return own

    assert check_against_eager(fn, backend, tolerance=0).kernels == 1


def test_grouping_a_list_takes_linear_work(monkeypatch):
    looks, shared_bytes = [], _Grouper._shared_bytes
    monkeypatch.setattr(
        _Grouper, "_shared_bytes", lambda *args: looks.append(1) or shared_bytes(*args)
    )

    def work(count):
        x, scale = [torch.randn(3 + at) for at in range(count)], torch.randn(())
        looks.clear()
        with ruda_fusion.fuse(backend="numpy"):
            torch._foreach_mul_(x, scale)
            roots = torch._foreach_sqrt(x)
        assert len(roots) == count
        return len(looks)

    assert 0 < work(40) <= 4 * work(10)


def test_a_very_long_list_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(lists, "MAX_ITEMS", 2)
    x = [torch.randn(2**23), torch.randn(3), torch.randn(3)]
    stats = check_against_eager(lambda: torch._foreach_neg(x), None, fuses=False)
    assert list(stats.eager_reasons) == [("_foreach_neg", "many tensors")]
