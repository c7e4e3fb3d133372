"""Horizontal fusion on a GPU: let small kernels that are independent share a launch.

    before:  kernel i < 5: x[i] = -a[i];  kernel i < 7: y[i] = -b[i]
    after:   in one launch:  kernel i < 5: x[i] = -a[i];  kernel i < 7: y[i] = -b[i]

Each part keeps its own loops and tile. A kernel is small if its memory traffic costs no more than a
launch. No kernel moves past a library call.
"""

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.analysis.memory import MemoryAccess, accesses_of

# The nodes in one launch. Each part is code of its own to compile.
MAX_NODES = 400
# The same for matmuls of one row. They unpack their weights, and every layer has the same ones.
MAX_MATMUL_NODES = 1000
# The buffers of one launch. Each is an argument.
MAX_VALUES = 64
# The launches that a kernel may move past. More would only slow down the compiling of long traces.
MAX_LOOKBACK = 32


def bundle_small_kernels(graph: Graph, target: Target) -> Graph:
    if not target.is_gpu:
        return graph
    launches: list[_Launch] = []
    for kernel in graph.kernels:
        new = _Launch(kernel, graph, target)
        partner = None
        # A small kernel joins the earliest launch with room that its dependences let it reach.
        for launch in reversed(launches[-MAX_LOOKBACK:]) if new.is_small else ():
            if new.must_follow(launch):
                break
            partner = launch if launch.has_room_for(new) else partner
        if partner:
            partner.add(new)
        else:
            launches.append(new)
    return graph.with_kernels(Kernel.of_parts(launch.parts) for launch in launches)


class _Launch:
    """The kernels that share one launch so far, and the memory that they access."""

    def __init__(self, kernel: Kernel, graph: Graph, target: Target) -> None:
        self.parts = list(kernel.parts or [kernel])
        self._max_values = min(MAX_VALUES, target.max_buffers)
        self.is_call = kernel.call is not None
        self.is_small = moved_bytes(kernel) * target.byte_cost <= target.launch_cost
        self.is_small &= not (self.is_call or kernel.has_dots)
        self.by_buffer: dict[Value, list[MemoryAccess]] = {}
        for access in accesses_of(kernel.stages):
            self.by_buffer.setdefault(graph.backing_buffer(access.value), []).append(access)

    def must_follow(self, other: "_Launch") -> bool:
        return other.is_call or any(
            (a.is_store or b.is_store) and not a.avoids(b)
            for buffer in self.by_buffer.keys() & other.by_buffer.keys()
            for a in self.by_buffer[buffer]
            for b in other.by_buffer[buffer]
        )

    def has_room_for(self, other: "_Launch") -> bool:
        nodes = sum(len(part.nodes) for part in self.parts + other.parts)
        values = len(self.by_buffer | other.by_buffer)
        are_matmuls = all(part.has_matmuls for part in self.parts + other.parts)
        is_short = nodes <= (MAX_MATMUL_NODES if are_matmuls else MAX_NODES)
        return self.is_small and is_short and values <= self._max_values

    def add(self, other: "_Launch") -> None:
        self.parts += other.parts
        for buffer, accesses in other.by_buffer.items():
            self.by_buffer.setdefault(buffer, []).extend(accesses)
