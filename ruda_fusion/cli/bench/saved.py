"""Turns a saved graph into a workload: a function of ATen calls that any contender can run."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.cli.bench.workload import Builder, Built
from ruda_fusion.cli.usage import UsageError
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.memory import as_bytes
from ruda_fusion.replay.recording.graph import EMPTY, TensorRef
from ruda_fusion.replay.saved import files
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.trace.call import HostScalar


def saved_builder(path: Path) -> Builder:
    """Return the builder for a file's latest variant, at its recorded sizes and without guards."""

    def build(device: str) -> Built:
        try:
            graph, held = files.load(path, torch.empty(0, device=device).device)[0]
        except (ValueError, OSError) as error:
            raise UsageError(str(error)) from error
        graph = graph.as_recorded()
        constants = {slot: as_bytes(storage) for slot, storage in held.items()}
        inputs = {ref.slot: _example(graph, ref) for ref in graph.inputs if ref.slot != EMPTY}
        slots = list(inputs)

        def run(*given: Tensor) -> list[Tensor]:
            return _interpret(graph, constants | dict(zip(slots, given, strict=True)))

        return run, tuple(inputs.values())

    return build


def _example(graph: SavedGraph, ref: TensorRef) -> Tensor:
    """Return a flat tensor for an input's whole storage: random, or zeros if of integers."""
    dtype = ref.layout.dtype
    count = -(-graph.sizes[ref.slot] // dtype.itemsize)
    if dtype.is_complex:
        values = torch.randn(count, dtype=torch.complex64)
    else:
        values = torch.randn(count) if dtype.is_floating_point else torch.zeros(count)
    return values.to(graph.device, dtype)


def _interpret(graph: SavedGraph, memory: dict[int, Tensor]) -> list[Tensor]:
    """Run the graph's ATen calls. `memory` holds a flat tensor, of any type, for each slot."""

    def tensor(arg: Any) -> Any:
        if isinstance(arg, HostScalar):
            return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
        if not isinstance(arg, TensorRef):
            return arg
        shape, strides, dtype = arg.layout
        if arg.slot == EMPTY:
            return torch.empty(shape, dtype=dtype, device=graph.device)
        flat = memory[arg.slot]
        if flat.dtype != dtype:
            flat = flat.view(torch.uint8)[: arg.end].view(dtype)
        return (flat[arg.offset :] if arg.offset else flat).as_strided(shape, strides)

    last_use = {slot: step for step in graph.calls for slot in step.reads}
    results = {ref.slot for ref in graph.outputs}
    for step in graph.calls:
        args, kwargs = step.mapped(tensor)
        for ref, made in zip(step.made, tensors_in(step.func(*args, **kwargs)), strict=False):
            shape, strides, dtype = ref.layout
            if made.stride() != strides:
                made = made.new_empty_strided(shape, strides).copy_(made)
            memory[ref.slot] = made.as_strided([ref.layout.span // dtype.itemsize], [1])
        for slot in step.reads - results:
            if last_use[slot] is step:
                del memory[slot]
    return [tensor(ref) for ref in graph.outputs]
