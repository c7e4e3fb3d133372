"""A kernel as LLVM IR: plain loops over each tile, which LLVM turns into vector code."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ruda_fusion.codegen.backend import Arguments, Source
from ruda_fusion.codegen.llvm import schedule
from ruda_fusion.codegen.llvm.function import Function
from ruda_fusion.codegen.llvm.primitives import (
    constant,
    convert,
    expansion,
    primitive,
    stored_name,
    type_name,
)
from ruda_fusion.codegen.llvm.schedule import Sweep
from ruda_fusion.ir.dtypes import BOOL, FLOAT64, INT8, INT64, DType
from ruda_fusion.ir.graph import Kernel, Stage, extent
from ruda_fusion.ir.node import Node, Value, identity, index, where
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import FloorDiv, Int, Lookup, Mask, Var, floordiv, linear, product

# A thread takes its tiles in this many turns, so that a slow one holds up no other for long.
TURNS = 8
# With fewer, a thread is done before it has woken.
ELEMENTS_PER_THREAD = 2**14


def emit(name: str, kernel: Kernel, arguments: Arguments, target: Target) -> Source:
    kernel = schedule.with_vector_reductions(kernel)
    code = Function()
    _Emitter(kernel, arguments, code, target).write()
    fields = [
        *((text, "P") for text in arguments.buffers.values()),
        *((text, "q") for text in arguments.numbers.values()),
        *((text, "d" if node.dtype.is_float else "q") for node, text in arguments.scalars.items()),
    ]
    first = [f"  %next = getelementptr i64, ptr %record, i64 {len(fields)}"]
    for at, (text, letter) in [*enumerate(fields), (len(fields) + 1, ("threads", "q"))]:
        kind = {"P": "ptr", "q": "i64", "d": "double"}[letter]
        first.append(f"  %{text}.at = getelementptr i64, ptr %record, i64 {at}")
        first.append(f"  %{text} = load {kind}, ptr %{text}.at")
    # Where two elements go to one place, eager keeps the later.
    in_order = any(stage.lookups for stage in kernel.stages)
    threads = 1 if in_order else floordiv(extent(kernel.axes), ELEMENTS_PER_THREAD)
    layout = "".join(letter for _, letter in fields)
    return Source(name, code.text(name, first), arguments, threads, layout)


class _Array(NamedTuple):
    """Values on the stack, for each point of these axes in a tile."""

    address: str
    axes: list[Var]
    kind: str


class _Emitter:
    def __init__(
        self, kernel: Kernel, arguments: Arguments, code: Function, target: Target
    ) -> None:
        self._kernel, self._arguments, self._code = kernel, arguments, code
        self._blocks = schedule.blocks(kernel, target)
        self._sweeps = schedule.sweeps(kernel, self._blocks, target)
        self._ranges: dict[Var, tuple[str, str]] = {}
        # What one sweep leaves for another.
        self._results = {
            node: self._array(node, [axis for axis in sweep.axes if axis in node.axes])
            for sweep in self._sweeps
            for node in (*sweep.reductions, *sweep.held)
        }
        self._finished: set[Node] = set()
        # The running totals of each sweep's scans.
        self._carries = [
            {
                node: self._array(node, [a for a in sweep.axes if a not in node.detail.axes])
                for node in walk(sweep.roots, lambda node: node.op == "reduce")
                if node.op == "scan"
            }
            for sweep in self._sweeps
        ]
        self._scans: dict[Node, _Array] = {}

    def _array(self, node: Node, axes: list[Var]) -> _Array:
        count = self._index(product(self._blocks.get(axis, axis.size) for axis in axes))
        kind = stored_name(node.dtype)
        return _Array(self._code.assign(f"alloca {kind}, i64 {count}, align 64", "row"), axes, kind)

    def write(self) -> None:
        code = self._code
        counts = {
            axis: floordiv(axis.size + self._blocks[axis] - 1, self._blocks[axis])
            for axis in reversed(self._kernel.axes)
            if self._blocks.get(axis, axis.size) != axis.size
        }
        tiles = self._index(product(counts.values()))
        turns = code.assign(f"mul i64 %threads, {TURNS}")
        step = code.assign(f"add i64 {code.assign(f'udiv i64 {tiles}, {turns}')}, 1", "step")
        with code.repeating():
            first = code.assign(f"atomicrmw add ptr %next, i64 {step} monotonic", "first")
            code.leave_if(code.assign(f"icmp sge i64 {first}, {tiles}"))
            with code.loop("tile", first, self._end(first, step, tiles)) as tile:
                for axis in self._kernel.axes:
                    self._ranges[axis] = "0", self._index(axis.size)
                for axis, count in counts.items():
                    block, blocks = str(self._blocks[axis]), self._index(count)
                    start = code.assign(
                        f"mul i64 {code.assign(f'urem i64 {tile}, {blocks}')}, {block}"
                    )
                    tile = code.assign(f"udiv i64 {tile}, {blocks}")
                    self._ranges[axis] = start, self._end(start, block, self._ranges[axis][1])
                for sweep, scans in zip(self._sweeps, self._carries, strict=True):
                    self._scans = scans
                    self._sweep(sweep)

    def _end(self, start: str, length: str, limit: str) -> str:
        stop = self._code.assign(f"add nsw i64 {start}, {length}")
        return stop if length == "1" else self._code.call("llvm.smin.i64", "i64", stop, limit)

    def _sweep(self, sweep: Sweep) -> None:
        code, totals = self._code, {node: self._results[node] for node in sweep.reductions}
        for node, array in (totals | self._scans).items():
            with contextlib.ExitStack() as loops:
                for axis in array.axes:
                    self._open(loops, axis)
                start = identity(node.detail.combine, node.dtype)
                self._put(node.dtype, self._value(start), self._place(array))

        nodes = walk(sweep.roots, self._finished.__contains__)
        scanned = {axis for node in self._scans for axis in node.detail.axes}
        scatters = any(stage.lookups for stage in sweep.stages)
        inner = sweep.axes[-1] if sweep.axes else None
        with contextlib.ExitStack() as loops:
            for axis in sweep.axes[:-1]:
                self._hoist(nodes)
                self._open(loops, axis)
            self._hoist(nodes)
            # A total along the inner loop stays in a register, which lets that become vectors.
            registers = {n: code.variable(a.kind) for n, a in totals.items() if inner not in a.axes}
            for node, register in registers.items():
                self._put(node.dtype, self._get(node.dtype, self._place(totals[node])), register)
            with contextlib.ExitStack() as innermost:
                if inner:
                    self._open(innermost, inner, not scatters and inner not in scanned)
                for root in sweep.roots:
                    self._value(root)
                for node, array in totals.items():
                    self._accumulate(node, registers.get(node) or self._place(array))
                for node in sweep.held:
                    self._put(node.dtype, self._value(node), self._place(self._results[node]))
                self._store(sweep.stages)
            for node, register in registers.items():
                self._put(node.dtype, self._get(node.dtype, register), self._place(totals[node]))
        self._finished.update(totals, sweep.held)

    def _open(self, loops: contextlib.ExitStack, axis: Var, independent: bool = False) -> None:
        counter = loops.enter_context(self._code.loop(axis.name, *self._ranges[axis], independent))
        self._code.names[axis] = counter

    def _hoist(self, nodes: list[Node]) -> None:
        """LLVM would leave loads in the loop, for fear of the stores. A scan must run each time."""
        names = self._code.names
        for node in nodes:
            ready = node in self._finished or all(source in names for source in node.inputs)
            if ready and node.op != "scan" and all(axis in names for axis in node.axes):
                self._value(node)

    def _place(self, array: _Array) -> str:
        code, at = self._code, "0"
        for axis in array.axes:
            within = code.shared(f"sub nsw i64 {code.names[axis]}, {self._ranges[axis][0]}")
            before = code.shared(
                f"mul nsw i64 {at}, {self._index(self._blocks.get(axis, axis.size))}"
            )
            at = code.shared(f"add nsw i64 {before}, {within}")
        return code.shared(f"getelementptr inbounds {array.kind}, ptr {array.address}, i64 {at}")

    def _get(self, dtype: DType, address: str) -> str:
        code = self._code
        value = code.load(stored_name(dtype), address)
        return convert(code, value, INT8, BOOL) if dtype is BOOL else value

    def _put(self, dtype: DType, value: str, address: str) -> None:
        value = convert(self._code, value, BOOL, INT8) if dtype is BOOL else value
        self._code.store(stored_name(dtype), value, address)

    def _accumulate(self, node: Node, address: str) -> str:
        code, dtype, combine = self._code, node.dtype, node.detail.combine
        kind, args = type_name(dtype), (self._get(dtype, address), self._value(node.args[0]))
        if dtype is BOOL:
            text = "or" if combine in ("add", "max") else "and"
        elif dtype.is_float:
            text = f"f{combine}" + " reassoc" * (node.op == "reduce")
        else:
            text = combine
        if text in ("max", "min"):
            total = code.call(f"llvm.{'s' if dtype.lowest else 'u'}{combine}.{kind}", kind, *args)
        else:
            total = code.assign(f"{text} {kind} {', '.join(args)}")
        self._put(dtype, total, address)
        return total

    def _store(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            dtype = stage.expr.dtype
            self._put(dtype, self._value(stage.expr), self._address(stage.value, dtype, stage.at))

    def _address(self, value: Value, dtype: DType, at: Int) -> str:
        buffer = self._arguments.buffer(value, dtype)
        return self._code.shared(
            f"getelementptr {stored_name(dtype)}, ptr %{buffer}, i64 {self._index(at)}"
        )

    def _value(self, root: Node) -> str:
        names = self._code.names
        for node in walk([root], lambda node: node in names or node in self._finished):
            if node not in names:
                names[node] = self._node(node)
        return names[root]

    def _node(self, node: Node) -> str:
        code = self._code
        if node in self._finished:
            return self._get(node.dtype, self._place(self._results[node]))
        match node.op:
            case "const":
                return constant(node.detail, node.dtype)
            case "scalar":
                passed = FLOAT64 if node.dtype.is_float else INT64
                return convert(code, f"%{self._arguments.scalar(node)}", passed, node.dtype)
            case "index":
                return self._index(node.detail)
            case "inside":
                return self._holds(node.detail)
            case "load":
                return self._load(node.dtype, *node.detail)
            case "check":
                # The recorder has looked at every index that counts.
                (position,) = node.args
                valid = (position >= 0) & (position < index(node.detail.size))
                return self._value(where(valid, position, 0))
            case "scan":
                return self._accumulate(node, self._place(self._scans[node]))
        if (simpler := expansion(node)) is not None:
            return self._value(simpler)
        return primitive(code, node, [code.names[arg] for arg in node.args])

    def _load(self, dtype: DType, value: Value, at: Int, mask: Mask) -> str:
        address = self._address(value, dtype, at)
        if not mask:
            return self._get(dtype, address)
        if dtype.itemsize >= 4:
            return self._code.load_if(self._holds(mask), stored_name(dtype), address)
        # Few processors mask narrow loads, and a branch would keep the whole loop from vectors.
        anywhere = f"select i1 {self._holds(mask)}, ptr {address}, ptr %threads.at"
        return self._get(dtype, self._code.assign(anywhere))

    def _holds(self, mask: Mask) -> str:
        tests = [self._code.shared(f"icmp sge i64 {self._index(part)}, 0") for part in mask]
        return self._folded("and i1", tests)

    def _index(self, at: Int) -> str:
        strides, offset = linear(at)
        terms = [
            self._folded(
                "mul nsw i64", [*map(self._atom, monomial), *[self._number(step)] * (step != 1)]
            )
            for monomial, step in strides.items()
        ]
        return self._folded(
            "add nsw i64", terms + [self._number(offset)] * (offset != 0 or not terms)
        )

    def _number(self, size: Int) -> str:
        return str(size) if isinstance(size, int) else f"%{self._arguments.number(size)}"

    def _atom(self, atom: Any) -> str:
        if isinstance(atom, Var | Lookup):
            return self._code.names[atom.source if isinstance(atom, Lookup) else atom]
        operands = self._index(atom.numerator), self._number(atom.denominator)
        return self._folded("udiv i64" if isinstance(atom, FloorDiv) else "urem i64", operands)

    def _folded(self, instruction: str, operands: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self._code.shared(f"{instruction} {a}, {b}"), operands)
