"""The roles of the axes in a sweep: work on a plane of scores, which a tile computes as it goes."""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.ir.graph import Stage
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import Int, Var, is_same

Axes = tuple[Var, ...]


class SweepAxes(NamedTuple):
    """A tile has a block of the plane's `rows`, and loops over its `steps`."""

    batch: Axes
    rows: Axes
    steps: Axes
    # The axes that each matmul of scores reduces, and those that each one of weights adds.
    depths: tuple[Axes, ...]
    features: tuple[Axes, ...]

    @property
    def plane(self) -> tuple[Axes, Axes, Axes]:
        return self.batch, self.rows, self.steps


def of(stages: Sequence[Stage], order: Sequence[Var] = ()) -> SweepAxes:
    """Within each role, the axes are in this order, or else in that of the stages' loops."""
    order = order or [*dict.fromkeys(axis for stage in stages for axis in stage.loops)]

    def among(axes: frozenset[Var] | Axes) -> Axes:
        return tuple(axis for axis in order if axis in axes)

    scores = [own for stage in stages for own in stage.scores]
    totals = [own for stage in stages for own in stage.reductions if own not in scores]
    rows, steps = sides_of(scores[0])
    if totals and steps != {*totals[0].detail.axes}:
        rows, steps = steps, rows
    weighed = (own.args[0].args for own in totals if own.args[0].op == "dot")
    return SweepAxes(
        among(scores[0].axes - rows - steps),
        among(rows),
        among(steps),
        tuple(dict.fromkeys(among(own.detail.axes) for own in scores)),
        tuple(dict.fromkeys(among(value.axes - weight.axes) for weight, value in weighed)),
    )


def sides_of(scores: Node) -> tuple[frozenset[Var], frozenset[Var]]:
    """The axes along which only the left factor varies, and those of the right one."""
    left, right = scores.args[0].args
    return left.axes - right.axes, right.axes - left.axes


def matched(first: SweepAxes, second: SweepAxes) -> dict[Var, Int]:
    """The first sweep's axis for each of the second's, or nothing if their planes differ.

    A depth or a set of features that has no match gets new names.
    """
    pairs = [*zip(first.plane, second.plane, strict=True)]
    if not all(_are_alike(*pair) for pair in pairs):
        return {}
    count = sum(map(len, (*first.plane, *first.depths, *first.features)))
    for known, others in (first.depths, second.depths), (first.features, second.features):
        for own in others:
            new = tuple(Var(f"w{count}_{axis}", axis.size) for axis in own)
            pairs.append((next((axes for axes in known if _are_alike(axes, own)), new), own))
    return {old: new.expr for pair in pairs for new, old in zip(*pair, strict=True)}


def _are_alike(first: Axes, second: Axes) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(is_same(a.size, b.size) for a, b in pairs)
