"""The index simplifier agrees with brute force, at every size that its guards pass."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_fusion.symbolic import (
    FloorDiv,
    Guards,
    Mod,
    Var,
    affine,
    at_most,
    bounds,
    conjoin,
    decide,
    equal,
    flatten,
    floordiv,
    hint,
    interval,
    is_zero,
    mod,
    quotient,
    substitute,
    unflatten,
    within,
)
from ruda_fusion.symbolic.fitting import fit

# Recipes are Python over the sizes n and m and the variables i and j, which range over them.
# Run on integers they give the truth, and on expressions what the simplifier makes of them.
SIZES = st.sampled_from(["1", "2", "3", "4", "6", "n", "m", "2*n", "n*m", "n+1", "m+n"])
FACTORS = st.one_of(SIZES, SIZES.map("-({})".format), st.integers(-9, 9).map(str))
INDICES = st.recursive(
    st.builds("({})*i + ({})*j + ({})".format, FACTORS, FACTORS, FACTORS),
    lambda inner: st.one_of(
        st.builds("floordiv({}, {})".format, inner, SIZES),
        st.builds("mod({}, {})".format, inner, SIZES),
        st.builds("({})*({}) + {}".format, inner, FACTORS, inner),
    ),
    max_leaves=3,
)
DIVISIONS = st.builds("{}({}, {})".format, st.sampled_from(["floordiv", "mod"]), INDICES, SIZES)
HINTS = st.tuples(st.integers(1, 6), st.integers(1, 6))
PLAIN = {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b}

both_kinds_of_size = pytest.mark.parametrize("symbolic", [False, True], ids=["numbers", "symbols"])


class Space:
    def __init__(self, hints, symbolic):
        self.guards, self.hints = Guards(), hints
        self.sizes = (
            [self.guards.symbol(at, n, 1) for at, n in enumerate(hints)] if symbolic else hints
        )
        self.i, self.j = map(Var, "ij", self.sizes)

    def build(self, recipe):
        names = dict(zip("nmij", [*self.sizes, self.i.expr, self.j.expr], strict=True))
        return eval(recipe, {"floordiv": floordiv, "mod": mod}, names)

    def points(self):
        """Every index at every pair of small sizes that the guards pass."""
        passes = self.guards.evaluator(self.sizes, ())
        assert passes(self.hints) is not None, "the guards refuse the sizes that made them"
        for n, m in itertools.product(range(1, 8), repeat=2):
            if passes((n, m)) is not None:
                for i, j in itertools.product(range(n), range(m)):
                    yield {"n": n, "m": m, "s0": n, "s1": m, "i": i, "j": j}


def function(*values):
    """Expressions print as Python."""
    code = compile(f"[{', '.join(map(str, values))}]", "<index>", "eval")
    return lambda point: eval(code, PLAIN, point)


@both_kinds_of_size
@settings(max_examples=150)
@given(DIVISIONS, HINTS)
def test_divisions_keep_their_value(symbolic, recipe, hints):
    space = Space(hints, symbolic)
    values = function(space.build(recipe), recipe)
    for point in space.points():
        got, want = values(point)
        assert got == want, point


@both_kinds_of_size
@given(INDICES, HINTS)
def test_bounds_hold(symbolic, recipe, hints):
    space = Space(hints, symbolic)
    values = function(*bounds(space.build(recipe)), recipe)
    for point in space.points():
        low, high, value = values(point)
        assert low <= value <= high, point


@both_kinds_of_size
@given(DIVISIONS, HINTS)
def test_a_numerator_that_varies_is_never_negative(symbolic, recipe, hints):
    """Triton's division rounds toward zero, and numpy's rounds down."""
    space = Space(hints, symbolic)
    found = getattr(space.build(recipe), "atoms", ())
    numerators = function(
        *(a.numerator for a in found if isinstance(a, FloorDiv | Mod) and a.varies)
    )
    for point in space.points():
        assert min(numerators(point), default=0) >= 0, point


@both_kinds_of_size
@given(DIVISIONS, INDICES, INDICES, HINTS)
def test_substitution_composes(symbolic, outer, first, second, hints):
    space = Space(hints, symbolic)
    inner = f"mod({first}, n)", f"mod({second}, m)"
    mapping = dict(zip((space.i, space.j), map(space.build, inner), strict=True))
    composed = function(substitute(space.build(outer), mapping))
    inside, outside = function(*inner), function(outer)
    for point in space.points():
        i, j = inside(point)
        assert composed(point) == outside(point | {"i": i, "j": j}), point


@both_kinds_of_size
@given(st.lists(st.one_of(INDICES, FACTORS), min_size=1, max_size=3), HINTS)
def test_a_mask_holds_where_its_conditions_do(symbolic, recipes, hints):
    space = Space(hints, symbolic)
    mask = conjoin(map(space.build, recipes))
    got, want = function(*([-1] if mask is None else mask)), function(*recipes)
    for point in space.points():
        assert (min(got(point), default=0) >= 0) == (min(want(point)) >= 0), point


@given(FACTORS, FACTORS, HINTS)
def test_answers_hold_wherever_their_guards_do(first, second, hints):
    for question, truth, either_answer in [
        (at_most, lambda a, b: a <= b, False),
        (equal, lambda a, b: a == b, False),
        (decide, lambda a, b: a <= b, True),
        (lambda a, b: is_zero(a - b), lambda a, b: a == b, True),
    ]:
        space = Space(hints, symbolic=True)
        a, b = space.build(first), space.build(second)
        answer, values = question(a, b), function(first, second)
        assert answer == truth(hint(a), hint(b))
        for point in space.points() if answer or either_answer else ():
            assert truth(*values(point)) == answer, point


@given(SIZES, SIZES, HINTS)
def test_a_quotient_is_whole(size, divisor, hints):
    space = Space(hints, symbolic=True)
    a, b = space.build(size), space.build(divisor)
    whole = quotient(a, b)
    assert (whole is None) == bool(hint(a) % hint(b))
    values = function(whole, size, divisor)
    for point in space.points() if whole is not None else ():
        got, a, b = values(point)
        assert got * b == a, point


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_unflatten_is_row_major(shape):
    flat = Var("i", math.prod(shape))
    index = function(*unflatten(flat.expr, shape))
    got = [tuple(index({"i": i})) for i in range(flat.size)]
    assert got == list(itertools.product(*map(range, shape)))


@both_kinds_of_size
@pytest.mark.parametrize(
    ("recipe", "simplest"),
    [
        ("floordiv(i, n)", "0"),
        ("mod(i, n)", "i"),
        ("floordiv(m*i + j, m)", "i"),
        ("mod(m*i + j, m)", "j"),
        ("floordiv(m*i + j, 2*m)", "floordiv(i, 2)"),
        ("mod(m*i + j, 2*m)", "m*mod(i, 2) + j"),
        ("floordiv(floordiv(i, 2), 3)", "floordiv(i, 6)"),
        ("mod(mod(i, 6), 3)", "mod(i, 3)"),
        ("floordiv(4*i + 3, 4)", "i"),
        ("mod(m*i + m - 1 - j, m)", "m - 1 - j"),
    ],
)
def test_simplification_leaves_no_guard(symbolic, recipe, simplest):
    space = Space((24, 10), symbolic)
    assert space.build(recipe) == space.build(simplest)
    if symbolic:
        assert space.guards.evaluator(space.sizes, ())((37, 11)) is not None


@both_kinds_of_size
def test_a_reshape_and_its_inverse_cancel(symbolic):
    space = Space((5, 7), symbolic)
    shape = (3, *space.sizes)
    axes, flat = list(map(Var, "abc", shape)), Var("flat", math.prod(shape))
    address = flatten([axis.expr for axis in axes], shape)
    assert unflatten(address, shape) == tuple(axis.expr for axis in axes)
    digits = dict(zip(axes, unflatten(flat.expr, shape), strict=True))
    assert substitute(address, digits) == flat.expr


def test_masks_drop_what_the_ranges_decide():
    i = Var("i", 10)
    assert conjoin(within(i.expr, 10)) == ()
    assert conjoin(within(i.expr - 10, 5)) is None
    assert conjoin([i.expr - 6, 4 - i.expr]) is None
    assert conjoin([i.expr - 2, i.expr - 4]) == (i.expr - 4,)
    assert interval(i, conjoin(within(i.expr - 2, 5))) == (2, 7)


def test_a_divided_variable_has_no_stride():
    i, j = Var("i", 10), Var("j", 10)
    assert affine(3 * i.expr + j.expr + mod(j.expr, 3)) == {i: 3}


@given(st.lists(st.tuples(*[st.integers(-3, 12)] * 5), min_size=1, max_size=5))
def test_a_fitted_pattern_serves_every_sample(samples):
    guards = Guards()
    pattern = fit(samples, guards)
    evaluate = guards.evaluator(pattern, pattern)
    assert [evaluate(sample) for sample in samples] == samples
    assert tuple(map(hint, pattern)) == samples[-1]


def test_fitting_finds_the_free_sizes():
    def numbers(rows, width):
        return rows, width, 64, 64 * width, rows * width, rows + width, width - 1

    guards = Guards()
    pattern = fit([numbers(3, 11), numbers(5, 17), numbers(4, 29), numbers(9, 13)], guards)
    evaluate = guards.evaluator(pattern, pattern)
    assert pattern[2] == 64
    assert evaluate(numbers(100, 1000)) == numbers(100, 1000)
    for at in range(len(pattern)):
        wrong = [n + (position == at) for position, n in enumerate(numbers(100, 1000))]
        assert evaluate(wrong) is None


def test_guards_divide_only_by_sizes_that_fit_the_pattern():
    guards = Guards()
    size = guards.symbol(0, 5, 1)
    is_zero(floordiv(size * size + 1, size - 3))
    evaluate = guards.evaluator([size, size - 3], [size])
    assert evaluate([6, 3]) == (6,)
    assert evaluate([3, 7]) is None
