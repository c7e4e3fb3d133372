"""Maps a kernel onto workgroups. The code runs in a function of `group` and `lane`.

An elementwise kernel gives each lane one point. In a kernel that reduces, a *team* of lanes shares
each row. The team makes one pass over its row for each round of reductions, combines its lanes'
totals, and makes a last pass for the stores. Totals are combined by shuffles within a subgroup, if
the adapter has those, and through workgroup memory beyond it.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ruda_fusion.codegen.wgsl.primitives import from_bits, to_bits
from ruda_fusion.codegen.wgsl.values import IS_LIVE, Statements, variable
from ruda_fusion.ir.dtypes import INT64, DType
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import Node, identity
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, affine, decide, floordiv, hint, power_above

# The lanes of a workgroup. Every adapter has this many.
LANES = 256
# The variable with the lanes of a subgroup. A driver may choose that for each kernel.
WIDTH = "subgroup_width"
# Some drivers silently end a lane's loops after 65,535 turns in all.
MAX_TURNS = 60_000
# A lane takes about this many elements of a row, so that its team's barriers cost little beside.
ELEMENTS_PER_LANE = 16
# Where rows lie side by side in memory, a workgroup takes this many, so that its loads coalesce.
MIN_ADJACENT_ROWS = 16


class TooLarge(RuntimeError):
    """A kernel is beyond a limit of WebGPU."""


def groups_for(count: Int, per_group: int) -> Int:
    return floordiv(count + per_group - 1, per_group)


def write_elementwise(kernel: Kernel, code: Statements) -> Int:
    """Returns the number of workgroups, as the functions below do."""
    count = extent(kernel.axes)
    point = code.let(f"group * {LANES} + lane")
    with code.block(f"if ({point} < {code.index(count)})"):
        code.bind(kernel.axes, point)
        code.store(kernel.stages)
    return groups_for(count, LANES)


class ReductionWriter:
    """Writes a kernel whose reductions and scans are all over one set of axes."""

    def __init__(self, kernel: Kernel, code: Statements, has_subgroups: bool) -> None:
        self._kernel, self._code, self._has_subgroups = kernel, code, has_subgroups
        (reduced,) = kernel.reduced
        self._along = [axis for axis in kernel.axes if axis in reduced]
        self._kept = [axis for axis in kernel.axes if axis not in reduced]
        self._rounds = _rounds(kernel)
        # The name of what the earlier lanes of the team have contributed to each scan.
        self._prefixes: dict[Node, str] = {}
        self._has_scans = any(node.op == "scan" for node in kernel.reductions)
        self._team, self._rows_are_adjacent = self._choose_team()
        # How far apart two lanes of a team are.
        self._gap = LANES // self._team if self._rows_are_adjacent else 1

    def _choose_team(self) -> tuple[int, bool]:
        length, rows = extent(self._along), hint(extent(self._kept))
        widest = max(self._kernel.loads, key=lambda load: len(load.axes), default=None)
        steps = {} if widest is None else affine(widest.detail.at)
        are_adjacent = bool(self._kept) and steps.get(self._kept[-1]) == 1
        most = LANES // min(MIN_ADJACENT_ROWS, power_above(rows)) if are_adjacent else LANES
        team = min(most, power_above(max(1, hint(length) // ELEMENTS_PER_LANE)))
        while not decide(length * (len(self._rounds) + 1), team * MAX_TURNS):
            if (team := 2 * team) > LANES:
                raise TooLarge(f"WebGPU cannot reduce or scan a row of {hint(length):,} elements")
        return team, are_adjacent

    def write(self) -> Int:
        code, team, count = self._code, self._team, extent(self._kept)
        per_group = LANES // team
        row, place = f"lane / {team}", f"lane % {team}"
        if self._rows_are_adjacent:
            row, place = f"lane % {per_group}", f"lane / {per_group}"
        # Every lane must reach every barrier. So one past the last row gets that row, and no loops.
        row, self._place = code.let(f"group * {per_group} + {row}"), code.let(place)
        is_live = code.names[IS_LIVE] = code.let(f"{row} < {code.index(count)}")
        self._length = code.let(f"select(0, {code.index(extent(self._along))}, {is_live})")
        code.bind(self._kept, code.let(f"min({row}, {code.index(count - 1)})"))

        per_row = [s for s in self._kernel.stages if set(s.axes).isdisjoint(self._along)]
        self._hoist()
        if team > 1 and any(stage.base for stage in per_row):
            code.add("storageBarrier();")  # the whole team has read what its first lane overwrites
        for nodes in self._rounds:
            self._write_round(nodes)
            self._hoist()
        if spanning := [stage for stage in self._kernel.stages if stage not in per_row]:
            with self._pass([root for s in spanning for root in (*s.lookups, s.expr)]):
                code.store(spanning)
        with code.block(f"if ({is_live} & ({self._place} == 0))"):
            code.store(per_row)
        return groups_for(count, per_group)

    def _hoist(self) -> None:
        """Compute all that is known by now, and the same along a row."""
        names = self._code.names
        for node in self._kernel.nodes:
            is_ready = node.op != "reduce" and all(source in names for source in node.inputs)
            if is_ready and node.axes.isdisjoint(self._along):
                self._code.value(node)

    def _write_round(self, nodes: list[Node]) -> None:
        code = self._code
        starts = {node: code.value(identity(node.detail.combine, node.dtype)) for node in nodes}
        # A lone lane has no earlier ones, so its scans need no pass of their own.
        summed = [node for node in nodes if node.op == "reduce" or self._team > 1]
        totals = {node: code.let(starts[node], "var") for node in summed}
        if summed:
            with self._pass([node.args[0] for node in summed]):
                for node in summed:
                    code.update(totals[node], node.detail.combine, node.args[0])
        for node in nodes:
            if node.op == "reduce":
                code.names[node] = self._team_total(node, totals[node])
            else:
                self._prefixes[node] = self._prefix(node, totals.get(node), starts[node])

    @contextlib.contextmanager
    def _pass(self, roots: Sequence[Node]) -> Iterator[None]:
        """Open the loop over this lane's elements of its row, and compute the roots in it."""
        code, team, length = self._code, self._team, self._length
        needed = walk(roots, code.names.__contains__)
        carries = {n: code.let(self._prefixes[n], "var") for n in needed if n.op == "scan"}
        header = f"var k = {self._place}; k < {length}; k += {team}"
        if self._has_scans:  # each lane then takes a run of adjacent elements
            run = code.let(f"({length} + {team - 1}) / {team}")
            first = code.let(f"{self._place} * {run}")
            header = f"var k = {first}; k < min({length}, {first} + {run}); k++"
        with code.block(f"for ({header})"):
            code.bind(self._along, "k")
            for node, carry in carries.items():
                code.value(node.args[0])
                code.update(carry, node.detail.combine, node.args[0])
                code.names[node] = code.let(carry)
            for root in roots:
                code.value(root)
            yield

    def _team_total(self, node: Node, total: str) -> str:
        """Combine the lanes' totals, and give each lane the same result."""
        if self._team == 1:
            return self._code.let(total)
        return (self._shuffled_total if self._has_subgroups else self._tree_total)(node, total)

    def _shuffled_total(self, node: Node, total: str) -> str:
        """A butterfly within each subgroup. Only a team that spans several then needs barriers."""
        code, dtype, combine = self._code, node.dtype, node.detail.combine
        span = self._team * self._gap
        with code.block(f"for (var gap = {self._gap}; gap < min({span}, {WIDTH}); gap *= 2)"):
            bits = total if dtype is INT64 else to_bits(total, dtype)
            other = code.let(f"subgroupShuffleXor({bits}, u32(gap))")
            code.update(
                total,
                combine,
                variable(other if dtype is INT64 else from_bits(other, dtype), dtype),
            )
        with code.block(f"if ({span} > {WIDTH})"):
            self._share(total, dtype)
            step = code.let(f"max({self._gap}, {WIDTH})")
            first = code.let(f"lane - lane % {span} + lane % {step}")
            code.add(f"{total} = {_shared(first, dtype).detail};")
            with code.block(f"for (var at = {step}; at < {span}; at += {step})"):
                code.update(total, combine, _shared(f"{first} + at", dtype))
            code.add("workgroupBarrier();")
        return code.let(total)

    def _tree_total(self, node: Node, total: str) -> str:
        code, dtype = self._code, node.dtype
        self._share(total, dtype)
        with code.block(f"for (var half_team = {self._team // 2}; half_team > 0; half_team /= 2)"):
            with code.block(f"if ({self._place} < half_team)"):
                other = _shared(f"lane + half_team * {self._gap}", dtype)
                code.update(total, node.detail.combine, other)
                code.add(f"exchange[lane] = {_packed(total, dtype)};")
            code.add("workgroupBarrier();")
        result = code.let(_shared(f"lane - {self._place} * {self._gap}", dtype).detail)
        code.add("workgroupBarrier();")
        return result

    def _prefix(self, node: Node, total: str | None, start: str) -> str:
        if total is None:
            return start
        code = self._code
        self._share(total, node.dtype)
        prefix = code.let(start, "var")
        with code.block(f"for (var back = {self._place}; back > 0; back--)"):
            code.update(
                prefix, node.detail.combine, _shared(f"lane - back * {self._gap}", node.dtype)
            )
        code.add("workgroupBarrier();")
        return prefix

    def _share(self, total: str, dtype: DType) -> None:
        self._code.add(f"exchange[lane] = {_packed(total, dtype)};")
        self._code.add("workgroupBarrier();")


def _packed(value: str, dtype: DType) -> str:
    return value if dtype is INT64 else f"vec2u({to_bits(value, dtype)})"


def _shared(lane: str, dtype: DType) -> Node:
    """What a lane has put into workgroup memory."""
    words = f"exchange[{lane}]"
    return variable(words if dtype is INT64 else from_bits(f"{words}.x", dtype), dtype)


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
