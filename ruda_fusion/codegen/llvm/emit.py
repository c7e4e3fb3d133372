"""Writes a kernel as LLVM IR.

The code is plain scalar loops over each tile. The innermost loop is marked as independent, and
vectorization and loop tails are left to LLVM.

Every thread calls the same function, and takes tiles from a shared atomic counter until none are
left. The threads are PyTorch's own where it uses GNU's OpenMP interface, and else new ones.
 A reduction never spans two tiles, so no order of summation depends on the
number of threads.
"""

from collections.abc import Container, Iterator, Sequence

from ruda_fusion.codegen.backend import KernelArguments, Source
from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import (
    INDEPENDENT,
    MASKED_TAIL,
    NO_UNROLL,
    FunctionBuilder,
    interleave,
    vector_width,
)
from ruda_fusion.codegen.llvm.inner_products import emit_inner_product
from ruda_fusion.codegen.llvm.matmul import emit_matmul
from ruda_fusion.codegen.llvm.pieces import MAX_UNROLLED_LENGTH, Piece
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.codegen.llvm.scatters import can_vectorize, is_serial
from ruda_fusion.codegen.llvm.schedule import Schedule, schedule
from ruda_fusion.codegen.llvm.sweep import Sweep
from ruda_fusion.codegen.llvm.transposes import copy_transposed, square_for
from ruda_fusion.codegen.llvm.values import ScratchArray, ValueEmitter
from ruda_fusion.ir.graph import Kernel, extent
from ruda_fusion.ir.node import PRIMITIVES, Node, identity
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Var, affine, floordiv, hint

# A thread takes its tiles in about this many chunks, so that a slow thread delays the end little.
CHUNKS_PER_THREAD = 8
# Waking a thread takes longer than computing fewer elements than this.
MIN_ELEMENTS_PER_THREAD = 2**14
# A long chain of arithmetic is bound by latency, unless up to this many vectors are interleaved.
MAX_INTERLEAVE = 4
# Fewer are interleaved if the loop's body would cost more than this, and so be slow to compile.
MAX_INTERLEAVED_COST = 400
# Fewer are also interleaved if more than this fraction of a row would be left to the loop's tail.
MAX_TAIL_FRACTION = 1 / 16
# The size of a vector, for estimating that tail.
NOMINAL_VECTOR_BYTES = 32


def emit(name: str, kernel: Kernel, arguments: KernelArguments, target: Target) -> Source:
    """Return the kernel's source. Its grid is the number of threads that can be of use.

    The function takes a pointer to a record of 8-byte fields: the kernel's parameters, the shared
    counter and the number of threads. The options are the parameters' `struct` format.
    """
    code = FunctionBuilder()
    _KernelEmitter(schedule(kernel, target, arguments.backing_buffer), arguments, code).write()
    fields = [
        *((text, "P") for text in arguments.buffers.values()),
        *((text, "q") for text in arguments.numbers.values()),
        *((text, "d" if node.dtype.is_float else "q") for node, text in arguments.scalars.items()),
    ]
    entry = [f"  %next = getelementptr i64, ptr %record, i64 {len(fields)}"]
    for at, (text, letter) in [*enumerate(fields), (len(fields) + 1, ("threads", "q"))]:
        kind = {"P": "ptr", "q": "i64", "d": "double"}[letter]
        entry.append(f"  %{text}.at = getelementptr i64, ptr %record, i64 {at}")
        entry.append(f"  %{text} = load {kind}, ptr %{text}.at")
    threads = 1 if is_serial(kernel) else floordiv(extent(kernel.axes), MIN_ELEMENTS_PER_THREAD)
    layout = "".join(letter for _, letter in fields)
    return Source(name, code.text(name, entry), arguments, threads, layout)


class _KernelEmitter:
    """Writes the loop over a kernel's tiles, and each sweep inside it."""

    def __init__(
        self, cpu_schedule: Schedule, arguments: KernelArguments, code: FunctionBuilder
    ) -> None:
        self._axes, self._blocks, self._sweeps = cpu_schedule
        self._code, self._values = code, ValueEmitter(code, arguments, cpu_schedule.blocks)

    def write(self) -> None:
        code = self._code
        tiles = self._values.count_tiles(self._axes)
        chunks = code.assign(f"mul i64 %threads, {CHUNKS_PER_THREAD}")
        step = code.assign(f"add i64 {code.assign(f'udiv i64 {tiles}, {chunks}')}, 1", "step")
        with code.repeating():
            first = code.assign(f"atomicrmw add ptr %next, i64 {step} monotonic", "first")
            code.leave_if(code.assign(f"icmp sge i64 {first}, {tiles}"))
            with code.loop("tile", first, code.range_end(first, step, tiles)) as tile:
                self._values.enter_tile(self._axes, tile)
                for sweep in self._sweeps:
                    self._values.finished |= self._write_sweep(sweep)

    def _write_sweep(self, sweep: Sweep) -> dict[Node, ScratchArray]:
        """Write a sweep, and return the scratch arrays that it leaves."""
        values = self._values
        if sweep.matmul:
            return emit_matmul(self._code, values, sweep.matmul, self._hold)
        results = {
            node: values.array(node, [axis for axis in sweep.axes if axis in node.axes])
            for node in (*sweep.reductions, *sweep.held)
        }
        if sweep.has_inner_products:
            for node, totals in results.items():
                emit_inner_product(self._code, values, node, totals)
        else:
            self._write_nest(sweep, results)
        return results

    def _hold(self, node: Node, array: ScratchArray) -> None:
        """Write a sweep that only computes one node into an array."""
        self._write_nest(Sweep(list(array.steps), held=[node], is_compact=True), {node: array})

    def _write_nest(self, sweep: Sweep, results: dict[Node, ScratchArray]) -> None:
        """Write the loop nest of a sweep that is not a matmul."""
        code, values = self._code, self._values
        only_holds = not sweep.reductions and len(sweep.held) == 1
        if only_holds and (square := square_for(sweep.held[0], sweep.axes, self._blocks)):
            others = [axis for axis in sweep.axes if axis not in (square.read, square.written)]
            for _ in self._loops(others, {}, [], NO_UNROLL):
                copy_transposed(code, values, sweep.held[0], results[sweep.held[0]], square)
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
        # Unrolling around a vectorized loop would only take longer to compile.
        is_long = sweep.is_compact or any(hint(axis.size) > MAX_UNROLLED_LENGTH for axis in inner)
        outer_hints = [NO_UNROLL] if is_long else []
        for _ in self._loops(outer, pieces, hoisted, *outer_hints):
            values.hoist(hoisted)
            # A total over the inner loop stays in a register, so that the loop can be vectorized.
            along = {node: a for node, a in totals.items() if not set(inner) & set(a.steps)}
            registers = {node: code.alloca(array.kind) for node, array in along.items()}
            for node, register in registers.items():
                values.put(node.dtype, values.get(node.dtype, values.place(totals[node])), register)
            for _ in self._loops(inner, pieces, [], *self._vector_hints(sweep, nodes, pieces)):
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
        """Return the likely length of an axis within one tile."""
        return min(self._blocks.get(axis, 2**62), hint(axis.size))

    def _vector_hints(self, sweep: Sweep, nodes: list[Node], cut: Container[Var]) -> list[str]:
        """Return the hints for the innermost loop. A scan or a scatter along it gets none."""
        scanned = {axis for node in nodes if node.op == "scan" for axis in node.detail.axes}
        if not sweep.axes or sweep.axes[-1] in scanned:
            return []
        if not can_vectorize(sweep.axes[-1], sweep.stages):
            return []
        # LLVM would print a remark if it were given a width for a loop that it cannot vectorize.
        if any(is_scalar_call(node) for node in nodes if sweep.axes[-1] in node.axes):
            return [INDEPENDENT]
        lanes = toolchain.vector_bytes() // 4
        if sweep.is_compact:
            return [INDEPENDENT, interleave(1), MASKED_TAIL, vector_width(lanes)]
        inner = sweep.axes[-1]
        varying = [node for node in nodes if inner in node.axes]
        widest = max((node.dtype.itemsize for node in varying if node.op != "index"), default=4)
        vectors, step = MAX_INTERLEAVE, NOMINAL_VECTOR_BYTES // min(widest, 4)
        # Interleaving gains nothing for column totals, which do not depend on one another, nor
        # for values that rows share, which are seldom computed.
        if not sweep.stages and all(inner in node.axes for node in sweep.reductions):
            vectors = 1
        weight = sum(PRIMITIVES.get(node.op, 1) for node in varying)
        while vectors > 1 and (
            vectors * weight > MAX_INTERLEAVED_COST
            or self._length(inner) % (vectors * step) > self._length(inner) * MAX_TAIL_FRACTION
        ):
            vectors //= 2
        # With totals in fp64, LLVM would choose a width that fills only half of an fp32 vector.
        loads = (node for node in varying if node.op == "load")
        streams = all(x.dtype.itemsize <= 4 and affine(x.detail.at).get(inner) == 1 for x in loads)
        # A piece of a loop may be too short or too plain to be vectorized.
        is_long = inner not in cut and self._length(inner) >= MAX_INTERLEAVE * lanes
        if sweep.reductions and streams and is_long:
            return [INDEPENDENT, interleave(vectors), vector_width(lanes)]
        return [INDEPENDENT, interleave(vectors)]

    def _loops(
        self, axes: Sequence[Var], pieces: dict[Var, list[Piece]], hoisted: list[Node], *hints: str
    ) -> Iterator[None]:
        """Open a nest of loops, and yield inside it once for each copy of its body."""
        if not axes:
            yield
            return
        self._values.hoist(hoisted)
        axis = axes[0]
        rolled = [NO_UNROLL] if hint(axis.size) > MAX_UNROLLED_LENGTH else []
        for start, stop in self._ranges(axis, pieces.get(axis)):
            with self._code.loop(axis.name, start, stop, *hints, *rolled) as counter:
                self._code.names[axis] = counter
                yield from self._loops(axes[1:], pieces, hoisted, *hints)

    def _ranges(self, axis: Var, pieces: list[Piece] | None) -> Iterator[tuple[str, str]]:
        """Yield the start and stop of each piece of a loop, with the piece's facts in scope."""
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
