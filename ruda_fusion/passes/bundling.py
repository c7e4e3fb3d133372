"""Let small kernels that need nothing of each other share a launch."""

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.analysis.memory import Touch, touches

# Each part is code of its own to compile, and each of its tensors is an argument.
MAX_NODES = 400
MAX_VALUES = 64


def bundle_small_kernels(graph: Graph, target: Target) -> Graph:
    if not target.is_gpu:
        return graph
    launches: list[_Launch] = []
    for kernel in graph.kernels:
        new = _Launch(kernel, graph, target)
        host = None
        # A kernel moves up past the launches that it need not follow, as far as it can.
        for launch in reversed(launches) if new.is_small else ():
            if new.must_follow(launch):
                break
            host = launch if launch.has_room_for(new) else host
        if host:
            host.add(new)
        else:
            launches.append(new)
    return graph.with_kernels(Kernel.of_parts(launch.parts) for launch in launches)


class _Launch:
    def __init__(self, kernel: Kernel, graph: Graph, target: Target) -> None:
        self.parts = list(kernel.parts or [kernel])
        self.is_call = kernel.call is not None
        self.is_small = moved_bytes(kernel) * target.byte_cost <= target.launch_cost
        self.is_small &= not (self.is_call or kernel.has_dots)
        self.touched: dict[Value, list[Touch]] = {}
        for touch in touches(kernel.stages):
            self.touched.setdefault(graph.backing_buffer(touch.value), []).append(touch)

    def must_follow(self, other: "_Launch") -> bool:
        return other.is_call or any(
            (a.is_store or b.is_store) and not a.avoids(b)
            for home in self.touched.keys() & other.touched.keys()
            for a in self.touched[home]
            for b in other.touched[home]
        )

    def has_room_for(self, other: "_Launch") -> bool:
        nodes = sum(len(part.nodes) for part in self.parts + other.parts)
        values = len(self.touched | other.touched)
        return self.is_small and nodes <= MAX_NODES and values <= MAX_VALUES

    def add(self, other: "_Launch") -> None:
        self.parts += other.parts
        for home, accesses in other.touched.items():
            self.touched.setdefault(home, []).extend(accesses)
