"""Train random modules in random ways, inside a context and in eager, and compare all that shows.

usage: python -m tests.replay.fuzz.training COUNT
"""

import argparse
import contextlib
import random
import sys
import warnings
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

import ruda_fusion
from ruda_fusion.replay.autograd import parts
from tests import backends
from tests.replay.fuzz.trained_models import WIDTH, random_model, random_source

STEPS = 10
# With a smaller epsilon, they would turn the noise in a gradient near zero into a whole step.
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("AdamW", {"eps": 1e-3}),
    ("Adam", {"eps": 1e-3, "amsgrad": True}),
    *((name, {"eps": 1e-3}) for name in ("RMSprop", "Adagrad", "Adamax", "RAdam")),
]


class Training:
    """One program. Two with the same seed make the same choices, and `seen` has what showed."""

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self._random = choose = random.Random(seed)
        self.source = random_source(choose)
        self._model, self._device = random_model(choose, self.source, device), device
        self._weights = [own for own in self._model.parameters() if own.requires_grad]
        name, options = choose.choice(OPTIMIZERS)
        options = options | {"lr": 0.01, "foreach": choose.random() < 0.5}
        self._optimizer = getattr(torch.optim, name)(self._weights, **options)
        gamma = choose.choice([1, 0.9])
        self._schedule = torch.optim.lr_scheduler.ExponentialLR(self._optimizer, gamma)
        self._lengths = choose.choice([[5], [3, 4, 5, 6, 7, 9]])
        self._input_kind = choose.choice(["plain", "leaf", "derived"])
        self._clips, self._drifts = choose.random() < 0.3, choose.random() < 0.1
        self._usual, self._oddity = choose.choice([self._plain, *self._ways()]), choose.random() / 2
        self.seen = []
        for at, weight in enumerate(self._weights):
            if choose.random() < 0.2:
                weight.register_hook(lambda gradient, at=at: self._hook(f"weight {at}", gradient))

    def _ways(self):
        return [
            *(self._plain, self._some_results, self._hooked, self._some_inputs, self._twice),
            *(self._two_calls, self._penalty, self._changed_weight, self._changed_result),
            *(self._checkpointed, self._packed, self._result_gradients, self._jacobian),
            *(self._other_data, self._frozen_penalty, self._late_hook, self._odd_backward),
        ]

    def run(self):
        for step in range(STEPS):
            is_odd = step > 2 and self._random.random() < self._oddity
            way = self._random.choice(self._ways()) if is_odd else self._usual
            self._hooks, self._leaves = {}, []
            try:
                shown = way()
            except RuntimeError as error:
                # Which gradients have arrived by then depends on the order of the nodes.
                self.seen.append((step, way.__name__, str(error)[:40]))
                self._optimizer.zero_grad()
                continue
            gradients = [_copy(own.grad) for own in (*self._weights, *self._leaves)]
            self.seen.append((step, way.__name__, shown, gradients, sorted(self._hooks.items())))
            if self._clips:
                torch.nn.utils.clip_grad_norm_(self._weights, 0.5)
            if self._random.random() < 0.85:
                self._optimizer.step()
                self._schedule.step()
                self._optimizer.zero_grad()
            self._model.scale += 0.01 * self._drifts
        self.seen += [self._model.state_dict(), self._optimizer.state_dict(), torch.rand(1)]

    def _hook(self, name, gradient):
        self._hooks[f"{name}, call {sum(own.startswith(f'{name},') for own in self._hooks)}"] = (
            _copy(gradient)
        )
        return None if gradient is None else gradient * 0.5

    def _call(self, call=None):
        """The results that require grad."""
        shape = 2, self._random.choice(self._lengths)
        x = torch.randn(*shape, WIDTH, dtype=torch.float64, device=self._device)
        if self._input_kind != "plain":
            self._leaves.append(x.requires_grad_())
        self._x = x.sin() if self._input_kind == "derived" else x
        results = (call or self._model)(self._x, torch.randint(WIDTH, shape, device=self._device))
        kept = [] if self._model.kept is None else [self._model.kept]
        self.seen.append([(_copy(own), own.requires_grad, own.is_leaf) for own in results + kept])
        return [own for own in results + kept if own.requires_grad] or [self._weights[0] * 1]

    def _loss(self, results):
        forms = (
            torch.sum,
            lambda x: x.sin().mean(),
            lambda x: x.t().cos().sum() if not x.dim() else x.mT.square().mean(),
        )
        return sum(self._random.choice(forms)(own) for own in results)

    def _some(self, items):
        return self._random.sample(items, self._random.randint(1, len(items)))

    # The ways in which a step finds its gradients.

    def _plain(self):
        self._call()[0].sin().mean().backward()

    def _some_results(self):
        self._loss(self._some(self._call())).backward()

    def _watch(self, results):
        for at, own in enumerate(results):
            own.register_hook(lambda gradient, at=at: self._hook(f"result {at}", gradient))
            own.retain_grad()

    def _hooked(self):
        self._watch(results := self._call())
        self._loss(results[:1]).backward()
        return [_copy(own.grad) for own in results]

    def _some_inputs(self):
        loss = self._loss(self._call())
        loss.backward(inputs=self._some(self._weights + self._leaves))
        loss.backward(inputs=self._some(self._weights)[:1])

    def _twice(self):
        results = self._call()
        self._loss(results[:1]).backward(retain_graph=self._random.random() < 0.7)
        self._loss(results[-1:]).backward()

    def _two_calls(self):
        self._loss([self._call()[0], self._call()[-1]]).backward()

    def _penalty(self):
        self._watch(results := self._call())
        inputs = [*self._leaves, self._random.choice(self._weights)]
        for _ in range(self._random.choice([1, 1, 2])):
            loss = self._loss(results[:1])
            found = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
            results = [loss + sum(own.tanh().sum() for own in found if own is not None)]
        results[0].backward()

    def _changed_weight(self):
        loss = self._loss(self._call())
        with torch.no_grad():
            self._random.choice([*self._weights, self._x]).mul_(0.99)
        loss.backward()

    def _other_data(self):
        loss, tensor = self._loss(self._call()), self._random.choice([*self._weights, self._x])
        tensor.data = tensor.data * 0.9
        loss.backward()

    def _frozen_penalty(self):
        loss, (frozen, *others) = self._loss(self._call()[:1]), self._some(self._weights)
        inputs = [*self._leaves, *others] or [frozen]
        frozen.requires_grad_(inputs[0] is frozen)
        try:
            found = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        finally:
            frozen.requires_grad_()
        (loss + sum(own.tanh().sum() for own in found if own is not None)).backward()

    def _late_hook(self):
        results, scale = self._call(), torch.ones((), device=self._device, requires_grad=True)
        scale.register_hook(lambda _: self._watch(results[1:]))
        (self._loss(results[:1]) * scale).backward()

    def _odd_backward(self):
        loss = self._loss(self._call())
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
        with hooks, torch.autograd.set_detect_anomaly(self._random.random() < 0.5, check_nan=False):
            loss.backward()

    def _changed_result(self):
        results = self._call()
        self._random.choice(results).mul_(0.5)
        self._loss(results).backward()

    def _checkpointed(self):
        def call(*args):
            return checkpoint(self._model, *args, use_reentrant=False)

        self._loss(self._call(call)).backward()

    def _packed(self):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), torch.clone):
            results = self._call()
        self._loss(results).backward()

    def _result_gradients(self):
        results = self._call()
        return torch.autograd.grad(
            self._loss(results[:1]), results + self._weights, allow_unused=True
        )

    def _jacobian(self):
        result = self._call()[0]
        seeds = torch.randn(2, *result.shape, dtype=result.dtype, device=self._device)
        return torch.autograd.grad(
            result, self._weights[-1:], seeds, is_grads_batched=True, allow_unused=True
        )


def _copy(tensor):
    is_batched = tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)
    return None if tensor is None or is_batched else tensor.detach().clone()


def _assert_alike(got, want):
    assert type(got) is type(want), f"got {got}, and not {want}"
    if isinstance(want, dict):
        _assert_alike([*got.items()], [*want.items()])
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"got {got}, and not {want}"
        for pair in zip(got, want, strict=True):
            _assert_alike(*pair)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
    else:
        assert got == want, f"got {got!r}, and not {want!r}"


def check(seed, backend="torch", device="cpu"):
    """Returns how many calls and backward passes were replayed."""
    context, runs = ruda_fusion.fuse(backend=backend), []
    # Half of the programs are cut into as many parts as a large model is.
    part_bytes = mock.patch.object(parts, "MIN_PART_BYTES", parts.MIN_PART_BYTES * (seed % 2))
    for around in (context, contextlib.nullcontext()):
        runs.append(Training(seed, device))
        with around, part_bytes, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runs[-1].run()
    for got, want in zip(runs[0].seen, runs[1].seen, strict=False):
        try:
            _assert_alike(got, want)
        except AssertionError as error:
            where = want[:2] if isinstance(want, tuple) else ""
            raise AssertionError(f"seed {seed} {where}\n{runs[0].source}{error}"[:2000]) from None
    return context.stats.replays


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    backends.register()
    replays, failed = [], 0
    for seed in range(options.seed * 10**6, options.seed * 10**6 + options.count):
        try:
            replays.append(check(seed, options.backend, options.device))
        except AssertionError as error:
            failed += 1
            print(error, end="\n\n", flush=True)
    print(f"{options.count} programs: {failed} differ from eager, and {sum(replays)} replays")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
