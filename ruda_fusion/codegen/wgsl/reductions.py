"""Maps a kernel that reduces or scans onto workgroups.

A *team* of lanes shares each row. The team makes one pass over its row for each round of
reductions, combines its lanes' totals, and makes a last pass for the stores. A softmax finds its
sum in the same pass as its maximum (online softmax), unless the row is held in registers.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from ruda_fusion.codegen.wgsl.rows import RowLoops
from ruda_fusion.codegen.wgsl.teams import Team
from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements, variable
from ruda_fusion.codegen.wgsl.workgroups import (
    LANES,
    MAX_ITERATIONS,
    TooLarge,
    groups_for,
    hidden_iterations,
    hoist,
    store_turns,
)
from ruda_fusion.ir.dtypes import BOOL
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node, apply, identity, where
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.softmax import softmax_of
from ruda_fusion.symbolic import Int, decide, hint


class ReductionWriter:
    """Writes a kernel whose reductions and scans are all over one set of axes."""

    _code: Statements

    def __init__(self, kernel: Kernel, has_subgroups: bool) -> None:
        self._kernel, self._has_subgroups, self._rounds = kernel, has_subgroups, _rounds(kernel)
        (row,) = (dim for dim in kernel.tile if dim.mode == "loop")
        self._along, self._rows_are_adjacent = row.axes, row is not kernel.tile[-1]
        self._kept = [axis for dim in kernel.tile if dim is not row for axis in dim.axes]
        # The lanes of a team.
        turns = kernel.elements_per_thread
        self._size = row.block // turns
        iterations = row.size * (len(self._rounds) + 1) * (1 + hidden_iterations(kernel))
        while not decide(iterations, self._size * MAX_ITERATIONS):
            self._size *= 2
            if self._size > LANES:
                raise TooLarge(f"WebGPU cannot reduce or scan a row of {hint(row.size):,} elements")
        self._row = RowLoops(kernel, self._along, self._size, turns)
        self.loads = self._row.loads
        # Each online softmax, by its maximum.
        sums = () if self._row.is_held else kernel.reductions
        self._softmaxes = {own.maximum: own for own in map(softmax_of, sums) if own}
        # For its sum, once that pass is done: the maximum, and the lane's own maximum and sum.
        self._early: dict[Node, tuple[Node, str, str]] = {}
        # The name of what the earlier lanes of the team have contributed to each scan.
        self._prefixes: dict[Node, str] = {}

    def write(self, code: Statements) -> Int:
        self._code, size, count = code, self._size, extent(self._kept)
        per_group = LANES // size
        if self._rows_are_adjacent:
            (place, row), gap = code.divmod("lane", per_group), per_group
        else:
            (row, place), gap = code.divmod("lane", size), 1
        # Every lane must reach every barrier. So one past the last row gets that row, and no loops.
        row = code.let(f"group * {per_group} + {row}")
        self._team = Team(code, size, gap, place)
        is_live = code.names[IS_LIVE] = code.let(f"{row} < {code.index(count)}")
        code.bind(self._kept, code.let(f"min({row}, {code.index(count - 1)})"))

        per_row = [s for s in self._kernel.stages if set(s.axes).isdisjoint(self._along)]
        hoist(code, self._kernel, self._along)
        if size > 1 and any(stage.base for stage in per_row):
            code.add("storageBarrier();")  # the whole team has read what its first lane overwrites
        self._row.begin(code, place)
        for nodes in self._rounds:
            self._write_round(nodes)
            hoist(code, self._kernel, self._along)
        if spanning := [stage for stage in self._kernel.stages if stage not in per_row]:
            roots = [root for stage in spanning for root in (*stage.lookups, stage.expr)]
            for turns in self._pass(roots, stores=True):
                store_turns(code, turns, spanning)
        with code.block(f"if ({is_live} & ({place} == 0))"):
            code.store(per_row)
        return groups_for(count, per_group)

    def _write_round(self, nodes: list[Node]) -> None:
        code = self._code
        starts = {node: code.value(identity(node.detail.combine, node.dtype)) for node in nodes}
        # A lone lane has no earlier ones, so its scans need no pass of their own.
        summed = [node for node in nodes if node.op == "reduce" or self._size > 1]
        totals = {node: code.let(starts[node], "var") for node in summed if node not in self._early}
        online = {top: code.let("0.0", "var") for top in totals if top in self._softmaxes}
        for turns in self._pass([node.args[0] for node in totals], stores=False) if totals else ():
            for node, total in totals.items():
                if node in online:
                    self._update_softmax(node, total, online[node], turns)
                    continue
                for turn in turns:
                    code.update(total, node.detail.combine, self._operand(node, node.args[0], turn))
        for top, total in online.items():
            self._early[self._softmaxes[top].total] = top, code.let(totals[top]), total
        for node in (own for own in summed if own in self._early):
            top, own_top, total = self._early[node]
            scale = apply("quick_exp", variable(own_top, node.dtype) - top)
            totals[node] = code.let(code.value(variable(total, node.dtype) * scale), "var")
        reduced = {node: total for node, total in totals.items() if node.op == "reduce"}
        self._team.combine(reduced, self._has_subgroups)
        for node in nodes:
            if node in reduced:
                code.names[node] = code.let(totals[node])
            elif node in totals:
                self._prefixes[node] = self._team.prefix(node, totals[node], starts[node])
            else:
                self._prefixes[node] = starts[node]

    def _operand(self, reduction: Node, element: Node, turn: Names) -> Node:
        """An element's value in one turn. Beyond the row's end it is the reduction's identity."""
        with self._code.scope(turn):
            value = variable(self._code.value(element), element.dtype)
        if not self._row.may_lack_a_point(turn):
            return value
        neutral = identity(reduction.detail.combine, element.dtype)
        return where(variable(turn[IS_LIVE], BOOL), value, neutral)

    def _update_softmax(self, top: Node, highest: str, total: str, turns: list[Names]) -> None:
        """Raise this lane's maximum, rescale its sum to that, and add the turns' terms."""
        code, old = self._code, variable(highest, top.dtype)
        values = [
            self._operand(top, x, turn) for turn in turns for x in self._softmaxes[top].values
        ]
        new = functools.reduce(functools.partial(apply, "max"), values, old)
        shift = where(new.eq(-math.inf), 0, new)
        scaled = variable(total, top.dtype) * apply("quick_exp", old - shift)
        with code.scope({}):
            terms = sum((apply("quick_exp", x - shift) for x in values), scaled)
            code.add(f"{total} = {code.value(terms)};")
            code.add(f"{highest} = {code.value(new)};")

    def _pass(self, roots: Sequence[Node], stores: bool) -> Iterator[list[Names]]:
        """Open each loop over this lane's elements of its row, with the roots computed in it."""
        code = self._code
        needed = walk(roots, code.names.__contains__)
        carries = {n: code.let(self._prefixes[n], "var") for n in needed if n.op == "scan"}
        for turns in self._row.loops(stores):
            for turn in turns:
                with code.scope(turn):
                    for node, carry in carries.items():
                        code.value(node.args[0])
                        code.update(carry, node.detail.combine, node.args[0])
                        code.names[node] = code.let(carry)
                    for root in roots:
                        code.value(root)
            yield turns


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
