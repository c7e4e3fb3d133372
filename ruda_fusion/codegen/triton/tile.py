"""The body of one tile.

A tile that does not hold a reduced dimension whole steps through it once for each round of
reductions, where a round is those that need nothing of each other, and once more to store.
"""

import math
from collections.abc import Sequence

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.accesses import Accesses
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.indexing import Indexer
from ruda_fusion.codegen.triton.primitives import (
    COMBINERS,
    constant,
    primitive,
    type_name,
)
from ruda_fusion.ir.dtypes import INT32, DType
from ruda_fusion.ir.graph import Dim, Kernel, Stage
from ruda_fusion.ir.node import Node, apply, identity
from ruda_fusion.ir.rewrite import walk


def _accumulator_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else INT32


class TileWriter:
    _Indexer = Indexer

    def __init__(
        self, kernel: Kernel, arguments: KernelArguments, body: Body, wide: bool, threads: int
    ) -> None:
        self._kernel, self._arguments, self._body, self._threads = kernel, arguments, body, threads
        self.indexer = self._Indexer(kernel, arguments, body, wide)
        self._memory = Accesses(kernel, arguments, body, self.indexer)
        self._loop = next((dim for dim in kernel.tile if dim.mode == "loop"), None)
        # Running totals of the scans in the loop that is being written.
        self._carries: dict[Node, str] = {}
        # Each assertion makes the threads wait for one another, so they come after the loads.
        self._assertions: list[str] = []

    def multiples(self) -> dict[str, int]:
        return self._memory.alignments() | self.indexer.multiples()

    def write(self, program: str) -> None:
        for _ in self.indexer.tiles(program):
            self._write_tile()

    def _write_tile(self) -> None:
        stepped = [stage for stage in self._kernel.stages if self._steps(stage.axes)]
        rounds = self._rounds()
        # Stores go in the last loop, after every load of what they may overwrite.
        needed = walk(root for stage in stepped for root in (stage.expr, *stage.lookups))
        if stepped and (not rounds or not set(needed).isdisjoint(rounds[-1])):
            rounds.append([])
        for reductions in rounds:
            self._step_through(reductions, stepped if reductions is rounds[-1] else [])
        self._store([stage for stage in self._kernel.stages if stage not in stepped])

    def _steps(self, axes: Sequence[object] | frozenset[object]) -> bool:
        return self._loop is not None and any(axis in axes for axis in self._loop.axes)

    def _is_looped(self, node: Node, op: str = "reduce") -> bool:
        return node.op == op and self._steps(node.detail.axes)

    def _rounds(self) -> list[list[Node]]:
        after: dict[Node, int] = {}
        rounds: list[list[Node]] = []
        for node in self._kernel.nodes:
            after[node] = max((after[source] for source in node.inputs), default=0)
            if self._is_looped(node):
                if (top := _softmax_maximum(node)) is not None:
                    after[node] = after[top] - 1
                if after[node] == len(rounds):
                    rounds.append([])
                rounds[after[node]].append(node)
                after[node] += 1
        return rounds

    def _step_through(self, reductions: list[Node], stores: list[Stage]) -> None:
        loop, body = self._loop, self._body
        assert loop is not None
        online = {top: node for node in reductions if (top := _softmax_maximum(node)) is not None}
        plain = [node for node in reductions if node not in online.values()]
        roots = [node.args[0] for node in plain]
        roots += [root for stage in stores for root in (stage.expr, *stage.lookups)]
        nodes = walk(roots, body.names.__contains__)
        self._compute([node for node in nodes if not self._steps(node.axes)])
        self._assert()
        totals = {
            node: self._start(node, self.indexer.spanned(node.axes) + [loop] * (node not in online))
            for node in reductions
        }
        self._carries = {
            node: self._start(node, [d for d in self.indexer.spanned(node.axes) if d is not loop])
            for node in nodes
            if self._is_looped(node, "scan")
        }

        for _ in self.indexer.steps(loop, in_order=bool(self._carries)):
            self._compute(roots)
            for node in plain:
                total, value = totals[node], self._contribution(node, loop)
                if node in online:
                    self._update_softmax(node, total, totals[online[node]], value, loop)
                else:
                    body.add(f"{total} = {self._combine(node, total, value)}")
            self._store(stores)

        for node in plain:
            total = totals[node]
            if node in online:
                # An infinite maximum makes the sum NaN, as it does in two passes.
                sums = self._collapse(online[node], totals[online[node]], loop)
                body.names[online[node]] = body.assign(f"{sums} + ({total} - {total})")
            body.names[node] = (
                total if node in online else body.assign(self._collapse(node, total, loop))
            )

    def _start(self, node: Node, dims: list[Dim]) -> str:
        dtype = _accumulator_type(node.dtype)
        start = constant(dtype.convert(identity(node.detail.combine, node.dtype).detail), dtype)
        shape = self.indexer.shape(dims)
        return self._body.assign(f"tl.broadcast_to({start}, {shape})" if shape else start, "total")

    def _update_softmax(self, node: Node, top: str, sums: str, value: str, loop: Dim) -> None:
        """Keep the lanes' sums relative to the maximum so far, with one exponential a step."""
        body = self._body
        higher = body.assign(self._combine(node, top, self._across(node, value, loop)))
        shift = body.assign(
            f"tl.where({higher} == {constant(-math.inf, node.dtype)}, 0.0, {higher})"
        )
        scale, new = (primitive(apply("quick_exp", node), [f"{x} - {shift}"]) for x in (top, value))
        body.add(f"{sums} = tl.fma({sums}, {scale}, {new})")
        body.add(f"{top} = {higher}")

    def _contribution(self, node: Node, dim: Dim) -> str:
        """The operand of a reduction, in every lane of the dimension, and neutral in idle ones."""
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

    def _across(self, node: Node, lanes: str, dim: Dim) -> str:
        if dim.block == 1:
            return lanes
        axis = self.indexer.tensor_dims.index(dim)
        return f"tl.reduce({lanes}, {axis}, {COMBINERS[node.detail.combine]}, keep_dims=True)"

    def _collapse(self, node: Node, lanes: str, dim: Dim) -> str:
        return self._narrow(node, self._across(node, lanes, dim))

    @staticmethod
    def _narrow(node: Node, text: str) -> str:
        narrow = _accumulator_type(node.dtype) is not node.dtype
        return f"{text}.to({type_name(node.dtype)})" if narrow else text

    def _scan(self, node: Node, dim: Dim) -> str:
        lanes = self._contribution(node, dim)
        axis = self.indexer.tensor_dims.index(dim)
        text = f"tl.associative_scan({lanes}, {axis}, {COMBINERS[node.detail.combine]})"
        if carry := self._carries.get(node):
            text = self._body.assign(self._combine(node, carry, text))
            self._body.add(
                f"{carry} = {self._combine(node, carry, self._across(node, lanes, dim))}"
            )
        return self._narrow(node, text)

    def _name(self, node: Node) -> str:
        return self._body.names[node]

    def _compute(self, roots: Sequence[Node]) -> None:
        names = self._body.names
        for node in walk(roots, names.__contains__):
            if node not in names:
                text = self._node(node)
                names[node] = text if text.isalnum() else self._body.assign(text)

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
                return self._memory.load(node)
            case "check":
                return self._check(node)
            case "reduce":
                (dim,) = indexer.spanned(node.detail.axes)
                return self._collapse(node, self._contribution(node, dim), dim)
            case "scan":
                return self._scan(node, *indexer.spanned(node.detail.axes))
        lanes = math.prod(dim.block for dim in indexer.spanned(node.axes))
        return primitive(node, [self._name(arg) for arg in node.args], lanes, self._threads)

    def _check(self, node: Node) -> str:
        """Fail as eager does, by an assertion. Other threads run on, so the index is mended."""
        position, (size, mask) = self._name(node.args[0]), node.detail
        valid = self._body.assign(f"({position} >= 0) & ({position} < {self.indexer.index(size)})")
        inside = self.indexer.conditions(self.indexer.spanned(node.axes), mask)
        excused = f" | ~({inside})" if inside else ""
        self._assertions.append(valid + excused)
        return f"tl.where({valid}, {position}, 0)"

    def _assert(self) -> None:
        for condition in self._assertions:
            self._body.add(f'tl.device_assert({condition}, "index out of bounds")')
        self._assertions.clear()

    def _store(self, stages: list[Stage]) -> None:
        self._compute([root for stage in stages for root in (*stage.lookups, stage.expr)])
        self._memory.store(stages)
        self._assert()


def _softmax_maximum(node: Node) -> Node | None:
    """For `sum(exp(x - max(x)))`, the maximum. The two can share one pass."""
    if node.detail.combine != "add" or node.args[0].op != "quick_exp":
        return None
    (shifted,) = node.args[0].args
    if shifted.op != "sub":
        return None
    x, top = shifted.args
    alike = top.op == "reduce" and top.args[0] is x and top.detail == ("max", node.detail.axes)
    return top if alike else None
