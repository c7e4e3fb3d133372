"""Everyday programs whose Python state changes between calls. They run on the CPU."""

import argparse
import collections
import copy
import dataclasses
import random
import types

import numpy as np
import torch
from torch import nn


def batch(*shape):
    return torch.randn(shape or (4, 8))


def loop(f, n=8, between=None, grad=False, make=lambda i: (batch(),)):
    """The results of n calls; `between(i)` runs before call i."""
    out = []
    for i in range(n):
        if between:
            between(i)
        with torch.set_grad_enabled(grad):
            out.append(f(*make(i)))
    return out


def case_step_counter_threshold(device, wrap):
    global STEP

    def f(x):
        return x * 2 if STEP < 5 else x * 3

    def b(i):
        global STEP
        STEP = i

    return loop(wrap(f), between=b)


def case_warmup_min(device, wrap):
    def f(x):
        return x * max(0, step - 4)

    g = wrap(f)
    seen = []
    for step in range(8):
        seen.append(g(batch()))
    return seen


def case_grad_accum(device, wrap):
    m = nn.Linear(8, 1)
    opt = torch.optim.SGD(m.parameters(), 0.1)

    def f(x):
        loss = m(x).pow(2).mean()
        loss.backward()
        if (i + 1) % 4 == 0:
            opt.step()
            opt.zero_grad()
        return loss.detach()

    g = wrap(f)
    seen = []
    for i in range(16):
        seen.append(g(batch()))
    return seen, [p.detach() for p in m.parameters()]


def case_ema_every_10(device, wrap):
    m = nn.Linear(8, 1)
    e = copy.deepcopy(m).requires_grad_(False)
    opt = torch.optim.SGD(m.parameters(), 0.1)

    def f(x):
        loss = m(x).pow(2).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        if i % 10 == 9:
            with torch.no_grad():
                for a, b in zip(e.parameters(), m.parameters(), strict=True):
                    a.lerp_(b, 0.5)
        return loss.detach()

    g = wrap(f)
    seen = []
    for i in range(24):
        seen.append(g(batch()))
    return seen, [p.detach() for p in e.parameters()]


def case_trainer_self_counter(device, wrap):
    class T:
        def __init__(self):
            self.m = nn.Linear(8, 8)
            self.global_step = 0
            self.temp = 1.0

        def f(self, x):
            return self.m(x) / self.temp

    t = T()

    def b(i):
        t.global_step += 1
        if i == 5:
            t.temp = 0.5

    return loop(wrap(t.f), between=b)


def case_class_attr(device, wrap):
    class CFG:
        temp = 1.0

    def f(x):
        return x / CFG.temp

    return loop(wrap(f), between=lambda i: i == 5 and setattr(CFG, "temp", 0.5))


def case_config_module_attr(device, wrap):
    config = types.ModuleType("config")
    config.temp = 1.0

    def f(x):
        return x / config.temp

    return loop(wrap(f), between=lambda i: i == 5 and setattr(config, "temp", 0.5))


def case_global_tensor_in_callee_rebound(device, wrap):
    global MASK
    MASK = torch.ones(8)
    _kept_alive = [MASK]

    def h(x):
        return x * MASK

    def f(x):
        return h(x) + 1

    return loop(wrap(f), between=lambda i: i == 5 and globals().update(MASK=torch.zeros(8)))


def case_helper_redefined(device, wrap):
    def h(x):
        return x * 2

    def f(x):
        return h(x) + 1

    g = wrap(f)
    seen = loop(g)

    def h(x):
        return x * 3

    return seen + loop(g)


def case_hook_closure_steering(device, wrap):
    m = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    st = {"alpha": 0.0}
    m[0].register_forward_hook(lambda mod, i, seen: seen + st["alpha"])
    return loop(wrap(m), between=lambda i: i == 5 and st.update(alpha=3.0))


def case_hook_collect_dict(device, wrap):
    m = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    act = {}
    m[0].register_forward_hook(lambda mod, i, seen: act.__setitem__("h", seen.detach()))
    g = wrap(m)
    seen = []
    for i in range(6):
        with torch.no_grad():
            g(batch())
        seen.append(act["h"])
    return seen


def case_append_losses(device, wrap):
    losses = []

    def f(x):
        losses.append(x.sum())
        return x * 2

    loop(wrap(f))
    return losses


def case_running_total_item(device, wrap):
    total = 0
    n = 0

    def f(x):
        nonlocal total, n
        n += x.shape[0]
        return x * 2

    loop(wrap(f))
    return n


def case_plain_obj_self_x(device, wrap):
    class A:
        def f(self, x):
            self.last = x.softmax(-1)
            return x * 2

    m = A()
    g = wrap(m.f)
    seen = []
    for i in range(6):
        g(batch())
        seen.append(m.last)
    return seen


def case_self_counter_module(device, wrap):
    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.n = 0

        def forward(self, x):
            self.n += 1
            return x * 2 if self.n < 5 else x * 3

    return loop(wrap(M()))


def case_self_flag_reset_by_call(device, wrap):
    class M(nn.Module):
        def forward(self, x):
            self.done = True
            return x * 2

    m = M()
    g = wrap(m)
    seen = []
    for i in range(8):
        m.done = False
        g(batch())
        seen.append(m.done)
    return seen


def case_train_eval(device, wrap):
    m = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    return loop(wrap(m), 24, between=lambda i: m.train(i // 4 % 2 == 0)), m.state_dict()


def case_np_default_rng(device, wrap):
    rng = np.random.default_rng(0)

    def f(x):
        return x.flip(-1) if rng.random() < 0.5 else x + 0

    return loop(wrap(f), 24)


def case_py_Random_instance(device, wrap):
    rng = random.Random(0)

    def f(x):
        return x.flip(-1) if rng.random() < 0.5 else x + 0

    return loop(wrap(f), 24)


def case_torch_rand_branch(device, wrap):
    def f(x):
        return x.flip(-1) if torch.rand(1) < 0.5 else x + 0

    return loop(wrap(f), 24)


def case_numpy_array_global_inplace(device, wrap):
    w = np.ones(8, dtype="f")

    def f(x):
        return x * torch.tensor(w)

    return loop(wrap(f), between=lambda i: i == 5 and w.fill(2))


def case_slots_dataclass_cfg(device, wrap):
    @dataclasses.dataclass(slots=True)
    class C:
        t: float = 1.0

    c = C()

    def f(x):
        return x / c.t

    return loop(wrap(f), between=lambda i: i == 5 and setattr(c, "t", 0.5))


def case_namespace_cfg(device, wrap):
    c = argparse.Namespace(t=1.0)

    def f(x):
        return x / c.t

    return loop(wrap(f), between=lambda i: i == 5 and setattr(c, "t", 0.5))


def case_deque_framestack(device, wrap):
    d = collections.deque([batch(), batch()], maxlen=2)
    _kept_alive = list(d)

    def f(x):
        return x + torch.stack(list(d)).sum(0)

    return loop(wrap(f), between=lambda i: i == 5 and d.append(batch()))


def case_deque_tensor_argument(device, wrap):
    d = collections.deque([batch(), batch()], maxlen=8)

    def f(d):
        return torch.stack(list(d)).mean(0)

    return loop(wrap(f), between=lambda i: i == 5 and d.append(batch()), make=lambda i: (d,))


def case_iterator_next(device, wrap):
    it = iter([1.0, 1.0, 1.0, 1.0, 2.0, 3.0, 4.0, 5.0])

    def f(x):
        return x * next(it)

    return loop(wrap(f))


def case_default_arg_mut(device, wrap):
    def f(x, c={"k": 1.0}):
        return x * c["k"]

    return loop(wrap(f), between=lambda i: i == 5 and f.__defaults__[0].update(k=2.0))


def case_decorated_no_grad(device, wrap):
    k = 1.0

    @torch.no_grad()
    def f(x):
        return x * k

    g = wrap(f)
    seen = []
    for i in range(8):
        if i == 5:
            k = 2.0
        seen.append(g(batch()))
    return seen


def case_shapes40(device, wrap):
    m = nn.Linear(8, 8)
    return loop(wrap(m), 200, make=lambda i: (batch(1 + i % 40, 8),))


def case_kv_grow(device, wrap):
    cache = [batch(1, 8)]

    def f(x):
        cache[0] = torch.cat([cache[0], x])
        return cache[0].sum(0)

    return loop(wrap(f), 12)


def case_kv_list_append(device, wrap):
    cache = []

    def f(x):
        cache.append(x * 2)
        return torch.cat(cache[-1:]).sum(0)

    return loop(wrap(f), 12), cache


def case_sched_outside(device, wrap):
    m = nn.Linear(8, 1)
    opt = torch.optim.AdamW(m.parameters(), 0.1, fused=True)
    s = torch.optim.lr_scheduler.StepLR(opt, 5)

    def f(x):
        loss = m(x).pow(2).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    return (
        loop(wrap(f), 16, grad=True, between=lambda i: i and s.step()),
        m.weight.detach(),
        opt.state_dict()["state"],
    )


def case_freeze_later(device, wrap):
    m = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    opt = torch.optim.SGD(m.parameters(), 0.1)

    def f(x):
        opt.zero_grad()
        loss = m(x).pow(2).mean()
        loss.backward()
        opt.step()
        return loss.detach()

    return loop(
        wrap(f), 16, grad=True, between=lambda i: m[0].requires_grad_(not 5 <= i < 10)
    ), m.state_dict()


def case_assert_nan_check(device, wrap):
    def f(x):
        y = x * 2
        if not torch.isfinite(y).all():
            return None
        return y

    return loop(wrap(f), make=lambda i: (batch() / (i != 5),))


def case_batch_object_fresh(device, wrap):
    class B:
        def __init__(self):
            self.x = batch()

    return loop(wrap(lambda b: b.x * 2), 12, make=lambda i: (B(),))


def case_returns_set_or_list_const(device, wrap):
    def f(x):
        return x * 2, {1, 2}, types.SimpleNamespace(n=0)

    g = wrap(f)
    seen = []
    for i in range(6):
        _, s, ns = g(batch())
        ns.n += 1
        s.add(10 + i)
        seen.append((len(s), ns.n))
    return seen


def case_returns_namespace(device, wrap):
    g = wrap(lambda x: types.SimpleNamespace(y=x * 2))
    return [d.y for d in loop(g)]


def case_returns_defaultdict(device, wrap):
    def f(x):
        d = collections.defaultdict(list)
        d["a"].append(x * 2)
        return d

    return [d["a"] for d in loop(wrap(f))]


def case_returns_closure(device, wrap):
    def f(x):
        y = x * 2
        return lambda: y

    return [d() for d in loop(wrap(f))]


def case_returns_size(device, wrap):
    return loop(wrap(lambda x: (x * 2, x.shape)))


def case_tensor_attr(device, wrap):
    def f(x):
        return x * x.k

    def make(i):
        x = batch()
        x.k = 1 + (i > 4)
        return (x,)

    return loop(wrap(f), make=make)


def case_sum_of_list_in_module_deep(device, wrap):
    class Sch:
        def __init__(self):
            self.cfg = types.SimpleNamespace(inner=types.SimpleNamespace(g=1.0))

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.sch = Sch()

        def forward(self, x):
            return x * self.sch.cfg.inner.g

    m = M()
    return loop(wrap(m), between=lambda i: i == 5 and setattr(m.sch.cfg.inner, "g", 2.0))


def case_method_decorated(device, wrap):
    class T:
        def __init__(self):
            self.global_step = 0
            self.temp = 1.0

        @wrap
        def f(self, x):
            return x / self.temp

    t = T()

    def b(i):
        t.global_step += 1
        if i == 5:
            t.temp = 0.5

    return loop(t.f, between=b)


def case_deepcopy_captured_forward(device, wrap):
    m = nn.Linear(8, 8)
    m.forward = wrap(m.forward)
    loop(m)
    e = copy.deepcopy(m)
    e.weight.data.zero_()
    return loop(e)


def case_module_api(device, wrap):
    m = wrap(nn.Linear(8, 8))
    m.eval()
    return loop(m)
