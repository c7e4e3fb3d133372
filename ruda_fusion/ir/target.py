"""What the passes know of the machine that they compile for."""

import math
from dataclasses import dataclass

# The widest load or store. Every storage starts on a multiple of it.
VECTOR_BYTES = 16
# Memory moves in sectors. An access that steps farther wastes most of each.
SECTOR_BYTES = 32
# What a tile may stage in shared memory. Some GPUs have only 99 KB, and reductions need a part.
STAGED_BYTES = 2**16
# The threads that run in step, and exchange values without shared memory.
WARP = 32
# For a matmul of more rows, unpacking a weight once is faster than doing so in each tile.
MAX_PACKED_ROWS = 256


@dataclass(frozen=True)
class Target:
    # Costs, in units of one simple operation on one element.
    byte_cost: float
    launch_cost: float
    # Elements in a tile, for a plain stream and when accesses disagree about the inner axis.
    stream_tile: int
    square_tile: int
    # The longest row that one tile holds.
    longest_row: int
    # The tiles that must be in flight to keep the machine busy.
    parallel_tiles: int
    # Whether a tile can step through a row that is longer than that.
    loops: bool
    # Whether it adds and multiplies 16-bit floats without widening them.
    half_arithmetic: bool
    # Whether threads share the lanes of a tile, each with registers of its own.
    is_gpu: bool
    # Whether it has a `dot` of 16-bit floats.
    matrix_units: bool = False
    # The bytes from which a cheap value is better computed again than stored, if there are any.
    recomputed_bytes: float = math.inf
    # Whether each op's result is rounded as eager rounds it.
    rounds_as_eager: bool = True
    # The multiplications from which an fp32 `dot` beats the library's kernels, if it ever does.
    fewest_dense_products: int | None = None
