"""Whether a kernel may index with 32 bits, which GPUs prefer."""

from ruda_fusion.ir.graph import Kernel
from ruda_fusion.symbolic import FloorDiv, Mod, at_most, atoms, bounds, linear

# This is below 2**31 by more than any block, so that a last tile's idle lanes do not overflow.
MAX_INT32_INDEX = 2**31 - 2**20


def fits_int32(kernel: Kernel) -> bool:
    """Whether every index of the kernel fits in 32 bits. The answer leaves guards."""
    divisions = (
        a for index in kernel.indices for a in atoms(index) if isinstance(a, FloorDiv | Mod)
    )
    indices = [*kernel.indices, *(a.numerator for a in divisions), *(d.size for d in kernel.tile)]
    strides = [stride for index in indices for stride in linear(index)[0].values()]
    ranges = dict.fromkeys(map(bounds, [*indices, *strides, *(linear(i)[1] for i in indices)]))
    return all(
        at_most(-MAX_INT32_INDEX, low) and at_most(high, MAX_INT32_INDEX) for low, high in ranges
    )
