"""Check that each tensor of a graph without symbols lies within its storage."""

import math

from ruda_fusion.devices import device_for
from ruda_fusion.replay.recording.graph import EMPTY
from ruda_fusion.replay.saved.errors import expect_integer, require
from ruda_fusion.replay.saved.graph import SavedGraph

# No index that is computed from such numbers overflows 64 bits.
MAX_ELEMENTS = 2**40


def check_extents(graph: SavedGraph) -> None:
    sizes, refs = graph.sizes, dict.fromkeys([*graph.inputs, *graph.refs()])
    for number in {*sizes, *(number for ref in refs for number in ref.numbers)}:
        expect_integer(number, 0, MAX_ELEMENTS)
    for ref in refs:
        require(math.prod(filter(None, ref.layout.shape)) < MAX_ELEMENTS, "a tensor is too large")
        require(ref.end <= sizes[ref.slot], "a tensor reaches beyond its storage")
        require(ref.layout.span or ref.slot == EMPTY, "an empty tensor has a storage")
    for ref in (ref for step in graph.calls for ref in step.made):
        require(ref.layout.span == sizes[ref.slot], "a result does not fill its storage")
    # A caller's tensors vouch for no more memory than they reach.
    reached = {ref.slot for ref in graph.inputs if ref.end == sizes[ref.slot]}
    require(all(ref.slot in reached for ref in graph.inputs), "an argument does not fit its slot")
    operands = (ref for step in graph.calls for ref in (*step.operands, *step.made))
    largest = max([*sizes, *(math.prod(ref.layout.shape) for ref in operands)])
    room = device_for(graph.device).total_bytes
    require(largest <= room, f"it has a tensor larger than the memory of {graph.device}")
