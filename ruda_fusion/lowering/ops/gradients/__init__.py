"""Backward ops that have kernels of their own. Autograd writes the rest with forward ops.

Where it can be, a rule is a gather: an element of the result reads what it needs. That fuses with
the ops after it, and needs no atomics.
"""

from ruda_fusion.lowering.ops.gradients import (  # noqa: F401
    activations,
    losses,
    norms,
    placement,
    resampling,
    windows,
)
