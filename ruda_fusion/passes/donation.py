"""Buffer donation: write a result over a donatable input, in the kernel that reads it last.

    before:  y[i] = -x[i]
    after:   y[i] = -x[i], in place of x

An input is donatable if only pending ops hold it. A kernel may write over such an input if each
element is read only in the iteration that overwrites it, and by no other part of the launch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.passes.analysis.memory import MemoryAccess, accesses_of
from ruda_fusion.symbolic import matches


def overwrite_donated_inputs(graph: Graph, donatable: Sequence[int]) -> Graph:
    """The graph with results placed over the inputs in the `donatable` slots, where that is safe.

    This runs after every other pass, and changes no loop or index.
    """
    spare = [graph.inputs[slot] for slot in donatable]
    for position in range(len(graph.kernels) if spare else 0):
        outputs = set(map(graph.backing_buffer, graph.outputs.values()))
        written = dict.fromkeys(
            graph.backing_buffer(stage.value) for stage in graph.kernels[position].stages
        )
        fresh = [value for value in written if value not in graph.inputs.values()]
        # Outputs choose first.
        for value in sorted(fresh, key=lambda value: value not in outputs):
            for old in spare:
                if _can_overwrite(graph, position, old, value):
                    graph = _overwrite(graph, old, value)
                    break
    return graph


def _can_overwrite(graph: Graph, position: int, old: Value, new: Value) -> bool:
    """Whether the kernel at `position` can write `new` into the memory of `old`."""
    launch, *later = graph.kernels[position:]
    # The parts of a launch run in any order, so only one of them may access either value.
    parts = [
        part
        for part in launch.parts or (launch,)
        if _accesses_to(graph, [part], old) or _accesses_to(graph, [part], new)
    ]
    if len(parts) != 1:
        return False
    reads, writes = _accesses_to(graph, parts, old), _accesses_to(graph, parts, new)
    stages = [stage for stage in parts[0].stages if graph.backing_buffer(stage.value) is new]
    if not reads or any(read.is_store for read in reads):
        return False
    if any(stage.is_scatter or set(stage.axes) != set(parts[0].axes) for stage in stages):
        return False
    return (
        all(any(write.coincides(read) for write in writes) for read in reads)
        and not _accesses_to(graph, graph.kernels[:position], new)
        and not _accesses_to(graph, later, old)
        and not any(
            graph.backing_buffer(value) is old for k in later if k.call for value in k.call.read
        )
        and old not in map(graph.backing_buffer, graph.outputs.values())
        and matches(old.nbytes, new.nbytes)
    )


def _accesses_to(graph: Graph, kernels: Iterable[Kernel], buffer: Value) -> list[MemoryAccess]:
    stages = (stage for kernel in kernels for stage in kernel.stages)
    return [
        access for access in accesses_of(stages) if graph.backing_buffer(access.value) is buffer
    ]


def _overwrite(graph: Graph, old: Value, new: Value) -> Graph:
    def rebased(kernel: Kernel) -> Kernel:
        if all(stage.value is not new for stage in kernel.stages):
            return kernel
        stages = (replace(s, base=old) if s.value is new else s for s in kernel.stages)
        return replace(kernel, stages=tuple(stages), parts=tuple(map(rebased, kernel.parts)))

    roots = {value: old if root is new else root for value, root in graph.backing_buffers.items()}
    return replace(graph.each_kernel(rebased), backing_buffers=roots | {new: old})
