"""What the passes know of the machine that they compile for."""

import math
from dataclasses import dataclass

# The widest load or store. Every storage starts on a multiple of this many bytes.
VECTOR_BYTES = 16
# The unit of memory that a lane can store without touching its neighbours, on every GPU.
WORD_BYTES = 4
# Memory moves in sectors of this size. An access with a longer stride wastes most of each sector.
SECTOR_BYTES = 32
# The shared memory that a tile may use. Some GPUs have only 99 KB, and reductions need a part.
STAGED_BYTES = 2**16
# The threads in a warp. They run in step, and exchange values without shared memory.
WARP = 32
# The threads of every tile, on a target that `moves_words`.
WORKGROUP = 256
# In a matmul of more rows than this, unpacking a weight once is faster than doing so in each tile.
MAX_PACKED_ROWS = 256
# The rows and the columns in a tile of a large generated matmul.
PERSISTENT_SIDE = 128


@dataclass(frozen=True)
class Target:
    """A backend's costs, tile sizes and abilities. A cost of 1 is one simple scalar operation."""

    # The cost of moving one byte to or from memory.
    byte_cost: float
    # The cost of launching one kernel.
    launch_cost: float
    # The elements in a tile of a stream: a kernel whose accesses all run along one inner axis.
    stream_tile: int
    # The elements in a tile whose accesses disagree about the inner axis, as in a transpose.
    square_tile: int
    # The elements in the longest reduced row that one tile holds whole.
    longest_row: int
    # The number of tiles that must be in flight to keep the machine busy.
    parallel_tiles: int
    # Whether a tile can loop over a row that is longer than `longest_row`.
    loops: bool
    # Whether the machine adds and multiplies 16-bit floats without widening them. Such a target
    # must also provide the bit-level primitives that end `PRIMITIVES`.
    half_arithmetic: bool
    # Whether a tile's lanes are divided among threads, each with registers of its own.
    is_gpu: bool
    # Whether the machine has matrix units (tensor cores) for a `dot` of 16-bit floats.
    matrix_units: bool = False
    # The tiles of a large generated matmul that run at once. With zero, none is generated.
    persistent_tiles: int = 0
    # The fp32 lanes of a vector, if the backend sums products in vectors that span several loops.
    vector_lanes: int | None = None
    # A cheap value of at least this many bytes is rematerialized instead of stored.
    recomputed_bytes: float = math.inf
    # Whether each op's result is rounded as eager rounds it. False under `numerics="fast"`.
    rounds_as_eager: bool = True
    # The multiplications from which a generated fp32 matmul beats the library's. None for never.
    fewest_dense_products: int | None = None
    # The most buffers that one kernel can be given.
    max_buffers: int = 2**16
    # Whether memory is accessed only as 32-bit words, each on its own. A lane then takes several
    # adjacent elements, so that it fills whole words and has several loads in flight.
    moves_words: bool = False
    # Whether one kernel can reduce both rows and columns.
    mixes_reductions: bool = True
