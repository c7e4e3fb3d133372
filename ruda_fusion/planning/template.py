"""Give each kernel its arguments, and the plan its numbers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Value
from ruda_fusion.planning.buffers import assign_buffers
from ruda_fusion.symbolic import Guards, Int
from ruda_fusion.trace.plan import BufferView, Code, KernelStep, LibraryStep, Template
from ruda_fusion.trace.trace import Trace


class Built(NamedTuple):
    """A kernel with its code, and what the code takes."""

    kernel: Kernel
    code: Code
    values: Sequence[Value]
    numbers: Sequence[Int]
    scalars: Sequence[tuple[int, bool]]
    grid: Int
    moved_bytes: int


def make_template(
    trace: Trace,
    graph: Graph,
    kernels: Sequence[Built],
    rematerialized: frozenset[int],
    guards: Guards,
    pattern: Sequence[Int],
) -> Template:
    table: dict[Int, int] = {}

    def number(size: Int) -> int:
        return table.setdefault(size, len(table))

    generated = iter(kernels)
    steps = [kernel.call or next(generated) for kernel in graph.kernels]
    touched = [
        step.values
        if isinstance(step, Built)
        else list(map(graph.backing_buffer, step.read + step.written))
        for step in steps
    ]
    buffers, sizes, donations = assign_buffers(trace, graph, touched)

    def homes(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(buffers[graph.backing_buffer(value)] for value in values))

    traffic = [entry.op.traffic for entry in trace.entries]

    def launch(built: Built) -> KernelStep:
        return KernelStep(
            built.code,
            tuple(buffers[value] for value in built.values),
            tuple(map(number, built.numbers)),
            tuple(built.scalars),
            number(built.grid),
            tuple(sorted(built.kernel.source_ops)),
            homes(load.detail.value for load in built.kernel.loads),
            homes(stage.value for stage in built.kernel.stages),
            built.kernel.boundary,
            built.moved_bytes / max(1, sum(traffic[at] for at in built.kernel.source_ops)),
        )

    def place(view: View) -> BufferView:
        shape, strides = tuple(map(number, view.shape)), tuple(map(number, view.strides))
        dtype = getattr(torch, view.dtype.name)
        return BufferView(
            buffers[graph.backing_buffer(view.value)], dtype, shape, strides, number(view.offset)
        )

    last_use = {buffers[value]: at for at, values in enumerate(touched) for value in values}
    scratch = {buffer for buffer in last_use if buffer >= len(trace.states)}
    launches: list[KernelStep] = []
    calls: list[LibraryStep] = []
    intact = True
    for at, step in enumerate(steps):
        if isinstance(step, Built):
            launches.append(launch(step))
            intact &= graph.inputs.keys().isdisjoint(launches[-1].written)
            continue
        frees = tuple(buffer for buffer in scratch if last_use[buffer] < at)
        scratch.difference_update(frees)
        # An opaque op may draw random numbers, or write.
        intact &= not trace.entries[step.origin].op.opaque
        places = tuple(map(place, step.operands)), tuple(map(place, step.results))
        written = homes(step.written)
        calls.append(
            LibraryStep(step.signature, *places, len(launches), frees, intact, step.origin, written)
        )

    allocations = tuple((buffer, number(size)) for buffer, size in sizes.items())
    used = frozenset().union(*(kernel.source_ops for kernel in graph.kernels))
    unused = frozenset(range(len(trace.entries))) - used
    evaluate = guards.evaluator(pattern, list(table))
    return Template(
        evaluate,
        allocations,
        tuple(launches),
        rematerialized,
        unused,
        donations=donations,
        calls=tuple(calls),
    )
