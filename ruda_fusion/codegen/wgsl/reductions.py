"""Maps a kernel that reduces or scans onto workgroups.

A *team* of lanes shares each row. The team makes one pass over its row for each round of
reductions, combines its lanes' totals, and makes a last pass for the stores. If the turns of its
lanes cover the row, the row is *held*: a pass is no loop, and finds in registers what the earlier
ones have loaded and computed.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ruda_fusion.codegen.wgsl.teams import Team
from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.codegen.wgsl.workgroups import (
    LANES,
    MAX_ITERATIONS,
    TooLarge,
    busy_lanes,
    groups_for,
    hoist,
    most_turns,
    store_turns,
)
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node, identity
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import is_negligible, loaded_bytes
from ruda_fusion.passes.analysis.memory import load_of
from ruda_fusion.symbolic import Int, decide, elements, hint, power_above, power_below

# The bytes that the turns of a lane load. More would take too many registers.
TURN_BYTES = 128
# The elements of a lane's run in a scan, or in a kernel that is too small to be worth any barrier.
RUN_LENGTH = 16
# Where rows lie side by side in memory, a workgroup takes this many, so that its loads coalesce.
MIN_ADJACENT_ROWS = 16


class ReductionWriter:
    """Writes a kernel whose reductions and scans are all over one set of axes."""

    _code: Statements

    def __init__(self, kernel: Kernel, target: Target, has_subgroups: bool) -> None:
        self._kernel, self.loads, self._has_subgroups = kernel, kernel.loads, has_subgroups
        (reduced,) = kernel.reduced
        largest = max(map(load_of, kernel.loads), key=lambda own: own.nbytes, default=None)
        inner = largest and largest.inner
        in_order = sorted(kernel.axes, key=lambda axis: axis == inner and axis not in reduced)
        self._along = [axis for axis in in_order if axis in reduced]
        self._kept = [axis for axis in in_order if axis not in reduced]
        self._rows_are_adjacent = inner in self._kept
        self._rounds = _rounds(kernel)
        self._has_scans = any(node.op == "scan" for node in kernel.reductions)
        self._size, self._turns = self._choose_team(target)
        # The name of what the earlier lanes of the team have contributed to each scan.
        self._prefixes: dict[Node, str] = {}
        self._held: list[Names] = []

    def _choose_team(self, target: Target) -> tuple[int, int]:
        """The lanes of a team, and the turns of each."""
        kernel, length, rows = self._kernel, elements(self._along), elements(self._kept)
        most = LANES // min(MIN_ADJACENT_ROWS, power_above(rows) if self._rows_are_adjacent else 1)
        if self._has_scans or is_negligible(kernel.axes, target):
            size, turns = min(most, power_above(max(1, length // RUN_LENGTH))), 1
        else:
            each = max(1, loaded_bytes(kernel.loads) // (rows * length))
            turns = min(most_turns(kernel, target), power_below(max(1, TURN_BYTES // each)))
            wanted = max(groups_for(length, turns), min(length, busy_lanes(target) // rows))
            size = min(most, power_above(wanted))
        while not decide(extent(self._along) * (len(self._rounds) + 1), size * MAX_ITERATIONS):
            if (size := 2 * size) > LANES:
                raise TooLarge(f"WebGPU cannot reduce or scan a row of {length:,} elements")
        return size, min(turns, hint(groups_for(length, size)))

    def write(self, code: Statements) -> Int:
        self._code, size, count, length = code, self._size, extent(self._kept), extent(self._along)
        per_group = LANES // size
        row, place, gap = f"lane / {size}", f"lane % {size}", 1
        if self._rows_are_adjacent:
            row, place, gap = f"lane % {per_group}", f"lane / {per_group}", per_group
        # Every lane must reach every barrier. So one past the last row gets that row, and no loops.
        row, self._place = code.let(f"group * {per_group} + {row}"), code.let(place)
        self._team = Team(code, size, gap, self._place)
        is_live = code.names[IS_LIVE] = code.let(f"{row} < {code.index(count)}")
        self._length = code.let(f"select(0, {code.index(length)}, {is_live})")
        code.bind(self._kept, code.let(f"min({row}, {code.index(count - 1)})"))

        per_row = [s for s in self._kernel.stages if set(s.axes).isdisjoint(self._along)]
        hoist(code, self._kernel, self._along)
        if size > 1 and any(stage.base for stage in per_row):
            code.add("storageBarrier();")  # the whole team has read what its first lane overwrites
        # Whether every turn of a live row has a point.
        self._is_even = isinstance(length, int) and length % (size * self._turns) == 0
        if isinstance(length, int) and length <= size * self._turns and not self._has_scans:
            self._held = self._turns_from(self._place)
        for nodes in self._rounds:
            self._write_round(nodes)
            hoist(code, self._kernel, self._along)
        if spanning := [stage for stage in self._kernel.stages if stage not in per_row]:
            with self._pass([root for s in spanning for root in (*s.lookups, s.expr)]) as turns:
                store_turns(code, turns, spanning)
        with code.block(f"if ({is_live} & ({self._place} == 0))"):
            code.store(per_row)
        return groups_for(count, per_group)

    def _write_round(self, nodes: list[Node]) -> None:
        code = self._code
        starts = {node: code.value(identity(node.detail.combine, node.dtype)) for node in nodes}
        # A lone lane has no earlier ones, so its scans need no pass of their own.
        summed = [node for node in nodes if node.op == "reduce" or self._size > 1]
        totals = {node: code.let(starts[node], "var") for node in summed}
        if summed:
            with self._pass([node.args[0] for node in summed]) as turns:
                for turn in turns:
                    condition = "" if self._is_even or turn[IS_LIVE] == "true" else turn[IS_LIVE]
                    with code.scope(turn):
                        for node, total in totals.items():
                            code.update(total, node.detail.combine, node.args[0], condition)
        reduced = {node: total for node, total in totals.items() if node.op == "reduce"}
        self._team.combine(reduced, self._has_subgroups)
        for node in nodes:
            if node in reduced:
                code.names[node] = code.let(totals[node])
            elif node in totals:
                self._prefixes[node] = self._team.prefix(node, totals[node], starts[node])
            else:
                self._prefixes[node] = starts[node]

    @contextlib.contextmanager
    def _pass(self, roots: Sequence[Node]) -> Iterator[list[Names]]:
        """Open the loop over this lane's elements of its row, and compute the roots in each turn."""
        code, size, length = self._code, self._size, self._length
        needed = walk(roots, code.names.__contains__)
        carries = {n: code.let(self._prefixes[n], "var") for n in needed if n.op == "scan"}
        header = f"var k = {self._place}; k < {length}; k += {size * self._turns}"
        if self._has_scans:  # each lane then takes a run of adjacent elements
            run = code.let(f"({length} + {size - 1}) / {size}")
            first = code.let(f"{self._place} * {run}")
            header = f"var k = {first}; k < min({length}, {first} + {run}); k++"
        with contextlib.nullcontext() if self._held else code.block(f"for ({header})"):
            turns = self._held or self._turns_from("k", is_inside=True)
            for turn in turns:
                with code.scope(turn):
                    for node, carry in carries.items():
                        code.value(node.args[0])
                        code.update(carry, node.detail.combine, node.args[0])
                        code.names[node] = code.let(carry)
                    for root in roots:
                        code.value(root)
            yield turns

    def _turns_from(self, first: str, is_inside: bool = False) -> list[Names]:
        """A scope for each turn. `is_inside` says that the first is known to have a point."""
        code, turns = self._code, [Names() for _ in range(self._turns)]
        for at, turn in enumerate(turns):
            with code.scope(turn):
                position = code.let(f"{first} + {at * self._size}")
                is_known = is_inside and (self._is_even or not at)
                turn[IS_LIVE] = "true" if is_known else code.let(f"{position} < {self._length}")
                code.bind(self._along, position)
        return turns


def _rounds(kernel: Kernel) -> list[list[Node]]:
    """The reductions and scans, grouped so that each comes after those that it depends on."""
    after: dict[Node, int] = {}
    rounds: dict[int, list[Node]] = {}
    for node in kernel.nodes:
        after[node] = max((after[source] for source in node.inputs), default=0)
        if node.op in ("reduce", "scan"):
            rounds.setdefault(after[node], []).append(node)
            after[node] += 1
    return [rounds[at] for at in sorted(rounds)]
