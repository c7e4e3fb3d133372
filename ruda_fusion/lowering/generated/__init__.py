"""Rules for the work that libraries do elsewhere, for a device that has only generated kernels.

They are in a table of their own, `GENERATED`, since the engine never defers these ops to them. The
device has checked each call and has laid out its results, so they need no probe.
"""

from ruda_fusion.lowering.generated import convolution, products, random, sorting  # noqa: F401
