"""`verify=True`: a replay that is undone again, and held against its ops in PyTorch."""

from collections.abc import Callable

from ruda_fusion.devices.memory import copy_of, flat_tensor, generator_of
from ruda_fusion.modes.verify.comparison import difference_from_pytorch, if_it_can_run
from ruda_fusion.modes.verify.parts import Case
from ruda_fusion.replay.execution.program import Program, Storages
from ruda_fusion.replay.execution.traces import make_trace


def verify(program: Program, storages: Storages, run: Callable[[Storages], None]) -> None:
    """`run` is the replay, with its CUDA graphs if it has them."""
    graph = program.graph
    generator = generator_of(graph.device)
    drawn_to = generator.get_state()
    before = {slot: copy_of(storages[slot]) for slot in graph.updated}
    replayed = list(storages)
    run(replayed)
    for slot, copy in before.items():
        replayed[slot] = copy_of(storages[slot])
        flat_tensor(storages[slot]).copy_(flat_tensor(copy))
    if not graph.calls:
        return
    trace, slots = make_trace(graph.calls, program.judge, graph.returned)
    case = Case.of(trace, [storages[slot] for slot in slots])._replace(drawn_to=drawn_to)
    found = None
    try:
        with if_it_can_run():
            found = difference_from_pytorch(case, [replayed[slot] for slot in slots])
    finally:
        generator.set_state(drawn_to)
    if found:
        position, detail = found
        name = graph.calls[position].name
        raise RuntimeError(f"a replay's result of {name} differs from PyTorch's:\n{detail}")
