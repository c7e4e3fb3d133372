"""Access analysis: which elements a stage reads and writes, and with what strides."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.symbolic import (
    FloorDiv,
    Int,
    Mask,
    Mod,
    Var,
    affine,
    at_most,
    atoms,
    bounds,
    conjoin,
    divide,
    elements,
    hint,
    interval,
    linear,
    matches,
    mod,
    product,
    variables,
)

# A broadcast axis needs this many positions to be tiled as a reduction's columns.
MIN_COLUMNS = 16
# The columns that one tile of a reduction takes, at the least.
SHARED_COLUMNS = 8
# The stride that an axis is given if it is inside a division or a lookup: larger than any real one.
UNKNOWN_STRIDE = 2**62


class MemoryAccess(NamedTuple):
    """A load or a store of element `at` of a value."""

    value: Value
    at: Int
    itemsize: int
    is_store: bool
    accumulates: bool = False

    @property
    def nbytes(self) -> int:
        """The bytes accessed over all the loops that the index depends on."""
        return elements(variables(self.at)) * self.itemsize

    @property
    def strides(self) -> dict[Var, int]:
        """The absolute stride of each axis in bytes, for the sizes at hand."""
        steps = _likely_steps(self.at) if self.accumulates else affine(self.at)
        known = {var: abs(hint(step)) * self.itemsize for var, step in steps.items()}
        return dict.fromkeys(sorted(variables(self.at), key=str), UNKNOWN_STRIDE) | known

    @property
    def inner(self) -> Var | None:
        """The axis with the smallest stride."""
        strides = self.strides
        return min(strides, key=strides.__getitem__, default=None)

    def coincides(self, other: "MemoryAccess") -> bool:
        """Whether both touch the same element in each iteration, and no other iteration does."""
        plain = len(affine(self.at)) == len(linear(self.at)[0])
        plain &= not (self.accumulates or other.accumulates)
        return plain and (self.at, self.itemsize) == (other.at, other.itemsize)

    def avoids(self, other: "MemoryAccess") -> bool:
        """Whether the two are provably disjoint, in the whole storage or modulo a stride."""
        periods = [step for step in linear(self.at)[0].values() if hint(step) > 1]
        for period in (None, *periods) if self.itemsize == other.itemsize else (None,):
            (low, high), (start, stop) = self._span(period), other._span(period)
            if at_most(high, start) or at_most(stop, low):
                return True
        return False

    def _span(self, period: Int | None) -> tuple[Int, Int]:
        """The start and stop of the accessed bytes, with the index taken modulo `period`."""
        low, high = bounds(mod(self.at, period) if period and at_most(1, period) else self.at)
        return low * self.itemsize, (high + 1) * self.itemsize


def _likely_steps(at: Int) -> dict[Var, Int]:
    """Each axis's stride in a scatter, as if the looked-up positions rose one by one."""
    steps: dict[Var, Int] = {}
    parts = linear(at)[0]
    for monomial in sorted(parts, key=lambda monomial: isinstance(monomial[0], Var)):
        steps.update(dict.fromkeys(variables(product(a.expr for a in monomial)), parts[monomial]))
    return steps


def store_of(stage: Stage) -> MemoryAccess:
    itemsize = stage.expr.dtype.itemsize
    return MemoryAccess(stage.value, stage.at, itemsize, True, stage.combine is not None)


def load_of(node: Node) -> MemoryAccess:
    return MemoryAccess(node.detail.value, node.detail.at, node.dtype.itemsize, False)


def accesses_of(stages: Iterable[Stage]) -> list[MemoryAccess]:
    """The distinct loads and stores of some stages."""
    return list(dict.fromkeys(itertools.chain.from_iterable(map(_accesses, stages))))


@functools.lru_cache(maxsize=1024)
def _accesses(stage: Stage) -> tuple[MemoryAccess, ...]:
    """They are remembered, since a growing nest asks for its stages' again at each merge."""
    return store_of(stage), *map(load_of, stage.loads)


def dominant_accesses(stages: Iterable[Stage]) -> list[MemoryAccess]:
    """The accesses with at least a sixteenth of the largest one's bytes, largest first."""
    accesses = sorted(accesses_of(stages), key=lambda access: -access.nbytes)
    return [access for access in accesses if 16 * access.nbytes >= accesses[0].nbytes]


def column_axis(leader: MemoryAccess, kept: Sequence[Var]) -> Var | None:
    """The axis of a reduction's columns, or None if it reduces rows.

    `kept` are the axes that are not reduced, and `leader` is the largest access. Columns run along
    the kept axis on which that access is contiguous, or else along one on which it is broadcast.
    """
    if leader.inner in kept:
        return leader.inner
    broadcast = [axis for axis in kept if axis not in leader.strides]
    return broadcast[-1] if leader.strides and elements(broadcast[-1:]) >= MIN_COLUMNS else None


def largest_load(stage: Stage) -> MemoryAccess | None:
    return max(map(load_of, stage.loads), key=lambda access: access.nbytes, default=None)


def most_tiles(reduction: Stage) -> int:
    """About how many tiles a reduction can have. Columns share theirs, so that loads coalesce."""
    largest = largest_load(reduction)
    has_columns = largest is not None and column_axis(largest, reduction.axes) is not None
    return max(1, elements(reduction.axes) // (SHARED_COLUMNS if has_columns else 1))


def is_interleaved(stages: Iterable[Stage]) -> bool:
    """Whether a lane accesses adjacent elements that no other lane does, as in RGB pixels."""
    strided = [
        t for t in dominant_accesses(stages) if min(t.strides.values(), default=0) > t.itemsize
    ]
    starts = {(t.is_store or t.value, t.at) for t in strided}
    return any((side, at + 1) in starts for side, at in starts)


def seams(kernel: Kernel) -> dict[Var, list[int]]:
    """For each axis, the positions at which a selection changes its branch, as in a `cat`."""
    found: dict[Var, list[int]] = {}
    for condition in (c for node in kernel.nodes if node.op == "inside" for c in node.detail):
        parts, offset = linear(condition)
        for axis in variables(condition):
            if isinstance(offset, int) and parts in ({(axis,): 1}, {(axis,): -1}):
                found.setdefault(axis, []).append(-offset if offset < 0 else offset + 1)
    return found


def collapsible(stages: Sequence[Stage], axes: Iterable[Var]) -> list[tuple[Var, Var]]:
    """The pairs of neighbours that can become one loop. The outermost axis comes first."""
    return [pair for pair in itertools.pairwise(axes) if can_collapse(stages, *pair)]


def can_collapse(stages: Sequence[Stage], outer: Var, inner: Var) -> bool:
    """Whether every index steps through the two loops as one, and all reduce both or neither."""
    spans = [span for s in stages for span in (s.axes, *(n.detail.axes for n in s.reductions))]
    if any((outer in span) != (inner in span) for span in spans):
        return False
    indices = list(dict.fromkeys(index for stage in stages for index in stage.indices))
    indices += [a.numerator for i in indices for a in atoms(i) if isinstance(a, FloorDiv | Mod)]
    strides = (linear(index)[0] for index in indices)
    return all(matches(s.get((outer,), 0), s.get((inner,), 0) * inner.size) for s in strides)


def covers(later: Stage, earlier: Stage) -> bool:
    """Whether the later stage overwrites every element that the earlier one writes."""
    return store_of(later).coincides(store_of(earlier))


def locate(stage: Stage, at: Int) -> tuple[dict[Var, Int], list[Int]] | None:
    """Invert a store: the iteration that writes element `at`, and the conditions that one does.

    Returns None unless the store's index is affine and writes no element twice.
    """
    strides = affine(stage.at)
    if stage.is_scatter or set(strides) != set(stage.axes):
        return None
    order = sorted(stage.axes, key=lambda axis: -hint(strides[axis]))
    reaches: list[Int] = [0]
    for axis in reversed(order):
        if not at_most(reaches[0] + 1, strides[axis]):
            return None
        reaches.insert(0, reaches[0] + (axis.size - 1) * strides[axis])

    # Taking the offset digit by digit keeps it out of the divisions, unless a digit would carry.
    skipped, digits = linear(stage.at)[1], []
    for axis, reach in zip(order, reaches[1:], strict=True):
        digit, skipped = divide(skipped, strides[axis])
        digits.append(digit)
        if not at_most(skipped + reach + 1, strides[axis]):
            at, skipped, digits = at - linear(stage.at)[1], 0, [0] * len(order)
            break
    point, conditions = {}, []
    for axis, digit in zip(order, digits, strict=True):
        position, at = divide(at, strides[axis])
        point[axis] = position - digit
        conditions += [point[axis], axis.size - 1 - point[axis]]
    return point, [*conditions, at - skipped, skipped - at]


def restrict_to_mask(at: Int, mask: Mask) -> tuple[dict[Var, Int], dict[Var, Int]]:
    """Substitutions to loop variables that range only where the mask holds, and back again."""
    there: dict[Var, Int] = {}
    back: dict[Var, Int] = {}
    for var in sorted(variables(at), key=str) if mask else ():
        start, stop = interval(var, mask)
        if (start, stop) != (0, var.size):
            narrow = Var(f"{var}n", stop - start)
            there[var], back[narrow] = narrow.expr + start, var.expr - start
    return there, back


def recompute(stage: Stage, load: Node) -> Node | None:
    """The expression for what a load of the stage's value reads, or None if that is unknown."""
    if load.dtype.itemsize != stage.expr.dtype.itemsize:
        return None
    _, at, mask = load.detail
    if store_of(stage).coincides(load_of(load)):
        return Rewriter(conditions=mask).node(stage.expr).bitcast(load.dtype)
    there, back = restrict_to_mask(at, mask)
    located = locate(stage, Rewriter(axes=there).index(at))
    if located is None or (stage.base is not None and conjoin(located[1]) != ()):
        return None
    expr = Rewriter(axes=located[0]).node(stage.expr)
    return Rewriter(axes=back, conditions=mask).node(expr).bitcast(load.dtype)
