"""Compare a program's values, gradients, strides, aliasing and errors with eager's."""

import math
import warnings
from collections import Counter

import hypothesis
import torch
from hypothesis import strategies

import ruda_fusion
from tests.compare import compare
from tests.fuzz.programs import KINDS, namespace, write_program

# Each step draws all its choices from one seed, so dropping a step leaves the others alike.
STEPS = strategies.lists(strategies.binary(min_size=6, max_size=6), min_size=1, max_size=12)
PROGRAMS = strategies.tuples(STEPS, STEPS).map(lambda halves: halves[0] + halves[1])


def _run(program, device, context):
    scope = namespace(device)
    if context.fused:
        scope["sync"] = ruda_fusion.sync
    exec("\n".join(program.inputs), scope)
    errors = []
    with context:
        for line in program.lines:
            try:
                exec(line, scope)
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                errors.append((line, type(error).__name__, str(error)))
    tensors = {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}
    return tensors, errors, repr(scope["seen"])


def _aliasing(tensors):
    first = {}
    return [
        (first.setdefault(t.untyped_storage(), name), t.storage_offset(), t._version)
        for name, t in tensors.items()
    ]


def _compare_gradients(got, want, numerics):
    if numerics == "exact" or want is None:
        return compare(got, want, tolerance=0)
    assert got.stride() == want.stride()
    # Whether an infinity stays one or becomes NaN depends on the formula.
    finite = (grad.nan_to_num(math.nan, math.nan, math.nan) for grad in (got, want))
    return torch.testing.assert_close(*finite, equal_nan=True)


def check_program(program, device, backend):
    """Return the counts of the fused run, and of the gradients that were compared."""
    fused = ruda_fusion.fuse(backend=backend, numerics=program.numerics)
    eager = ruda_fusion.fuse(enabled=False)
    fused.fused, eager.fused = True, False
    got, *got_rest = _run(program, device, fused)
    want, *want_rest = _run(program, device, eager)
    assert got_rest == want_rest
    assert _aliasing(got) == _aliasing(want)
    leaves = [name for name in want if name.startswith("leaf_")]
    for name in want:
        try:
            if name in leaves:
                _compare_gradients(got[name].grad, want[name].grad, program.numerics)
            if name in program.close:
                torch.testing.assert_close(got[name], want[name], equal_nan=True, check_stride=True)
            else:
                compare(got[name], want[name], tolerance=0)
                assert got[name].stride() == want[name].stride(), "strides of axes of one element"
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    faults = [key for key in fused.stats.eager_reasons if "failed" in key[1]]
    assert not faults, faults
    return fused.stats.counts() | {"gradients": sum(want[name].grad is not None for name in leaves)}


def fuzz(count, device, backend, seed):
    """Check `count` programs. Returns their totals, or raises with a shrunk program."""
    totals = Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(PROGRAMS, strategies.sampled_from(["values", *KINDS]))
    def check(seeds, kind):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Hypothesis favours the same small values in every run, so its seed counts too.
            program = write_program([step + str(seed).encode() for step in seeds], device, kind)
            hypothesis.note(str(program))
            totals.update(check_program(program, device, backend), programs=1)

    check()
    return totals
