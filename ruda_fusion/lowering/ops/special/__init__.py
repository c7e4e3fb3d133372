"""Special functions. Each is a formula of ordinary primitives, so no backend needs a library."""

from ruda_fusion.lowering.ops.special import bessel, gamma, normal, polynomials  # noqa: F401
