"""Order a kernel's loops as its memory lies, and merge those that it steps through as one."""

import itertools
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel, renumbering
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import touches
from ruda_fusion.symbolic import FloorDiv, Mod, Var, atoms, equal, linear


def order_loops(graph: Graph, target: Target) -> Graph:
    return graph.with_kernels(map(_order, graph.kernels))


def _order(kernel: Kernel) -> Kernel:
    # Stores lead, where they span the kernel: a scattered store costs more than a scattered load.
    spanning = len(kernel.axes)
    leader = max(
        touches(kernel.stages),
        key=lambda touch: (touch.is_store and len(touch.strides) == spanning, touch.nbytes),
    )
    strides = leader.strides
    axes = sorted(kernel.axes, key=lambda axis: -strides.get(axis, 2**63))
    kernel = replace(kernel, axes=tuple(axes))
    while pair := next(
        (p for p in itertools.pairwise(kernel.axes) if _mergeable(kernel, *p)), None
    ):
        outer, inner = pair
        both = Var(f"{inner}m", outer.size * inner.size)
        kernel = kernel.rewrite(Rewriter(axes={outer: 0, inner: both.expr}))
    return kernel.rewrite(renumbering(kernel.axes))


def _mergeable(kernel: Kernel, outer: Var, inner: Var) -> bool:
    spans = [*kernel.reduced, *(stage.axes for stage in kernel.stages)]
    if any((outer in span) != (inner in span) for span in spans):
        return False
    numerators = [
        atom.numerator
        for index in kernel.indices
        for atom in atoms(index)
        if isinstance(atom, FloorDiv | Mod)
    ]
    strides = [linear(index)[0] for index in (*kernel.indices, *numerators)]
    return all(equal(s.get((outer,), 0), s.get((inner,), 0) * inner.size) for s in strides)
