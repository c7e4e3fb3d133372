"""A fuzzer of chains of inexact ops, such as a sum of a softmax. The exit status is 1 on a failure.

    python -m tests.differential.fuzz.chains 2000 --seed 1 --backend llvm

`programs.py` computes only with values that match eager bit for bit, so it never chains such ops.
Here every op is continuous, and a result may be only a few times further from float64's than
eager's own is. Each chain runs at several sizes, so that its kernels with symbols are tested too.
"""

import argparse
import math
import random
import sys

import torch
import torch.nn.functional as F

import ruda_fusion
from tests import backends

SIZES = [2, 3, 4, 7, 8, 12, 16, 20, 33, 64, 130, 256, 1000, 4096]
# `x` is the latest value, `y` an earlier one that broadcasts to it, and `d` and `e` are axes.
FORMS = """
    x.softmax(d); x.log_softmax(d); x - x.logsumexp(d, True); x - x.mean(d, True)
    x - x.amax(d, True); x / (1 + x.abs().sum(d, True)); x * x.var(d, correction=0, keepdim=True)
    x.sum(d); x.mean(d); x.amin(d); x.logsumexp(d); x.square().mean(list({d, e})); x.cumsum(d)
    x.sum(d, True); x * x.mean(); F.normalize(x + 3, dim=d); F.layer_norm(x, x.shape[-1:], eps=1.0)
    F.group_norm(x, 1, eps=1.0); F.batch_norm(x, None, None, training=True, eps=1.0)
    x + y; x * y; x - y.tanh(); torch.maximum(x, y); (x * y).sum(d); x.tanh(); F.gelu(x); x.sin()
    x.transpose(d, e); x.transpose(d, e).contiguous(); x.flip(d); x.roll(1, d); x.flatten(1)
    x.narrow(d, 1, x.shape[d] - 1); x[..., ::2]; x.select(d, -1); x.unflatten(d, (2, -1))
    x.unflatten(d, (-1, 4)); torch.cat([x, x * 2], d); torch.stack([x, y.expand_as(x)], d)
    F.pad(x, (1, 2)); x.unfold(d, 3, 2); x.diff(dim=d); x.tril(); x.repeat_interleave(2, d)
    F.avg_pool1d(x, 3, 2, 1); F.max_pool2d(x, 2); F.interpolate(x, scale_factor=2, mode="bilinear")
    x.index_select(d, torch.arange(x.shape[d], device=x.device) // 2); x[..., :8] @ x[..., :8].mT
    x.clone().narrow(d, 0, 1).add_(1) * x
"""
FORMS = [form.strip() for line in FORMS.strip().splitlines() for form in line.split(";")]


def run(steps, x):
    """The values of a chain, with its input first."""
    values = [x]
    for form, earlier, d, e in steps:
        names = {"x": values[-1], "y": values[earlier], "d": d, "e": e, "torch": torch, "F": F}
        values.append(eval(form, names))
    return values


def generate(draw, most):
    """The steps of a chain, the shapes of its inputs, and the positions of its results."""
    while math.prod(shape := draw.choices(SIZES, k=draw.choice([2, 2, 3, 3, 4]))) > most:
        pass
    steps, axis = [], draw.randrange(len(shape))
    for _ in range(draw.randint(2, 8)):
        axis = axis if draw.random() < 0.6 else draw.randrange(len(shape))
        step = draw.choice(FORMS), draw.randrange(len(steps) + 1), axis, draw.randrange(len(shape))
        steps += [step] * _fits([*steps, step], shape, most)
    at = draw.randrange(len(shape))
    others = ([*shape[:at], shape[at] + more, *shape[at + 1 :]] for more in (4, 9))
    shapes = [shape, *(own for own in others if _fits(steps, own, most))]
    return steps, shapes, [-1, draw.randrange(len(steps) + 1)][: draw.randint(1, 2)]


def _fits(steps, shape, most):
    try:
        return all(0 < x.numel() <= 8 * most for x in run(steps, torch.zeros(shape)))
    except (RuntimeError, IndexError, ValueError, NotImplementedError):
        return False


def check(seed, backend="llvm", device="cpu", most=2**18):
    """Return the number of ops that fused, or raise AssertionError."""
    steps, shapes, kept = generate(random.Random(seed), most)
    context = ruda_fusion.fuse(backend=backend)

    def results(x):
        x = x.clone().requires_grad_(seed % 3 == 0)
        wanted = [values[at] for values in [run(steps, x)] for at in kept]
        if x.requires_grad:
            wanted[0].sin().sum().backward()
        return [*wanted, *[x.grad] * x.requires_grad]

    for shape in shapes:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
        with context:
            fused = results(x)
        for got, eager, exact in zip(fused, results(x), results(x.double()), strict=True):
            error, own = ((value - exact).norm().item() for value in (got, eager))
            allowed = 10 * own + 1e-4 * (exact.norm().item() + exact.numel() ** 0.5)
            assert error <= allowed, f"seed {seed}: {error} > {allowed} at {shape}: {steps}"
    return context.stats.fused_ops


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many chains")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="llvm")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--most", type=int, default=2**18, help="the elements of an input")
    options = parser.parse_args()
    backends.register()
    failed = 0
    for seed in range(options.seed * 10**6, options.seed * 10**6 + options.count):
        try:
            check(seed, options.backend, options.device, options.most)
        except AssertionError as error:
            failed += 1
            print(seed, error, flush=True)
    print(f"{options.count} chains: {failed} differ from eager")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
