"""What the passes know of the machine that they compile for."""

from dataclasses import dataclass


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
