"""A program as a captured function and as a saved one, recorded on other inputs than it gets."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path

import torch

import ruda_fusion
from tests.differential.fuzz.check import compare_gradients, compare_value, run, sharing
from tests.differential.fuzz.programs import namespace, sample


def _function(program, device):
    """Its inputs become arguments. It returns every tensor, the gradients, and what it read."""
    refused = {line for line, *_ in run(program, device, ruda_fusion.fuse(enabled=False))[1]}
    given = [re.sub(r"sample\(.*device\)", "next(given)", line) for line in program.inputs]
    given = [line.replace(".requires_grad_", ".detach().requires_grad_") for line in given]
    lines = [*given, *(line for line in program.lines if line not in refused)]
    # A generator of the function's own would keep it from being captured.
    known = functools.cache(sample)
    start = namespace(device) | {
        "sample": lambda n, shape, *rest: known(n, tuple(shape), *rest).clone()
    }
    # Neither `exec` nor `locals` is replayed, so a first run finds the names for a real function.
    first = start | {"given": iter(_inputs(program, device))}
    exec("\n".join(lines), first)
    names = [name for name, x in first.items() if isinstance(x, torch.Tensor)]
    ending = f"return dict({', '.join(f'{name}={name}' for name in names)})"
    exec("\n    ".join(["def body(given, seen):", *lines, ending]), start)

    def fn(*inputs):
        tensors = start["body"](iter(inputs), seen := [])
        gradients = {name: x.grad for name, x in tensors.items() if name.startswith("leaf_")}
        return {name: x.detach() for name, x in tensors.items()}, gradients, repr(seen)

    return fn


def _inputs(program, device, shift=0):
    """The program is well defined only for its own inputs, which have no shift."""
    scope = namespace(device) | {"sample": lambda seed, *rest: sample(seed + shift, *rest)}
    return [eval(re.search(r"sample\(.*device\)", line)[0], scope) for line in program.inputs]


def check_replays(program, device, backend):
    """Return the counts of the captured function, and whether it was saved and loaded."""
    fn, options = _function(program, device), {"backend": backend, "numerics": program.numerics}
    wanted_inputs = _inputs(program, device)
    want, wanted_gradients, wanted_reads = fn(*wanted_inputs)

    def check(step):
        inputs = _inputs(program, device)
        got, gradients, reads = step(*inputs)
        assert (list(got), reads) == (list(want), wanted_reads)
        assert sharing(got) == sharing(want)
        for name in want:
            compare_value(program, name, got[name], want[name])
        for name in wanted_gradients:
            compare_gradients(gradients[name], wanted_gradients[name], program.numerics)
        for pair in zip(inputs, wanted_inputs, strict=True):
            compare_value(program, "an input", *pair)

    step = ruda_fusion.capture(fn, **options)
    for _ in range(2):
        # Other inputs may divide by zero.
        with contextlib.suppress(RuntimeError):
            step(*_inputs(program, device, shift=1))
    # If it reads values, the first of these fails a guard. On a GPU the last is a CUDA graph.
    for _ in range(3 + (device != "cpu")):
        check(step)
    counts = step.stats.counts()
    if not step.stats.replays:
        return counts | {f"not replayed: {next(reversed(step.stats.reasons))}": 1}
    with tempfile.TemporaryDirectory() as folder:
        step.save(Path(folder, "graph"))
        loaded = ruda_fusion.load(Path(folder, "graph"), device, **options)
    for _ in range(2):
        check(loaded)
    return counts | {"loaded": 1}
