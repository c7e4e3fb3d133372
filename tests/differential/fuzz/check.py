"""Compare a program's values, gradients, strides, aliasing and errors with eager's."""

import math
import warnings
from collections import Counter

import hypothesis
import torch
from hypothesis import strategies

import ruda_fusion
from tests.compare import compare
from tests.differential.fuzz.programs import KINDS, namespace, write_program

# Each step draws all its choices from one seed, so dropping a step leaves the others alike.
STEPS = strategies.lists(strategies.binary(min_size=6, max_size=6), min_size=1, max_size=12)
PROGRAMS = strategies.tuples(STEPS, STEPS).map(lambda halves: halves[0] + halves[1])


def run(program, device, context, sync=None):
    scope = namespace(device)
    scope["sync"] = sync or scope["sync"]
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


def sharing(tensors):
    first = {}
    return [
        (first.setdefault(t.untyped_storage(), name), t.storage_offset())
        for name, t in tensors.items()
    ]


def compare_gradients(got, want, numerics):
    if numerics == "exact" or want is None:
        return compare(got, want, tolerance=0)
    assert got.stride() == want.stride()
    # Whether an infinity stays one or becomes NaN depends on the formula.
    got, want = (own.resolve_conj() for own in (got, want))
    if want.is_complex():
        got, want = (own.masked_fill(~own.isfinite(), math.nan) for own in (got, want))
    finite = (grad.nan_to_num(math.nan, math.nan, math.nan) for grad in (got, want))
    return torch.testing.assert_close(*finite, equal_nan=True)


def compare_value(program, name, got, want):
    try:
        if name in program.close:
            torch.testing.assert_close(got, want, equal_nan=True, check_stride=True)
        else:
            compare(got, want, tolerance=0)
            assert got.stride() == want.stride(), "strides of axes of one element"
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def check_program(program, device, backend):
    """Return the counts of the fused run, and of the gradients that were compared."""
    fused = ruda_fusion.fuse(backend=backend, numerics=program.numerics)
    eager = ruda_fusion.fuse(enabled=False)
    got, *got_rest = run(program, device, fused, ruda_fusion.sync)
    want, *want_rest = run(program, device, eager)
    assert got_rest == want_rest
    assert sharing(got) == sharing(want)
    assert [t._version for t in got.values()] == [t._version for t in want.values()]
    leaves = [name for name in want if name.startswith("leaf_")]
    for name in want:
        compare_value(program, name, got[name], want[name])
    for name in leaves:
        compare_gradients(got[name].grad, want[name].grad, program.numerics)
    faults = [key for key in fused.stats.eager_reasons if "failed" in key[1]]
    assert not faults, faults
    return fused.stats.counts() | {"gradients": sum(want[name].grad is not None for name in leaves)}


def fuzz(count, device, backend, seed, checker=check_program):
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
            totals.update(checker(program, device, backend), programs=1)

    check()
    return totals
