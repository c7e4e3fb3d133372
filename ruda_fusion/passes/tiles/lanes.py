"""What one lane of a tile moves and computes, and the tile sizes that follow from that."""

from collections.abc import Sequence

from ruda_fusion.ir.graph import Dim, Kernel, extent
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.target import VECTOR_BYTES, Target
from ruda_fusion.passes.analysis.cost import loaded_bytes, operations, stored_bytes
from ruda_fusion.passes.analysis.memory import (
    MemoryAccess,
    dominant_accesses,
    is_interleaved,
    load_of,
)
from ruda_fusion.symbolic import (
    Int,
    Var,
    elements,
    hint,
    linear,
    power_above,
    power_below,
    variables,
)

# The dimensions of a tile, and the elements per thread.
Schedule = tuple[list[Dim], int]

# A target's `stream_tile` is sized for lanes that each move this many bytes.
PLAIN_BYTES = 4
# The elements per thread that a target's `stream_tile` is sized for.
PLAIN_PER_THREAD = 8
# The bytes of input that a thread can hold, and still have registers to compute with.
MAX_HELD_BYTES = 256
# The same limit in elements, which is the tighter one for single bytes.
MAX_HELD_ELEMENTS = 128
# A thread takes few lanes with more operations than this: each costs registers and compile time.
HEAVY_OPERATIONS = 56


class LaneProfile:
    """The work of one lane of a kernel, on average.

    `loaded` and `stored` are in bytes, `operations` is a cost, and `count` is the number of lanes
    in the whole kernel.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self.count = elements(kernel.axes)
        self.dominant = dominant_accesses(kernel.stages)
        self.stores = [access for access in self.dominant if access.is_store]
        self.is_interleaved = is_interleaved(kernel.stages)
        self.loaded = max(1, loaded_bytes(kernel.loads) / self.count)
        self.stored = sum(map(stored_bytes, kernel.stages)) / self.count
        # A thread computes once for all of its lanes what is the same along the inner axis.
        inner = set(kernel.axes[-1:])
        self.operations = sum(
            operations(node) / (PLAIN_PER_THREAD if inner.isdisjoint(node.axes) else 1)
            for node in kernel.nodes
        )
        # The lanes that it takes to fill a vector in every dominant access.
        self.vector_lanes = VECTOR_BYTES // min(access.itemsize for access in self.dominant)

    @property
    def loads_per_tensor(self) -> int:
        """The most elements that a lane reads of one tensor, rounded up to a power of two."""
        loads: dict[Value, list[Node]] = {}
        for node in self._kernel.loads:
            loads.setdefault(node.detail.value, []).append(node)
        counts = (loaded_bytes(own) // own[0].dtype.itemsize for own in loads.values())
        most = power_above(max([self.count, *counts]) // self.count)
        return max(most, 4) if self.is_interleaved else most

    @property
    def max_held_lanes(self) -> int:
        """The number of lanes whose inputs one thread can hold in registers."""
        narrowest = VECTOR_BYTES // self.vector_lanes
        return power_below(min(MAX_HELD_BYTES, MAX_HELD_ELEMENTS * narrowest) / self.loaded)

    @property
    def min_tile_lanes(self) -> int:
        """The lanes that a tile needs in order to move enough bytes.

        Tiles start at a limited rate: tiles that move 2 KB take 1.30x, and tiles of 4 KB take
        1.04x.
        """
        moved = round(self.loaded + self.stored)
        return power_above(max(1, self._target.stream_tile * PLAIN_BYTES // moved))

    def scattered(self, axes: Sequence[Var]) -> int:
        """The number of loads that vary along these axes, and cannot be vector loads."""
        varying = (load for load in self._kernel.loads if not load.axes.isdisjoint(axes))
        return sum(not is_vectorised(load_of(load), axes) for load in varying)

    def spread(self, per_thread: int, minimum: int) -> int:
        """`per_thread`, lowered toward `minimum` if that is needed to occupy the whole machine."""
        tiles = self.count * PLAIN_PER_THREAD // self._target.stream_tile
        return min(per_thread, max(minimum, power_below(tiles / self._target.parallel_tiles / 4)))


def is_vectorised(access: MemoryAccess, axes: Sequence[Var]) -> bool:
    """Whether neighbours along these axes, flattened, lie in aligned runs of half a vector."""
    strides, offset = linear(access.at)
    steps = {monomial: hint(step) for monomial, step in strides.items()}
    run = 1
    for axis in reversed(axes):
        if steps.get((axis,)) != run:
            steps[()] = run
            break
        run *= hint(axis.size)
        del steps[axis,]
    inner = axes[-1] if axes else None
    if any(inner in variables(atom.expr) for monomial in steps for atom in monomial):
        return False
    width = max(2, VECTOR_BYTES // 2 // access.itemsize)
    return not any(step % width for step in (hint(offset), *steps.values()))


def dim(axes: Sequence[Var], block: int) -> Dim:
    """A grid dimension. Its block is at most a constant size, rounded up to a power of two."""
    size = extent(axes)
    return Dim(
        tuple(axes), max(1, min(block, power_above(size)) if isinstance(size, int) else block)
    )


def even_block(size: Int, maximum: int) -> int | None:
    """The largest block up to `maximum` that pads a constant size by at most an eighth."""
    blocks = (maximum >> shift for shift in range(maximum.bit_length()))
    return next((b for b in blocks if isinstance(size, int) and -size % b * 8 <= size), None)
