"""A kernel as LLVM IR: plain loops over each tile, which LLVM turns into vector code."""

from collections.abc import Iterator, Sequence

from ruda_fusion.codegen.backend import KernelArguments, Source
from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import (
    INDEPENDENT,
    NO_TAIL,
    ROLLED,
    Function,
    side_by_side,
    width,
)
from ruda_fusion.codegen.llvm.matmul import multiply
from ruda_fusion.codegen.llvm.pieces import SHORT_LOOP, Piece
from ruda_fusion.codegen.llvm.schedule import Schedule, schedule
from ruda_fusion.codegen.llvm.sweep import Sweep
from ruda_fusion.codegen.llvm.transposes import copy_turned, square_for
from ruda_fusion.codegen.llvm.values import Array, Values
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import PRIMITIVES, Node, identity
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Var, affine, floordiv, hint

# A thread takes its tiles in this many turns, so that a slow one holds up no other for long.
TURNS = 8
# With fewer, a thread is done before it has woken.
ELEMENTS_PER_THREAD = 2**14
# A long chain of arithmetic waits on itself, unless several vectors go through it side by side.
MAX_VECTORS, VECTOR_BYTES = 4, 32
# Fewer do if that would be much to compile, or leave more than this share of a row to its tail.
MAX_OPERATIONS, LONGEST_TAIL = 400, 1 / 16


def emit(name: str, kernel: Kernel, arguments: KernelArguments, target: Target) -> Source:
    code = Function()
    _Emitter(schedule(kernel, target, arguments.backing_buffer), arguments, code).write()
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


class _Emitter:
    def __init__(self, plan: Schedule, arguments: KernelArguments, code: Function) -> None:
        self._axes, self._blocks, self._sweeps = plan
        self._code, self._values = code, Values(code, arguments, plan.blocks)

    def write(self) -> None:
        code = self._code
        tiles = self._values.count_tiles(self._axes)
        turns = code.assign(f"mul i64 %threads, {TURNS}")
        step = code.assign(f"add i64 {code.assign(f'udiv i64 {tiles}, {turns}')}, 1", "step")
        with code.repeating():
            first = code.assign(f"atomicrmw add ptr %next, i64 {step} monotonic", "first")
            code.leave_if(code.assign(f"icmp sge i64 {first}, {tiles}"))
            with code.loop("tile", first, code.end(first, step, tiles)) as tile:
                self._values.enter_tile(self._axes, tile)
                for sweep in self._sweeps:
                    self._values.finished |= self._run(sweep)

    def _run(self, sweep: Sweep) -> dict[Node, Array]:
        """Returns what it leaves on the stack."""
        values = self._values
        if sweep.product:
            return multiply(self._code, values, sweep.product, self._hold)
        results = {
            node: values.array(node, [axis for axis in sweep.axes if axis in node.axes])
            for node in (*sweep.reductions, *sweep.held)
        }
        self._sweep(sweep, results)
        return results

    def _hold(self, node: Node, array: Array) -> None:
        self._sweep(Sweep(list(array.steps), held=[node], is_compact=True), {node: array})

    def _sweep(self, sweep: Sweep, results: dict[Node, Array]) -> None:
        code, values = self._code, self._values
        only_holds = not sweep.reductions and len(sweep.held) == 1
        if only_holds and (square := square_for(sweep.held[0], sweep.axes, self._blocks)):
            others = [axis for axis in sweep.axes if axis not in (square.read, square.written)]
            for _ in self._loops(others, {}, [], ROLLED):
                copy_turned(code, values, sweep.held[0], results[sweep.held[0]], square)
            return
        nodes, pieces = sweep.nodes(values.finished), sweep.pieces(values.finished)
        values.carries = {
            node: values.array(node, [axis for axis in sweep.axes if axis not in node.detail.axes])
            for node in nodes
            if node.op == "scan"
        }
        totals = {node: results[node] for node in sweep.reductions}
        for node, array in (totals | values.carries).items():
            for _ in self._loops(list(array.steps), {}, []):
                start = values.value(identity(node.detail.combine, node.dtype))
                values.put(node.dtype, start, values.place(array))

        outer, inner = sweep.axes[:-1], sweep.axes[-1:]
        hoisted = walk(sweep.roots, values.finished.__contains__)
        # Copies of a vector loop would only take longer to compile.
        is_long = sweep.is_compact or any(hint(axis.size) > SHORT_LOOP for axis in inner)
        for _ in self._loops(outer, pieces, hoisted, *[ROLLED] * is_long):
            values.hoist(hoisted)
            # A total along the inner loop stays in a register, which lets that become vectors.
            along = {node: a for node, a in totals.items() if not set(inner) & set(a.steps)}
            registers = {node: code.variable(array.kind) for node, array in along.items()}
            for node, register in registers.items():
                values.put(node.dtype, values.get(node.dtype, values.place(totals[node])), register)
            for _ in self._loops(inner, pieces, [], *self._vector_hints(sweep, nodes)):
                for root in sweep.roots:
                    values.value(root)
                for node, array in totals.items():
                    values.accumulate(node, registers.get(node) or values.place(array))
                for node in sweep.held:
                    values.put(node.dtype, values.value(node), values.place(results[node]))
                for stage in sweep.stages:
                    values.store(stage)
            for node, register in registers.items():
                values.put(node.dtype, values.get(node.dtype, register), values.place(totals[node]))

    def _length(self, axis: Var) -> int:
        return min(self._blocks.get(axis, 2**62), hint(axis.size))

    def _vector_hints(self, sweep: Sweep, nodes: list[Node]) -> list[str]:
        scanned = {axis for node in nodes if node.op == "scan" for axis in node.detail.axes}
        if not sweep.axes or sweep.axes[-1] in scanned or any(s.lookups for s in sweep.stages):
            return []
        if sweep.is_compact:
            return [INDEPENDENT, side_by_side(1), NO_TAIL, width(toolchain.vector_bytes() // 4)]
        inner = sweep.axes[-1]
        varying = [node for node in nodes if inner in node.axes]
        widest = max((node.dtype.itemsize for node in varying if node.op != "index"), default=4)
        vectors, step = MAX_VECTORS, VECTOR_BYTES // min(widest, 4)
        # Totals of columns do not wait on one another, and what rows share is computed seldom.
        if not sweep.stages and all(inner in node.axes for node in sweep.reductions):
            vectors = 1
        weight = sum(PRIMITIVES.get(node.op, 1) for node in varying)
        while vectors > 1 and (
            vectors * weight > MAX_OPERATIONS
            or self._length(inner) % (vectors * step) > self._length(inner) * LONGEST_TAIL
        ):
            vectors //= 2
        # Beside totals in fp64, LLVM would fill only half of each vector of fp32.
        lanes = toolchain.vector_bytes() // 4
        loads = (node for node in varying if node.op == "load")
        streams = all(x.dtype.itemsize <= 4 and affine(x.detail.at).get(inner) == 1 for x in loads)
        if sweep.reductions and streams and self._length(inner) >= MAX_VECTORS * lanes:
            return [INDEPENDENT, side_by_side(vectors), width(lanes)]
        return [INDEPENDENT, side_by_side(vectors)]

    def _loops(
        self, axes: Sequence[Var], pieces: dict[Var, list[Piece]], hoisted: list[Node], *hints: str
    ) -> Iterator[None]:
        """Yields inside a nest of loops, once for each copy of its body."""
        if not axes:
            yield
            return
        self._values.hoist(hoisted)
        axis = axes[0]
        rolled = [ROLLED] * (hint(axis.size) > SHORT_LOOP)
        for start, stop in self._ranges(axis, pieces.get(axis)):
            with self._code.loop(axis.name, start, stop, *hints, *rolled) as counter:
                self._code.names[axis] = counter
                yield from self._loops(axes[1:], pieces, hoisted, *hints)

    def _ranges(self, axis: Var, pieces: list[Piece] | None) -> Iterator[tuple[str, str]]:
        code, values = self._code, self._values
        first, last = values.ranges[axis]
        if pieces is None:
            yield first, last
            return
        for piece in pieces:
            start = code.call("llvm.smax.i64", "i64", first, values.index(piece.start))
            stop = code.call("llvm.smin.i64", "i64", last, values.index(piece.stop))
            with code.when(code.assign(f"icmp slt i64 {start}, {stop}")):
                values.assume(piece.facts)
                yield start, stop
