"""Maps a kernel that reduces nothing onto workgroups, along the dimensions of its tile.

A workgroup takes a rectangle: *across* the tile's last dimension, and *down* all the others. A flat
tile has only the latter. A lane's turns go down, and share whatever does not change that way.

A transpose needs no workgroup memory. `pack_narrow_accesses` has given each lane a small block,
which it loads as vectors in one direction and stores as vectors in the other. The rectangle is
narrow, so that the lanes of a subgroup cover whole sectors in both.
"""

import math

from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.codegen.wgsl.workgroups import (
    LANES,
    busy_lanes,
    groups_for,
    hoist,
    most_turns,
    store_turns,
)
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.target import SECTOR_BYTES, Target
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.analysis.memory import dominant_accesses
from ruda_fusion.symbolic import Int, elements, power_above, power_below

# The lanes across a transpose.
TRANSPOSE_LANES = 16
# The bytes that a lane should load and store. With fewer, too little is in flight.
LANE_BYTES = 64


class ElementwiseWriter:
    """Writes a kernel whose points are independent."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self.loads = kernel, kernel.loads
        tiled = [axis for dim in kernel.tile for axis in dim.axes]
        self._across = kernel.tile[-1].axes if len(kernel.tile) > 1 else ()
        self._down = [axis for axis in tiled or kernel.axes if axis not in self._across]
        points = elements(kernel.axes)
        turns = power_below(max(1, LANE_BYTES * points // max(1, moved_bytes(kernel))))
        self._width = 1
        if self._is_transpose():
            self._width = min(TRANSPOSE_LANES, power_above(elements(self._across)))
        elif self._across:
            self._width = min(LANES, kernel.tile[-1].block, power_above(elements(self._across)))
            turns = max(turns, math.prod(dim.block for dim in kernel.tile) // LANES)
        spare = min(points // busy_lanes(target), elements(self._down) * self._width // LANES)
        self._turns = min(turns, most_turns(kernel, target), power_below(max(1, spare)))

    def _is_transpose(self) -> bool:
        return bool(self._across) and any(
            access.inner in self._down and access.strides.get(self._across[-1], 0) >= SECTOR_BYTES
            for access in dominant_accesses(self._kernel.stages)
        )

    def write(self, code: Statements) -> Int:
        width, height = self._width, LANES // self._width
        rows, columns = extent(self._down), extent(self._across)
        across = groups_for(columns, width)
        (band, strip), (down, along) = code.divmod("group", across), code.divmod("lane", width)
        column = code.let(f"{strip} * {width} + {along}")
        first = code.let(f"{band} * {height * self._turns} + {down}")
        with code.block(
            f"if (({column} < {code.index(columns)}) & ({first} < {code.index(rows)}))"
        ):
            code.bind(self._across, column)
            hoist(code, self._kernel, self._down)
            turns: list[Names] = [{} for _ in range(self._turns)]
            for at, turn in enumerate(turns):
                with code.scope(turn):
                    row = code.let(f"{first} + {at * height}")
                    turn[IS_LIVE] = code.let(f"{row} < {code.index(rows)}") if at else "true"
                    code.bind(self._down, row)
            store_turns(code, turns, self._kernel.stages)
        return across * groups_for(rows, height * self._turns)
