"""Keep indices affine: split the loops that divisions take apart, and collapse contiguous ones.

    before:  y[i] = x[5*(i % 3) + i // 3] for i < 15
    after:   y[3*i + j] = x[5*j + i] for i < 5, j < 3

A reshape between two ops leaves `i // n` and `i % n`. Once the loop is split as `i = n*high + low`,
those are `high` and `low`. Two loops that every index steps through as one become a single loop.
"""

from ruda_fusion.ir.graph import Graph, Stage, collapsing, renumbering, splitting
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import collapsible, dominant_accesses
from ruda_fusion.symbolic import FloorDiv, Int, Mod, Var, affine, atoms, hint, quotient


def simplify_indices(graph: Graph, target: Target) -> Graph:
    return graph.with_stages(_collapsed(without_divisions(stage)) for stage in graph.stages)


def without_divisions(stage: Stage) -> Stage:
    """The stage with its loops split until no further split removes a division."""
    while split := _find_split(stage):
        stage = stage.rewrite(splitting(*split)[0])
    return stage.rewrite(renumbering(stage.loops))


def _collapsed(stage: Stage) -> Stage:
    while len(stage.loops) > 1:
        strides = dominant_accesses([stage])[0].strides
        outer_first = sorted(strides, key=strides.__getitem__, reverse=True)
        if not (pairs := collapsible([stage], outer_first)):
            break
        stage = stage.rewrite(collapsing(stage.loops, pairs))
    return stage.rewrite(renumbering(stage.loops))


def _find_split(stage: Stage) -> tuple[Var, Int, Int] | None:
    """An axis whose split removes a division, with the outer and inner sizes. Scans stay whole."""
    scanned = {axis for node in stage.reductions if node.op == "scan" for axis in node.detail.axes}
    for atom in (atom for index in stage.indices for atom in atoms(index)):
        if not isinstance(atom, FloorDiv | Mod):
            continue
        for axis, stride in affine(atom.numerator).items():
            period = hint(atom.denominator) // abs(hint(stride) or 1)
            if axis in scanned or not 1 < period < hint(axis.size):
                continue
            inner = quotient(atom.denominator, stride if hint(stride) > 0 else -stride)
            outer = None if inner is None else quotient(axis.size, inner)
            if inner is not None and outer is not None:
                return axis, outer, inner
    return None
