"""Let small kernels that need nothing of each other share a launch."""

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.analysis.memory import MemoryAccess, accesses_of

# Each part is code of its own to compile, and each of its tensors is an argument.
MAX_NODES = 400
MAX_VALUES = 64


def bundle_small_kernels(graph: Graph, target: Target) -> Graph:
    if not target.is_gpu:
        return graph
    launches: list[_Launch] = []
    for kernel in graph.kernels:
        new = _Launch(kernel, graph, target)
        partner = None
        # A kernel moves up past the launches that it need not follow, as far as it can.
        for launch in reversed(launches) if new.is_small else ():
            if new.must_follow(launch):
                break
            partner = launch if launch.has_room_for(new) else partner
        if partner:
            partner.add(new)
        else:
            launches.append(new)
    return graph.with_kernels(Kernel.of_parts(launch.parts) for launch in launches)


class _Launch:
    def __init__(self, kernel: Kernel, graph: Graph, target: Target) -> None:
        self.parts = list(kernel.parts or [kernel])
        self.is_call = kernel.call is not None
        self.is_small = moved_bytes(kernel) * target.byte_cost <= target.launch_cost
        self.is_small &= not (self.is_call or kernel.has_dots)
        self.accesses_by_buffer: dict[Value, list[MemoryAccess]] = {}
        for access in accesses_of(kernel.stages):
            self.accesses_by_buffer.setdefault(graph.backing_buffer(access.value), []).append(
                access
            )

    def must_follow(self, other: "_Launch") -> bool:
        return other.is_call or any(
            (a.is_store or b.is_store) and not a.avoids(b)
            for buffer in self.accesses_by_buffer.keys() & other.accesses_by_buffer.keys()
            for a in self.accesses_by_buffer[buffer]
            for b in other.accesses_by_buffer[buffer]
        )

    def has_room_for(self, other: "_Launch") -> bool:
        nodes = sum(len(part.nodes) for part in self.parts + other.parts)
        values = len(self.accesses_by_buffer | other.accesses_by_buffer)
        return self.is_small and nodes <= MAX_NODES and values <= MAX_VALUES

    def add(self, other: "_Launch") -> None:
        self.parts += other.parts
        for buffer, accesses in other.accesses_by_buffer.items():
            self.accesses_by_buffer.setdefault(buffer, []).extend(accesses)
