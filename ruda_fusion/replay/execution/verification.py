"""`verify=True`: a replay that is undone again, and held against its ops in PyTorch."""

from collections.abc import Callable

from torch import Tensor

from ruda_fusion.devices import device_for
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import copy_of, flat_tensor
from ruda_fusion.modes.verify.comparison import difference_from_pytorch, if_it_can_run
from ruda_fusion.modes.verify.parts import Case
from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.replay.execution.traces import OpTable, make_trace
from ruda_fusion.replay.recording.graph import RecordedGraph
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.trace.options import Options


def verify(compiled: CompiledGraph, storages: Storages, run: Callable[[Storages], None]) -> None:
    """Raise if a replay differs from PyTorch.

    `run` is the replay, with its CUDA graphs if it has them.
    """
    graph = compiled.graph.with_numbers(compiled.binding.value_of)
    states = [(part, device_for(part.device).generator.get_state()) for part in graph.parts()]
    before = {slot: copy_of(storages[slot]) for slot in graph.updated}
    replayed = list(storages)
    run(replayed)
    for slot, copy in before.items():
        replayed[slot] = copy_of(storages[slot])
        flat_tensor(storages[slot]).copy_(flat_tensor(copy))
    for part, drawn_to in states:
        if part.calls:
            _compare(part, compiled.options, storages, replayed, drawn_to)


def _compare(
    graph: RecordedGraph, options: Options, storages: Storages, replayed: Storages, drawn_to: Tensor
) -> None:
    """Compare one device's results, and put its generator back to `drawn_to`."""
    trace, slots = make_trace(graph.calls, OpTable(graph, options, Binding()), graph.returned)
    case = Case.of(trace, [storages[slot] for slot in slots])._replace(drawn_to=drawn_to)
    found = None
    try:
        with if_it_can_run():
            found = difference_from_pytorch(case, [replayed[slot] for slot in slots])
    finally:
        device_for(graph.device).generator.set_state(drawn_to)
    if found:
        position, detail = found
        name = graph.calls[position].name
        raise RuntimeError(f"a replay's result of {name} differs from PyTorch's:\n{detail}")
