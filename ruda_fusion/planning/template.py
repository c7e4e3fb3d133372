"""Give each kernel its arguments, and the plan its numbers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.planning.buffers import assign_buffers
from ruda_fusion.program.plan import Code, Launch, Template
from ruda_fusion.program.trace import Trace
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

    buffers, sizes, moves = assign_buffers(trace, graph, [built.values for built in kernels])

    def homes(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(buffers[graph.home(value)] for value in values))

    launches = tuple(
        Launch(
            built.code,
            tuple(buffers[value] for value in built.values),
            tuple(map(number, built.numbers)),
            tuple(built.scalars),
            number(built.grid),
            tuple(sorted(built.kernel.origins)),
            homes(load.detail.value for load in built.kernel.loads),
            homes(stage.value for stage in built.kernel.stages),
            built.kernel.boundary,
        )
        for built in kernels
    )
    allocations = tuple((buffer, number(size)) for buffer, size in sizes.items())
    used = frozenset().union(*(built.kernel.origins for built in kernels))
    unused = frozenset(range(len(trace.entries))) - used
    evaluate = guards.evaluator(pattern, list(table))
    return Template(evaluate, allocations, launches, carried, unused, moves=moves)
