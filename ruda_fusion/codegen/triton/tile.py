"""Writes the code that one Triton program runs for its tile.

A *lane* is one element of a tile. Where the tile holds a reduced dimension whole, a reduction is a
single `tl.reduce` in registers. A longer dimension is the tile's *loop*. The loop then runs once
for each *round*, which is a set of reductions that do not depend on one another, and once more for
the stores if those need the last round's results. A softmax's maximum and sum share one round, as
an online softmax.
"""

import math
from collections.abc import Iterable, Sequence

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.accesses import Accesses
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.indexing import Indexer
from ruda_fusion.codegen.triton.primitives import COMBINERS, constant, primitive, type_name
from ruda_fusion.ir.dtypes import INT32, DType
from ruda_fusion.ir.graph import Dim, Kernel, Stage
from ruda_fusion.ir.node import Node, apply, identity
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.softmax import softmax_of


def _accumulator_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else INT32


class TileWriter:
    """Writes one kernel, or one part of a launch, into a `Body`."""

    _indexer_class = Indexer

    def __init__(
        self, kernel: Kernel, arguments: KernelArguments, body: Body, wide: bool, threads: int
    ) -> None:
        self._kernel, self._arguments, self._body, self._threads = kernel, arguments, body, threads
        self.indexer = self._indexer_class(kernel, arguments, body, wide)
        self._accesses = Accesses(kernel, arguments, body, self.indexer)
        self._loop = next((dim for dim in kernel.tile if dim.mode == "loop"), None)
        # For each scan in the loop being written, the variable that holds its running total.
        self._carries: dict[Node, str] = {}
        # Bounds checks not yet written. Each synchronizes the threads, so they follow the loads.
        self._assertions: list[str] = []
        self._branches = {} if self._loop else _costly_alternatives(kernel)

    def multiples(self) -> dict[str, int]:
        """Return Triton's divisibility hints, by the name of the parameter."""
        return self._accesses.alignments() | self.indexer.multiples()

    def write(self, program: str) -> None:
        """Write the tile's code. `program` is the expression for the tile's number."""
        for _ in self.indexer.tiles(program):
            self._write_tile()

    def _write_tile(self) -> None:
        in_loop = [stage for stage in self._kernel.stages if self._spans_loop(stage.axes)]
        rounds = self._rounds()
        # Stores go in the last loop, after every load of what they may overwrite.
        needed = walk(root for stage in in_loop for root in (stage.expr, *stage.lookups))
        if in_loop and (not rounds or not set(needed).isdisjoint(rounds[-1])):
            rounds.append([])
        for reductions in rounds:
            self._write_loop(reductions, in_loop if reductions is rounds[-1] else [])
        self._store([stage for stage in self._kernel.stages if stage not in in_loop])

    def _spans_loop(self, axes: Sequence[object] | frozenset[object]) -> bool:
        return self._loop is not None and any(axis in axes for axis in self._loop.axes)

    def _is_looped(self, node: Node, op: str = "reduce") -> bool:
        return node.op == op and self._spans_loop(node.detail.axes)

    def _rounds(self) -> list[list[Node]]:
        """Group the reductions over the loop into rounds, each as early as its inputs allow."""
        # How many rounds must finish before each node is known.
        after: dict[Node, int] = {}
        rounds: list[list[Node]] = []
        for node in self._kernel.nodes:
            after[node] = max((after[source] for source in node.inputs), default=0)
            if self._is_looped(node):
                if (maximum := _softmax_maximum(node)) is not None:
                    after[node] = after[maximum] - 1
                if after[node] == len(rounds):
                    rounds.append([])
                rounds[after[node]].append(node)
                after[node] += 1
        return rounds

    def _write_loop(self, reductions: list[Node], stores: list[Stage]) -> None:
        """Write one pass over the loop dimension, which does these reductions and stores."""
        loop, body = self._loop, self._body
        assert loop is not None
        online = _online_sums(reductions)
        roots = [node.args[0] for node in reductions if node not in online.values()]
        roots += [root for stage in stores for root in (stage.expr, *stage.lookups)]
        nodes = walk(roots, body.names.__contains__)
        # Hoist the loop invariants.
        self._compute([node for node in nodes if not self._spans_loop(node.axes)])
        self._write_assertions()
        totals = self._new_totals(reductions)
        self._carries = {
            node: self._new_accumulator(
                node, [d for d in self.indexer.spanned(node.axes) if d is not loop]
            )
            for node in nodes
            if self._is_looped(node, "scan")
        }

        for _ in self.indexer.steps(loop, in_order=bool(self._carries)):
            self._compute(roots)
            self._update_totals(totals)
            self._store(stores)
        self._finish_totals(totals)

    def _new_totals(self, reductions: list[Node]) -> dict[Node, str]:
        """Each lane of the loop keeps its own total. An online softmax has one maximum for all."""
        assert self._loop is not None
        online, totals = _online_sums(reductions), {}
        for node in reductions:
            dims = self.indexer.spanned(node.axes) + ([] if node in online else [self._loop])
            totals[node] = self._new_accumulator(node, dims)
        return totals

    def _update_totals(self, totals: dict[Node, str]) -> None:
        assert self._loop is not None
        online = _online_sums(totals)
        for node in (own for own in totals if own not in online.values()):
            self._compute(node.args)
            total, value = totals[node], self._contribution(node, self._loop)
            if node in online:
                self._update_softmax(node, total, totals[online[node]], value, self._loop)
            else:
                self._body.add(f"{total} = {self._combine(node, total, value)}")

    def _finish_totals(self, totals: dict[Node, str]) -> None:
        loop, body, online = self._loop, self._body, _online_sums(totals)
        assert loop is not None
        for node in (own for own in totals if own not in online.values()):
            total = totals[node]
            if node in online:
                # An infinite maximum makes the sum NaN, as it does in two passes.
                sums = self._finish_reduction(online[node], totals[online[node]], loop)
                body.names[online[node]] = body.assign(f"{sums} + ({total} - {total})")
            body.names[node] = (
                total if node in online else body.assign(self._finish_reduction(node, total, loop))
            )

    def _new_accumulator(self, node: Node, dims: list[Dim]) -> str:
        dtype = _accumulator_type(node.dtype)
        start = constant(dtype.convert(identity(node.detail.combine, node.dtype).detail), dtype)
        shape = self.indexer.shape(dims)
        return self._body.assign(f"tl.broadcast_to({start}, {shape})" if shape else start, "total")

    def _update_softmax(self, node: Node, maximum: str, sums: str, value: str, loop: Dim) -> None:
        """Write one step of an online softmax: rescale the lanes' sums to the new maximum.

        The lanes share their maximum, so a step takes only one exponential for each lane.
        """
        body = self._body
        higher = body.assign(self._combine(node, maximum, self._reduce_lanes(node, value, loop)))
        shift = body.assign(
            f"tl.where({higher} == {constant(-math.inf, node.dtype)}, 0.0, {higher})"
        )
        scale, new = (
            primitive(apply("quick_exp", node), [f"{x} - {shift}"]) for x in (maximum, value)
        )
        body.add(f"{sums} = tl.fma({sums}, {scale}, {new})")
        body.add(f"{maximum} = {higher}")

    def _contribution(self, node: Node, dim: Dim) -> str:
        """Return a reduction's operand, broadcast along `dim`, with the identity in idle lanes."""
        (operand,) = node.args
        dtype = _accumulator_type(node.dtype)
        text = self._name(operand)
        if dtype is not node.dtype:
            text = f"{text}.to({type_name(dtype)})"
        if inside := self.indexer.conditions([dim]):
            neutral = dtype.convert(identity(node.detail.combine, node.dtype).detail)
            text = f"tl.where({inside}, {text}, {constant(neutral, dtype)})"
        elif operand.axes.isdisjoint(dim.axes) and dim.block > 1:
            shape = self.indexer.shape([*self.indexer.spanned(operand.axes), dim])
            text = f"tl.broadcast_to({text}, {shape})"
        return text if text.isalnum() else self._body.assign(text)

    def _combine(self, node: Node, a: str, b: str) -> str:
        return f"{COMBINERS[node.detail.combine]}({a}, {b})"

    def _reduce_lanes(self, node: Node, lanes: str, dim: Dim) -> str:
        if dim.block == 1:
            return lanes
        axis = self.indexer.tensor_dims.index(dim)
        return f"tl.reduce({lanes}, {axis}, {COMBINERS[node.detail.combine]}, keep_dims=True)"

    def _finish_reduction(self, node: Node, lanes: str, dim: Dim) -> str:
        return self._narrow(node, self._reduce_lanes(node, lanes, dim))

    @staticmethod
    def _narrow(node: Node, text: str) -> str:
        """Cast an accumulator back to the node's own type."""
        narrow = _accumulator_type(node.dtype) is not node.dtype
        return f"{text}.to({type_name(node.dtype)})" if narrow else text

    def _scan(self, node: Node, dim: Dim) -> str:
        lanes = self._contribution(node, dim)
        axis = self.indexer.tensor_dims.index(dim)
        text = f"tl.associative_scan({lanes}, {axis}, {COMBINERS[node.detail.combine]})"
        if carry := self._carries.get(node):
            text = self._body.assign(self._combine(node, carry, text))
            self._body.add(
                f"{carry} = {self._combine(node, carry, self._reduce_lanes(node, lanes, dim))}"
            )
        return self._narrow(node, text)

    def _name(self, node: Node) -> str:
        return self._body.names[node]

    def _compute(self, roots: Sequence[Node]) -> None:
        """Write the roots and everything that they need, except what is already in scope."""
        names, postponed = self._body.names, set[Node]().union(*self._branches.values())
        for node in walk(roots, names.__contains__):
            if node not in names and node not in postponed:
                text = self._branch(node) if node in self._branches else self._node(node)
                names[node] = text if text.isalnum() else self._body.assign(text)

    def _branch(self, node: Node) -> str:
        """Write a `where` whose alternative is computed only in a tile that needs it."""
        body, (condition, usual, alternative) = self._body, node.args
        # No load would be moved up across the branch, and its latency would then show.
        self._compute([own for own in self._kernel.loads if not own.inputs])
        shape = self.indexer.shape(self.indexer.spanned(node.axes))
        holds = body.assign(f"tl.broadcast_to({self._name(condition)}, {shape})")
        result = body.assign(f"tl.broadcast_to({self._name(usual)}, {shape})")
        own = self._branches.pop(node)
        with body.block(f"if tl.reduce({holds}.to(tl.int32), None, minimum) == 0:"):
            self._compute([alternative])
            body.add(f"{result} = tl.where({holds}, {result}, {self._name(alternative)})")
        self._branches[node] = own
        return result

    def _node(self, node: Node) -> str:
        indexer = self.indexer
        match node.op:
            case "const":
                return constant(node.detail, node.dtype)
            case "scalar":
                return self._arguments.scalar(node)
            case "index":
                return f"({indexer.index(node.detail)}).to(tl.int64)"
            case "inside":
                return indexer.conditions((), node.detail)
            case "load":
                return self._accesses.load(node)
            case "check":
                return self._check(node)
            case "reduce":
                (dim,) = indexer.spanned(node.detail.axes)
                return self._finish_reduction(node, self._contribution(node, dim), dim)
            case "scan":
                return self._scan(node, *indexer.spanned(node.detail.axes))
        lanes = math.prod(dim.block for dim in indexer.spanned(node.axes))
        return primitive(node, [self._name(arg) for arg in node.args], lanes, self._threads)

    def _check(self, node: Node) -> str:
        """Return a bounds-checked index. As in eager, a bad index fails a device assertion.

        Other threads keep running after the assertion, so a bad index is also replaced by 0.
        """
        position, (size, mask) = self._name(node.args[0]), node.detail
        valid = self._body.assign(f"({position} >= 0) & ({position} < {self.indexer.index(size)})")
        inside = self.indexer.conditions(self.indexer.spanned(node.axes), mask)
        excused = f" | ~({inside})" if inside else ""
        self._assertions.append(valid + excused)
        return f"tl.where({valid}, {position}, 0)"

    def _write_assertions(self) -> None:
        for condition in self._assertions:
            self._body.add(f'tl.device_assert({condition}, "index out of bounds")')
        self._assertions.clear()

    def _store(self, stages: list[Stage]) -> None:
        self._compute([root for stage in stages for root in (*stage.lookups, stage.expr)])
        self._accesses.store(stages)
        self._write_assertions()


def _costly_alternatives(kernel: Kernel) -> dict[Node, set[Node]]:
    """Return each `where` between rows whose second choice has a reduction of its own.

    With each comes the set of nodes that only this choice needs. A norm has one, for the rows whose
    variance overflows.
    """
    found: dict[Node, set[Node]] = {}
    roots = [root for stage in kernel.stages for root in (*stage.lookups, stage.expr)]
    reduced = frozenset().union(*kernel.reduced)
    for node in kernel.nodes if len(kernel.reductions) > 1 else ():
        if node.op == "where" and reduced.isdisjoint(node.axes):
            needed = walk([*roots, *node.args[:2]], {node}.__contains__)
            own = set(walk(node.args[2:])).difference(needed)
            ops = {other.op for other in own}
            if "reduce" in ops and "check" not in ops and own.isdisjoint(found):
                found[node] = own
    return found


def _online_sums(reductions: Iterable[Node]) -> dict[Node, Node]:
    """Return each softmax's sum among these, by its maximum."""
    return {top: node for node in reductions if (top := _softmax_maximum(node)) is not None}


def _softmax_maximum(node: Node) -> Node | None:
    """Return the node `max(x)` if this node is `sum(exp(x - max(x)))`, and else None."""
    found = softmax_of(node) if node.args[0].op == "quick_exp" else None
    return found.maximum if found else None
