"""Backward ops that have kernels of their own. Autograd writes the rest with forward ops.

Each rule is a gather: an element of the result reads what it needs. So there are no atomics, and
every run adds in the same order.
"""

from ruda_fusion.lowering.ops.gradients import (  # noqa: F401
    activations,
    losses,
    norms,
    placement,
    windows,
)
