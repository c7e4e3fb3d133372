"""Special functions. Each is a formula of ordinary primitives, so no backend needs a library."""

from ruda_fusion.lowering.ops.special import (  # noqa: F401
    airy,
    bessel,
    gamma,
    incomplete_gamma,
    normal,
    polynomials,
    zeta,
)
