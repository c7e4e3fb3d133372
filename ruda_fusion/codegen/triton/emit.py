"""A kernel as Triton source.

A tile that does not hold a reduced dimension whole steps through it once for each round of
reductions, where a round is those that need nothing of each other, and once more to store.
"""

import math
import re
from collections.abc import Sequence

from ruda_fusion.codegen.backend import Arguments, Source
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.indexing import Indexer
from ruda_fusion.codegen.triton.primitives import (
    COMBINERS,
    HELPERS,
    constant,
    primitive,
    signature_name,
    type_name,
)
from ruda_fusion.ir.dtypes import BOOL, INT32, DType
from ruda_fusion.ir.graph import Dim, Kernel, Stage
from ruda_fusion.ir.node import Node, apply, identity
from ruda_fusion.ir.rewrite import walk

# What a thread can keep of its inputs, and still have registers to compute with.
HELD_BYTES = 256
_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def emit(name: str, kernel: Kernel, arguments: Arguments) -> Source:
    emitter = _Emitter(kernel, arguments)
    body = "\n".join(emitter.lines())
    indexer = emitter.indexer
    types = {
        **{text: f"*{signature_name(dtype)}" for (_, dtype), text in arguments.buffers.items()},
        **dict.fromkeys(arguments.numbers.values(), "i64" if indexer.wide else "i32"),
        **{text: signature_name(node.dtype) for node, text in arguments.scalars.items()},
    }
    used = [text for helper, text in HELPERS.items() if re.search(rf"(?<![\w.]){helper}\b", body)]
    functions = [*used, f"def {name}({', '.join(types)}):\n{body}"]
    options = {
        "types": types,
        "multiples": dict.fromkeys(arguments.buffers.values(), 16) | indexer.multiples(),
        "warps": _warps(kernel),
        "asserts": any(node.op == "check" for node in kernel.nodes),
    }
    text = _HEADER + "".join(f"\n\n@triton.jit\n{function}\n" for function in functions)
    return Source(name, text, arguments, indexer.grid, options)


def _warps(kernel: Kernel) -> int:
    """Eight elements a thread fill its vector loads. More than 32 fill its registers."""
    lanes = math.prod(dim.block for dim in kernel.tile)
    if len(kernel.tile) == 2 and kernel.tile[0].mode == "whole":
        # Columns that one warp holds whole are reduced without a trip through shared memory.
        held = sum(load.dtype.itemsize for load in kernel.loads if load.axes == set(kernel.axes))
        return min(1 << (lanes * max(held, 2) // (32 * HELD_BYTES + 1)).bit_length(), 16)
    return max(1, min(lanes // 256, 4), min(lanes // 512, 8), min(lanes // 1024, 32))


def _accumulator_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else INT32


class _Emitter:
    def __init__(self, kernel: Kernel, arguments: Arguments) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._body = Body()
        self.indexer = Indexer(kernel, arguments, self._body, self._name)
        self._loop = next((dim for dim in kernel.tile if dim.mode == "loop"), None)
        # Running totals of the scans in the loop that is being written.
        self._carries: dict[Node, str] = {}

    def lines(self) -> list[str]:
        self.indexer.begin()
        stepped = [stage for stage in self._kernel.stages if self._steps(stage.axes)]
        rounds = self._rounds()
        # Stores go in the last loop, after every load of what they may overwrite.
        needed = walk(root for stage in stepped for root in (stage.expr, *stage.lookups))
        if stepped and (not rounds or not set(needed).isdisjoint(rounds[-1])):
            rounds.append([])
        for reductions in rounds:
            self._step_through(reductions, stepped if reductions is rounds[-1] else [])
        self._store([stage for stage in self._kernel.stages if stage not in stepped])
        return self._body.lines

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
        totals = {
            node: self._start(node, [*self.indexer.spanned(node.axes), loop]) for node in reductions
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
                    self._update_softmax_sum(totals[online[node]], total, value, node.dtype)
                body.add(f"{total} = {self._combine(node, total, value)}")
            self._store(stores)

        for node in plain:
            body.names[node] = body.assign(self._collapse(node, totals[node], loop))
            if node in online:
                distance = body.assign(f"{totals[node]} - {body.names[node]}")
                scale = primitive(apply("quick_exp", node), [distance])
                rescaled = body.assign(f"{totals[online[node]]} * {scale}")
                body.names[online[node]] = body.assign(self._collapse(online[node], rescaled, loop))

    def _start(self, node: Node, dims: list[Dim]) -> str:
        dtype = _accumulator_type(node.dtype)
        start = constant(dtype.convert(identity(node.detail.combine, node.dtype).detail), dtype)
        shape = self.indexer.shape(dims)
        return self._body.assign(f"tl.broadcast_to({start}, {shape})" if shape else start, "total")

    def _update_softmax_sum(self, total: str, top: str, value: str, dtype: DType) -> None:
        """Keep each lane's sum relative to its own maximum so far, with one exponential a step."""
        gap = self._body.assign(f"tl.where({value} == {top}, 0.0, -tl.abs({value} - {top}))")
        ratio = self._body.assign(primitive(apply("quick_exp", identity("add", dtype)), [gap]))
        self._body.add(
            f"{total} = tl.where({value} > {top}, tl.fma({total}, {ratio}, 1.0), {total} + {ratio})"
        )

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
                value, at, mask = node.detail
                dims = indexer.spanned(node.axes)
                address = (
                    f"{self._arguments.buffer(value, node.dtype)} + ({indexer.address(at, dims)})"
                )
                inside = indexer.conditions(dims, mask)
                text = f"tl.load({address}{f', {inside}' * bool(inside)})"
                return f"{text} != 0" if node.dtype is BOOL else text
            case "check":
                return self._check(node)
            case "reduce":
                (dim,) = indexer.spanned(node.detail.axes)
                return self._collapse(node, self._contribution(node, dim), dim)
            case "scan":
                return self._scan(node, *indexer.spanned(node.detail.axes))
        paired = any(dim.block > 1 for dim in indexer.spanned(node.axes))
        return primitive(node, [self._name(arg) for arg in node.args], paired)

    def _check(self, node: Node) -> str:
        """Fail as eager does, by an assertion. Other threads run on, so the index is mended."""
        position, (size, mask) = self._name(node.args[0]), node.detail
        valid = self._body.assign(f"({position} >= 0) & ({position} < {self.indexer.index(size)})")
        inside = self.indexer.conditions(self.indexer.spanned(node.axes), mask)
        excused = f" | ~({inside})" if inside else ""
        self._body.add(f'tl.device_assert({valid}{excused}, "index out of bounds")')
        return f"tl.where({valid}, {position}, 0)"

    def _store(self, stages: list[Stage]) -> None:
        self._compute([root for stage in stages for root in (*stage.lookups, stage.expr)])
        home = self._arguments.home
        read = {home(node.detail.value) for node in self._kernel.loads}
        if any(home(stage.value) in read for stage in stages):
            # The thread that stores an element need not be the one that loads it.
            self._body.add("tl.debug_barrier()")
        for stage in stages:
            dims = self.indexer.spanned(stage.axes)
            buffer = self._arguments.buffer(stage.value, stage.expr.dtype)
            value = self._name(stage.expr) + ".to(tl.int8)" * (stage.expr.dtype is BOOL)
            inside = self.indexer.conditions(dims)
            address = f"{buffer} + ({self.indexer.address(stage.at, dims)})"
            self._body.add(f"tl.store({address}, {value}{f', {inside}' * bool(inside)})")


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
