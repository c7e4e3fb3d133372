"""Maps a kernel that reduces nothing onto workgroups, along the dimensions of its tile.

A workgroup takes a rectangle: *down* the tile's first dimension, and *across* its second. A flat
tile has only the first. A lane's turns go down, and share whatever does not change that way.
"""

from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.codegen.wgsl.workgroups import LANES, groups_for, hoist, store_turns
from ruda_fusion.ir.graph import Dim, Kernel, extent
from ruda_fusion.symbolic import Int


class ElementwiseWriter:
    """Writes a kernel whose points are independent."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.loads, self._turns = kernel, kernel.loads, kernel.elements_per_thread
        down, across, *_ = *kernel.tile, Dim((), 1), Dim((), 1)
        self._down, self._across, self._width = down.axes, across.axes, across.block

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
