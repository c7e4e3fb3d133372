"""Turn a graph's kernels and library calls into steps, with their buffers and numbers."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Value
from ruda_fusion.planning.buffers import assign_buffers
from ruda_fusion.symbolic import Int
from ruda_fusion.symbolic.fitting import Pattern
from ruda_fusion.trace.plan import (
    Allocation,
    BufferView,
    Code,
    KernelStep,
    LibraryStep,
    Step,
    Template,
)
from ruda_fusion.trace.trace import Trace


class BuiltKernel(NamedTuple):
    """A kernel with its code, and the arguments that the code takes."""

    kernel: Kernel
    code: Code
    values: Sequence[Value]
    numbers: Sequence[Int]
    scalars: Sequence[tuple[int, int]]
    grid: Int
    moved_bytes: int


def make_template(
    trace: Trace,
    graph: Graph,
    kernels: Sequence[BuiltKernel],
    rematerialized: frozenset[int],
    pattern: Pattern,
) -> Template:
    """`pattern` has the expression that stood for each of the trace's numbers in the graph."""
    numbers: list[Int] = []

    @functools.cache
    def number(size: Int) -> int:
        numbers.append(size)
        return len(numbers) - 1

    generated = iter(kernels)
    parts = [kernel.call or next(generated) for kernel in graph.kernels]
    touched = [
        part.values
        if isinstance(part, BuiltKernel)
        else list(map(graph.backing_buffer, part.read + part.written))
        for part in parts
    ]
    buffers, sizes, donations = assign_buffers(trace, graph, touched)
    traffic = [entry.op.traffic for entry in trace.entries]

    def buffers_of(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(buffers[graph.backing_buffer(value)] for value in values))

    def kernel_step(built: BuiltKernel) -> KernelStep:
        read = [load.detail.value for load in built.kernel.loads]
        read += (stage.value for stage in built.kernel.stages if stage.combine)
        return KernelStep(
            built.code,
            tuple(buffers[value] for value in built.values),
            tuple(map(number, built.numbers)),
            tuple(built.scalars),
            number(built.grid),
            tuple(sorted(built.kernel.source_ops)),
            buffers_of(read),
            buffers_of(stage.value for stage in built.kernel.stages),
            built.kernel.boundary,
            built.moved_bytes / max(1, sum(traffic[at] for at in built.kernel.source_ops)),
        )

    def buffer_view(view: View) -> BufferView:
        shape, strides = tuple(map(number, view.shape)), tuple(map(number, view.strides))
        buffer, dtype = buffers[graph.backing_buffer(view.value)], getattr(torch, view.dtype.name)
        return BufferView(buffer, dtype, shape, strides, number(view.offset))

    last_use = {buffers[value]: at for at, values in enumerate(touched) for value in values}
    dead_after = defaultdict[int, list[int]](list)
    for buffer, at in last_use.items():
        if buffer >= len(trace.states):
            dead_after[at].append(buffer)
    steps: list[Step] = []
    inputs_are_intact = True
    for at, part in enumerate(parts):
        frees = tuple(dead_after[at - 1])
        if isinstance(part, BuiltKernel):
            steps.append(kernel_step(part)._replace(frees=frees, restartable=inputs_are_intact))
            inputs_are_intact &= graph.inputs.keys().isdisjoint(steps[-1].written)
            continue
        # An opaque op may draw random numbers, or write.
        inputs_are_intact &= not trace.entries[part.origin].op.opaque
        views = tuple(map(buffer_view, part.operands)), tuple(map(buffer_view, part.results))
        written = buffers_of(part.written)
        step = LibraryStep(part.signature, *views, part.origin, written, frees, inputs_are_intact)
        steps.append(step._replace(first_size=len(numbers), first_scalar=part.first_scalar))
        numbers += part.sizes

    allocations = tuple(Allocation(buffer, number(size)) for buffer, size in sizes.items())
    used = frozenset().union(*(kernel.source_ops for kernel in graph.kernels))
    return Template(
        pattern.evaluator(numbers),
        max([len(trace.states), *(buffer + 1 for buffer in buffers.values())]),
        tuple(steps),
        allocations,
        donations,
        rematerialized,
        unused=frozenset(range(len(trace.entries))) - used,
    )
