"""Which loops of a scatter may run in parallel.

In `y[index[i], j] += x[i, j]`, two values of `i` may meet in one element, but two values of `j`
never do. So `j` is *private*: it may be cut into tiles for several threads, and be vectorized. Each
element still gets its values in the order of `i`, whatever the number of threads.
"""

from collections.abc import Iterable, Sequence

from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.symbolic import FloorDiv, Mod, Var, affine, atoms, linear


def private_axes(axes: Sequence[Var], stages: Iterable[Stage]) -> list[Var]:
    """Those of the axes along which no scatter writes an element twice."""
    private = list(axes)
    for stage in (stage for stage in stages if stage.is_scatter):
        divisions = (atom for atom in atoms(stage.at) if isinstance(atom, FloorDiv | Mod))
        divided = {atom for division in divisions for atom in atoms(division.numerator)}
        private = [a for a in private if (a,) in linear(stage.at)[0] and a not in divided]
    return private


def is_serial(kernel: Kernel) -> bool:
    """Whether the kernel must run on one thread, to keep the order of a scatter's writes."""
    if not kernel.has_scatters:
        return False
    return bool(kernel.reductions) or not private_axes(kernel.axes, kernel.stages)


def can_vectorize(axis: Var, stages: Iterable[Stage]) -> bool:
    """Whether each scatter writes evenly spaced elements along the axis."""
    return all(axis in affine(stage.at) for stage in stages if stage.is_scatter)
