"""Give each value a buffer, and each kernel its arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.program.plan import Code, Launch, Template
from ruda_fusion.program.trace import State, Trace
from ruda_fusion.symbolic import Guards, Int


class Built(NamedTuple):
    """A kernel with its code, and what the code takes."""

    kernel: Kernel
    code: Code
    values: Sequence[Value]
    numbers: Sequence[Int]
    scalars: Sequence[tuple[int, bool]]
    grid: Int


def make_template(
    trace: Trace,
    graph: Graph,
    kernels: Sequence[Built],
    carried: frozenset[int],
    guards: Guards,
    pattern: Sequence[Int],
) -> Template:
    table: dict[Int, int] = {}

    def number(size: Int) -> int:
        return table.setdefault(size, len(table))

    buffers, sizes = _assign_buffers(trace, graph, kernels)
    launches = tuple(
        Launch(
            built.code,
            tuple(buffers[value] for value in built.values),
            tuple(map(number, built.numbers)),
            tuple(built.scalars),
            number(built.grid),
            tuple(sorted(built.kernel.origins)),
            tuple(dict.fromkeys(buffers[graph.home(s.value)] for s in built.kernel.stages)),
            built.kernel.boundary,
        )
        for built in kernels
    )
    allocations = tuple((buffer, number(size)) for buffer, size in sizes.items())
    used = frozenset().union(*(built.kernel.origins for built in kernels))
    unused = frozenset(range(len(trace.entries))) - used
    return Template(guards.evaluator(pattern, list(table)), allocations, launches, carried, unused)


def _assign_buffers(
    trace: Trace, graph: Graph, kernels: Sequence[Built]
) -> tuple[dict[Value, int], dict[int, Int]]:
    """Also the bytes of each buffer that must be allocated. Scratch is reused once it is dead."""
    buffers = {value: slot for slot, value in graph.inputs.items()}
    sizes: dict[int, Int] = {}
    for slot, value in graph.outputs.items():
        buffers[graph.home(value)] = slot
        if not trace.states[slot] & State.REAL:
            sizes[slot] = value.nbytes
    last_use = {value: built for built in kernels for value in built.values}
    first_scratch = next_scratch = len(trace.states)
    idle: dict[Int, list[int]] = {}
    for built in kernels:
        for value in built.values:
            if value in buffers:
                continue
            if idle.get(value.nbytes):
                buffers[value] = idle[value.nbytes].pop()
            else:
                buffers[value], sizes[next_scratch] = next_scratch, value.nbytes
                next_scratch += 1
        for value in dict.fromkeys(built.values):
            if last_use[value] is built and buffers[value] >= first_scratch:
                idle.setdefault(value.nbytes, []).append(buffers[value])
    return buffers, sizes
