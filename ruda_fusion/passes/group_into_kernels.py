"""Loop fusion: group the stages into kernels, and put kernels and library calls in order.

    before:  s[i] = sum(x[i, j] for j);  y[i, j] = x[i, j] / s[i]
    after:   kernel i, j:  t = x[i, j];  y[i, j] = t / sum(t for j)

One stage's loops are laid over another's. The two merge if every dependence stays within a thread,
and no cycle arises among the kernels. That gives kernels with several outputs, and norms that read
their input once. Stages that share memory are merged first, and then small ones of equal size
(horizontal fusion).

Library calls run in the program's order. Across a call only small kernels merge, since what they
touch must wait in memory.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ruda_fusion.ir.graph import Graph, Kernel, Stage
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.rewrite import Rewriter, redirect
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import cost
from ruda_fusion.passes.analysis.dependences import Dependences
from ruda_fusion.passes.analysis.memory import (
    covers,
    dominant_accesses,
    load_of,
    most_tiles,
    store_of,
)
from ruda_fusion.passes.analysis.nest import CannotFuse, LoopNest, merge
from ruda_fusion.symbolic import elements

# A merge must save this fraction of the smaller kernel's cost, since it also takes registers.
MIN_GAIN = 0.1
# Across a library call it must save this fraction of the larger one's.
MIN_GAIN_ACROSS_CALLS = 0.75
# Work does not join a reduction in whose tiles it would take this many times as long, if that loses
# the time of so many launches.
MIN_SLOWDOWN, MAX_LOST_LAUNCHES = 8, 4
# With this many elements, a transpose loses more than a launch in a tile that does not suit it.
MIN_LARGE_TRANSPOSE = 2**18
# The partners to try for each stage. More would only slow down the compiling of long traces.
MAX_CANDIDATES = 6
# They are chosen from so many of the latest nests that access a buffer, or that have a size.
MAX_LOOKBACK = 48


def group_into_kernels(graph: Graph, target: Target) -> Graph:
    import networkx as nx

    grouper = _Grouper(graph, target)
    for position in range(len(graph.stages)):
        grouper.add(position)
    grouper.add_calls(len(graph.calls), len(graph.stages))
    for position in list(grouper.nests):
        grouper.absorb(position, grouper.same_size_nests)
    order = nx.lexicographical_topological_sort(grouper.order, grouper.priorities().get)
    needed = grouper.escaping_values()
    return graph.with_kernels(
        grouper.calls.get(key)
        or _make_kernel(grouper.nests[key], graph, needed, grouper.boundaries.get(key, ""))
        for key in order
    )


class _Grouper:
    """The loop nests and library calls so far, and the dependence graph among them.

    A nest's key is the position of its last stage. A call's key is a fraction between two
    positions.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self.nests: dict[int, LoopNest] = {}
        self.calls: dict[Any, Kernel] = {}
        self._dependences = Dependences()
        self.order = self._dependences.graph
        # For each nest, why it did not merge with a nest that it depends on.
        self.boundaries: dict[int, str] = {}
        # Lists of tensors bring thousands of stages, so no step may look at every nest. These index
        # the nests by the buffers that they access, by their sizes, and by the values they write.
        self._users: defaultdict[Value, set[int]] = defaultdict(set)
        self._by_size: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._writers: dict[Value, Any] = {}
        self._costs: dict[int, float] = {}
        self._unwritten = {stage.value for stage in graph.stages}
        # For each value, the number of the call that writes it, and of the last one that reads it.
        calls = list(enumerate(graph.calls))
        self._writing_call = {value: at for at, call in calls for value in call.written}
        self._last_reading_call = {value: at for at, call in calls for value in call.read}
        self._call_keys: list[float] = []
        self._call_origins = [call.origin for call in graph.calls]
        self._stage_origins = sorted(max(stage.source_ops, default=-1) for stage in graph.stages)

    def add(self, position: int) -> None:
        """Add a stage after the calls that it must follow, and merge it with earlier nests."""
        stage = self._graph.stages[position]
        read = {load.detail.value for load in stage.loads}
        assert self._unwritten.isdisjoint(read), "a stage comes before one that it reads"
        self._unwritten.discard(stage.value)
        calls = [self._writing_call.get(value, -1) for value in read]
        if stage.base:
            calls.append(self._writing_call.get(stage.base, -1))
            calls.append(self._last_reading_call.get(stage.base, -1))
        count = max(calls, default=-1) + 1
        self.add_calls(count, position)
        self._add_dependences(position, read, [stage.base] if stage.base else [], count)
        self._register(position, LoopNest({position: stage}), cost(stage, self._target))
        self.absorb(position, self.memory_sharers)

    def add_calls(self, count: int, before: int) -> None:
        """Make sure that the first `count` calls are present, ahead of the stage at `before`.

        A call is added once a stage must follow it. By then all that the call depends on is
        present.
        """
        for at, call in enumerate(self._graph.calls[len(self.calls) : count], len(self.calls)):
            key = before - 1 / (at + 2)
            self._add_dependences(key, call.read, call.updates.values(), at)
            self.calls[key] = Kernel((), (), frozenset([call.origin]), call=call)
            self._call_keys.append(key)

    def _add_dependences(
        self, key: float, read: Iterable[Value], overwritten: Iterable[Value], calls: int
    ) -> None:
        """Add a nest or a call to the dependence graph.

        It follows the writers of what it reads, the users of what it overwrites, and the first
        `calls` library calls.
        """
        earlier = {self._writers[value] for value in read if value in self._writers}
        earlier.update(self._call_keys[:calls][-1:])
        for value in overwritten:
            users = self._users[self._graph.backing_buffer(value)]
            earlier.update(
                k for k in users if any(t.value is value for t in self.nests[k].accesses)
            )
        self._dependences.add(key, earlier)

    def priorities(self) -> dict[float, float]:
        """The sort keys that order whatever the dependences leave free.

        A call runs where the program made it, and all that it waits for is as urgent. If it were
        left until later, the operands of later calls would pile up.
        """
        found: dict[float, float] = {}
        for key in self._dependences.latest_first():
            found[key] = min([key, *map(found.__getitem__, self.order.successors(key))])
            if key in self.calls:
                made = bisect.bisect(self._stage_origins, max(self.calls[key].source_ops))
                found[key] = min(found[key], made - 0.5)
        return found

    def memory_sharers(self, key: int) -> Iterator[int]:
        """The earlier nests that access the same memory, ordered by the bytes a merge saves."""
        nest = self.nests[key]
        # A shared scalar is no reason to fill a kernel before that kernel's readers have joined it.
        shared = (t for t in nest.accesses if t.is_store or t.nbytes > t.itemsize or not nest.axes)
        buffers = {self._graph.backing_buffer(access.value) for access in shared}
        others = set(self.order.pred[key]).union(*(_latest(self._users[b], key) for b in buffers))
        savings = {other: self._shared_bytes(key, other) for other in others if other < key}
        for other in sorted(savings, key=lambda other: (-savings[other], -other)):
            is_dependent = self.order.has_edge(other, key)
            if savings[other] and (is_dependent or self._is_worth_merging(key, other)):
                yield other

    def same_size_nests(self, key: int) -> Iterator[int]:
        for other in reversed(_latest(self._by_size[self.nests[key].iteration_counts], key)):
            if self._is_worth_merging(key, other):
                yield other

    def absorb(self, key: int, candidates: Callable[[int], Iterator[int]]) -> None:
        """Merge candidates into the nest at `key`, until none of the best few will merge."""
        while key in self.nests:
            partners = zip(range(MAX_CANDIDATES), candidates(key), strict=False)
            if not any(self._merge(other, key) for _, other in partners):
                return

    def escaping_values(self) -> set[Value | None]:
        """The values that are needed outside the nest that writes them."""
        needed: set[Value | None] = set(self._graph.observed)
        for nest in self.nests.values():
            bases = {stage.base for stage in nest.stages}
            used = {access.value for access in nest.accesses} | bases
            needed |= used - {stage.value for stage in nest.stages}
        return needed

    def _merge(self, other: int, key: int) -> bool:
        try:
            if self._dependences.may_lie_between(other, key):
                raise CannotFuse("another kernel must run between them")
            if self._read_parts_of_one_op(other, key):
                raise CannotFuse("all parts of a library's result would be held at once")
            if self._starves(other, key) or self._starves(key, other):
                raise CannotFuse("the reduction has too few tiles for so much work")
            merged = merge(self.nests[other], self.nests[key], self._graph, self._target)
            if self._target.is_gpu and self._transposes_badly(merged, other, key):
                raise CannotFuse("the reduction's tile is a poor one for a transpose")
        except CannotFuse as why:
            if self.order.has_edge(other, key):
                self.boundaries.setdefault(key, f"it follows another kernel, and {why}")
            return False
        self._dependences.merge(key, other)
        self._register(key, merged, self._unregister(key) + self._unregister(other))
        del self.nests[other]
        if other in self.boundaries:
            self.boundaries[key] = self.boundaries[other]
        return True

    def _starves(self, reducing: int, plain: int) -> bool:
        """Whether elementwise work would take several launches' time in a reduction's few tiles."""
        stages = [stage for stage in self.nests[reducing].stages if stage.reductions]
        if not (self._target.is_gpu and stages) or self.nests[plain].reductions:
            return False
        # So many times as long as on the whole machine.
        slowdown = self._target.parallel_tiles / 2 / most_tiles(stages[0])
        extra = self._costs[plain] * (slowdown - 1)
        return slowdown >= MIN_SLOWDOWN and extra > MAX_LOST_LAUNCHES * self._target.launch_cost

    def _transposes_badly(self, merged: LoopNest, other: int, key: int) -> bool:
        """Whether a large transpose would join a reduction, and not be a part of its short rows."""
        plain = [self.nests[at] for at in (other, key) if not self.nests[at].reductions]
        if len(plain) != 1 or elements(plain[0].axes) < MIN_LARGE_TRANSPOSE:
            return False
        stages = [merged.members[at] for at in plain[0].members]
        if len({access.inner for access in dominant_accesses(stages)}) < 2:
            return False
        is_short = max(map(elements, merged.reduced)) <= self._target.longest_row // 4
        return not (is_short and self.order.has_edge(other, key))

    def _read_parts_of_one_op(self, *keys: int) -> bool:
        """Whether the nests read the results of several calls into which a rule has cut one op."""
        values = (access.value for key in keys for access in self.nests[key].accesses)
        calls = {self._writing_call[value] for value in values if value in self._writing_call}
        return len({self._call_origins[at] for at in calls}) < len(calls)

    def _register(self, key: int, nest: LoopNest, total: float) -> None:
        self.nests[key], self._costs[key] = nest, total
        self._writers.update((stage.value, key) for stage in nest.stages)
        for keys in self._indexes_of(nest):
            keys.add(key)

    def _unregister(self, key: int) -> float:
        for keys in self._indexes_of(self.nests[key]):
            keys.discard(key)
        return self._costs.pop(key)

    def _indexes_of(self, nest: LoopNest) -> list[set[int]]:
        users = (self._users[self._graph.backing_buffer(access.value)] for access in nest.accesses)
        return [self._by_size[nest.iteration_counts], *users]

    def _shared_bytes(self, key: int, other: int) -> int:
        users, backing = self._users, self._graph.backing_buffer
        return sum(t.nbytes for t in self.nests[key].accesses if other in users[backing(t.value)])

    def _is_worth_merging(self, key: int, other: int) -> bool:
        # Sweeps that merge compute their scores only once.
        if all(self.nests[at].stages[0].scores for at in (key, other)):
            return True
        target = self._target
        saved = self._shared_bytes(key, other) * target.byte_cost + target.launch_cost
        # Across a call, what the two touch must wait in memory. So neither may be large, and
        # nor may any work that would be put off with them.
        source_ops = (max(self._graph.stages[at].source_ops, default=-1) for at in (key, other))
        if len({bisect.bisect(self._call_origins, at) for at in source_ops}) > 1:
            delayed = self._dependences.delayed_by_merging(key, other)
            if any(self._costs.get(own, 0) > target.launch_cost for own in delayed):
                return False
            return saved >= MIN_GAIN_ACROSS_CALLS * max(self._costs[key], self._costs[other])
        return saved >= MIN_GAIN * min(self._costs[key], self._costs[other])


def _latest(keys: set[int], before: int) -> list[int]:
    """The last few of the keys that are below `before`, in order."""
    ordered = sorted(keys)
    end = bisect.bisect_left(ordered, before)
    return ordered[max(0, end - MAX_LOOKBACK) : end]


def _make_kernel(nest: LoopNest, graph: Graph, needed: set[Value | None], boundary: str) -> Kernel:
    """The nest as a kernel, with store-to-load forwarding. Only `needed` values are stored."""
    done: dict[Value, Stage] = {}

    def forward(node: Node) -> Node | None:
        if node.op != "load":
            return None
        value = node.detail.value
        while value in done and not store_of(done[value]).coincides(load_of(node)):
            value = done[value].base
        return done[value].expr.bitcast(node.dtype) if value in done else None

    for stage in nest.stages:
        done[stage.value] = stage.rewrite(Rewriter(forward))
    stores: list[Stage] = []
    for stage in reversed(done.values()):
        buffer = graph.backing_buffer(stage.value)
        later = [other for other in stores if graph.backing_buffer(other.value) is buffer]
        if (later or stage.value in needed) and not any(covers(other, stage) for other in later):
            stores.insert(0, stage)
    # A load of elements that a partial write left alone is not forwarded. If that write is not
    # stored, the load must name the value that lies under it.
    under: dict[Value, Value] = {}
    stored = {stage.value for stage in stores}
    for value, stage in done.items():
        if stage.base and value not in stored:
            under[value] = under.get(stage.base, stage.base)
    stores = [stage.rewrite(redirect(under)) for stage in stores] if under else stores
    source_ops = frozenset().union(*(stage.source_ops for stage in nest.stages))
    has_filters = any(stage.is_filter for stage in nest.stages)
    has_matmuls = any(stage.is_matmul for stage in nest.stages)
    kernel = Kernel(nest.axes, tuple(stores), source_ops, boundary)
    return replace(kernel, has_filters=has_filters, has_matmuls=has_matmuls)
