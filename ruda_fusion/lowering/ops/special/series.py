"""Chebyshev series, fitted to PyTorch's own fp64 functions when a rule first needs one.

A special function is split into elementary factors, which carry its zeros, poles and growth, and a
smooth remainder that varies little. A `Series` gives that remainder. So the source has no tables of
coefficients, and each type gets only as many terms as it has digits for.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, DType
from ruda_fusion.ir.node import Node, apply, const

# The function is sampled at this many points, which is also the most terms that a series can have.
SAMPLES = 64
# A series ends at terms this small beside its largest. In fp64, smaller ones are rounding noise.
_NEGLIGIBLE = {FLOAT32: 2**-25, FLOAT64: 2**-48}


@dataclass(frozen=True)
class Series:
    """A smooth function on the interval from `low` to `high`. Outside it, the value is junk."""

    function: Callable[[Tensor], Tensor]
    low: float
    high: float

    def __call__(self, t: Node) -> Node:
        """The function at `t`, by Clenshaw's recurrence."""
        first, *others = self._terms(t.dtype)
        scale = 2 / (self.high - self.low)
        u = apply("fma", t, scale, -1 - self.low * scale)
        latest, before = const(others.pop(), t.dtype), const(0, t.dtype)
        for coefficient in reversed(others):
            latest, before = apply("fma", u + u, latest, coefficient - before), latest
        return apply("fma", u, latest, first - before)

    def _terms(self, dtype: DType) -> list[float]:
        sizes = np.abs(self._coefficients)
        is_small = sizes < _NEGLIGIBLE[dtype] * sizes.max()
        # One term alone may be small by chance.
        end = next(at for at in range(2, SAMPLES) if is_small[at : at + 2].all())
        return self._coefficients[:end]

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        def sample(points: np.ndarray) -> np.ndarray:
            return np.array(self.function(torch.from_numpy(points)).tolist())

        domain = self.low, self.high
        fitted = np.polynomial.Chebyshev.interpolate(sample, SAMPLES - 1, domain)
        return list(map(float, fitted.coef))
