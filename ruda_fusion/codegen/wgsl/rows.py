"""The loops in which a team of lanes passes over its row.

- A row that the lanes' turns cover is *held*. A pass over it is no loop, and finds in registers
  what the earlier ones have loaded and computed.
- A long row that may start anywhere is *peeled*: its aligned middle is loaded as vectors, and the
  few elements at its ends have a loop of their own.
- In a scan, each lane takes a run of adjacent elements.
"""

from collections.abc import Iterator, Sequence

from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node, load
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.symbolic import Var, affine, elements


class RowLoops:
    """The passes of `size` lanes, with so many turns each, along some axes of a kernel."""

    _code: Statements

    def __init__(self, kernel: Kernel, along: Sequence[Var], size: int, turns: int) -> None:
        self._along, self._size, self._turns = along, size, turns
        self._in_runs, length = any(own.op == "scan" for own in kernel.reductions), extent(along)
        self.is_held = isinstance(length, int) and length <= size * turns and not self._in_runs
        # Whether every turn of a live row has a point.
        self._is_even = isinstance(length, int) and length % (size * turns) == 0
        self._vector = Var("vector", length)
        # For each load that is peeled, the loads of one aligned vector.
        self._peeled = self._loads_to_peel(kernel) if turns > 1 and not self.is_held else {}
        self.loads = [*kernel.loads, *(own for each in self._peeled.values() for own in each)]

    def _loads_to_peel(self, kernel: Kernel) -> dict[Node, list[Node]]:
        """The largest load and those that lie like it, if unrolling has not made vectors of it."""
        leader = max(
            kernel.loads, key=lambda own: elements(own.axes) * own.dtype.itemsize, default=None
        )
        if leader is None or len(self._along) > 1 or leader.inputs:
            return {}
        at, count = leader.detail.at, VECTOR_BYTES // leader.dtype.itemsize
        if affine(at).get(self._along[0]) != 1 or elements(self._along) < count * self._size:
            return {}
        places = [self._vector.expr * count + step for step in range(count)]
        return {
            own: [load(own.detail.value, own.dtype, place) for place in places]
            for own in kernel.loads
            if (own.detail.at, own.dtype.itemsize) == (at, leader.dtype.itemsize)
        }

    def begin(self, code: Statements, place: str) -> None:
        """`place` names this lane's position in its team. A row that is not live has no length."""
        self._code, self._place = code, place
        length = code.index(extent(self._along))
        self._length = code.let(f"select(0, {length}, {code.names[IS_LIVE]})")
        self._held = self._turns_from(place, is_inside=False) if self.is_held else []

    def loops(self, stores: bool) -> Iterator[list[Names]]:
        """Open each loop of one pass, and give the scopes of its turns."""
        code, size, length = self._code, self._size, self._length
        if self.is_held:
            yield self._held
        elif self._peeled and not stores:
            yield from self._peeled_loops()
        else:
            header = f"var k = {self._place}; k < {length}; k += {size * self._turns}"
            if self._in_runs:
                run = code.let(f"({length} + {size - 1}) / {size}")
                first = code.let(f"{self._place} * {run}")
                header = f"var k = {first}; k < min({length}, {first} + {run}); k++"
            with code.block(f"for ({header})"):
                yield self._turns_from("k", is_inside=True)

    def may_lack_a_point(self, turn: Names) -> bool:
        """Whether a turn of a live row may lie beyond its end."""
        return not self._is_even and turn[IS_LIVE] != "true"

    def _peeled_loops(self) -> Iterator[list[Names]]:
        code, length = self._code, self._length
        leader, in_vector = next(iter(self._peeled.items()))
        count = len(in_vector)
        start = code.let(code.index(leader.detail.at - self._along[0].expr))
        head = code.let(f"min({length}, (0 - {start}) & {count - 1})")
        middle = code.let(f"({length} - {head}) & {-count}")
        header = f"var k = {self._place} * {count}; k < {middle}; k += {self._size * count}"
        with code.block(f"for ({header})"):
            first = code.let(f"{head} + k")
            code.names[self._vector] = code.let(f"({start} + {first}) >> {count.bit_length() - 1}u")
            turns = [self._turn(f"{first} + {step}", is_inside=True) for step in range(count)]
            for node, loads in self._peeled.items():
                for turn, own in zip(turns, loads, strict=True):
                    turn[node] = code.value(own)
            yield turns
        with code.block(f"for (var k = {self._place}; k < {length} - {middle}; k += {self._size})"):
            yield [self._turn(f"select(k + {middle}, k, k < {head})", is_inside=True)]

    def _turns_from(self, first: str, is_inside: bool) -> list[Names]:
        """`is_inside` says that the first turn is known to have a point."""
        return [
            self._turn(f"{first} + {at * self._size}", is_inside and (self._is_even or not at))
            for at in range(self._turns)
        ]

    def _turn(self, position: str, is_inside: bool) -> Names:
        code, turn = self._code, Names()
        with code.scope(turn):
            position = code.let(position)
            turn[IS_LIVE] = "true" if is_inside else code.let(f"{position} < {self._length}")
            code.bind(self._along, position)
        return turn
