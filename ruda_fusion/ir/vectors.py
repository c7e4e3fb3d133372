"""How the lanes of one SIMD vector are laid over the innermost loops of a nest."""

from collections.abc import Sequence

from ruda_fusion.symbolic import Var, quotient


def lanes_by_axis(axes: Sequence[Var], lanes: int) -> dict[Var, int] | None:
    """The positions that a vector spans on each axis, or None if no whole vectors fill the nest.

    Sixteen lanes over `block < 18, word < 4, field < 8` span two words and all their fields.
    """
    spans = {}
    for axis in reversed(axes):
        if isinstance(axis.size, int) and axis.size < lanes and lanes % axis.size == 0:
            spans[axis], lanes = axis.size, lanes // axis.size
        else:
            return (
                {axis: lanes} | dict(reversed(spans.items()))
                if quotient(axis.size, lanes)
                else None
            )
    return None
