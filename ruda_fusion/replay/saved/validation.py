"""Try a saved graph on the meta device, so that no op meets sizes that it does not expect.

A file's conditions prove nothing, so a graph with symbols is tried again at each new binding.
"""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import device_for
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.replay import internals
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.saved import trees
from ruda_fusion.replay.saved.errors import InvalidFile, require
from ruda_fusion.replay.saved.extents import check_extents
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.size_rules import sizes_agree
from ruda_fusion.replay.sizes.binding import Binding, Formula, Symbolic, program_for
from ruda_fusion.symbolic import Expr
from ruda_fusion.symbolic.postfix import Evaluator
from ruda_fusion.trace.call import HostScalar

# So many of the latest calls that have passed are not tried again.
MAX_TRIED = 4096
_META = torch.device("meta")


def validate(graph: SavedGraph) -> None:
    """Raise `InvalidFile` unless the whole graph is valid at its recorded sizes."""
    if (binding := graph.domain.recorded) is None:
        raise InvalidFile("its recorded sizes fail its own conditions")
    _check(graph, _Numbers(graph).at(binding), Lru(MAX_TRIED))


class BindingValidator:
    """Validates a graph at other sizes, once `validate` has passed it.

    It looks only at the steps that depend on symbols, and at one of each group that is alike.
    """

    def __init__(self, graph: SavedGraph) -> None:
        steps: dict[Hashable, RecordedOp | RecordedRead] = {}
        for step in graph.steps if graph.domain else ():
            refs = (*step.operands, *step.made) if isinstance(step, RecordedOp) else (step.ref,)
            places = [(ref.slot == EMPTY, ref.offset, graph.sizes[ref.slot]) for ref in refs]
            is_sized = any(type(size) is Expr for *_, size in places)
            if is_sized or (isinstance(step, RecordedOp) and step.symbolic):
                steps[step.key, tuple(places)] = step
        self._part = replace(graph, steps=tuple(steps.values()))
        self.calls = self._part.calls
        self._numbers, self._tried = _Numbers(self._part), Lru[Hashable, bool](MAX_TRIED)

    def check(self, binding: Binding) -> tuple[dict[Symbolic, Any], SavedGraph]:
        """The value of each symbolic number, and the graph with those values and fewer steps."""
        values = self._numbers.at(binding)
        return values, _check(self._part, values, self._tried)


class _Numbers:
    """All the symbolic numbers of a graph."""

    def __init__(self, graph: SavedGraph) -> None:
        numbers = {*graph.symbolic, *graph.sizes, *graph.given, *trees.leaves(graph.result)}
        numbers.update(number for ref in (*graph.inputs, *graph.outputs) for number in ref.numbers)
        self._sizes = [number for number in numbers if type(number) is Expr]
        self._floats = [number for number in numbers if type(number) is Formula]
        self._evaluate = Evaluator(program_for(self._sizes))

    def at(self, binding: Binding) -> dict[Symbolic, Any]:
        if (sizes := self._evaluate(binding.sizes)) is None:
            raise InvalidFile("a divisor is not positive")
        require(all(-(2**63) <= size < 2**63 for size in sizes), "a size needs more than 64 bits")
        values: dict[Symbolic, Any] = dict(zip(self._sizes, sizes, strict=True))
        return values | {own: binding.floats[own.position] for own in self._floats}


def _check(
    graph: SavedGraph, values: dict[Symbolic, Any], tried: Lru[Hashable, bool]
) -> SavedGraph:
    if values:
        graph = graph.with_numbers(lambda own: values[own] if isinstance(own, Symbolic) else own)
    check_extents(graph)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in graph.calls:
            if not tried.get(step.key):
                check_call(step)
                tried[step.key] = True
    return graph


def check_device(graph: SavedGraph) -> None:
    device = device_for(graph.device)
    used = {ref.layout.dtype for step in graph.calls for ref in (*step.operands, *step.made)}
    for dtype in device.missing_types:
        require(dtype not in used, f"{graph.device.type} has no {dtype}")
    if device.is_lazy:  # an op that it lacks runs on the CPU
        return
    for func in {step.func for step in graph.calls}:
        lacking = f"{graph.device.type} has no kernel for its op {func.__name__}"
        require(internals.has_kernel(func, graph.device), lacking)


def check_call(step: RecordedOp) -> None:
    """Raise `InvalidFile` unless the op accepts its operands, and makes results of these shapes."""

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, TensorRef):
            shape, strides, dtype = arg.layout
            # Only the meta device refuses to shift a bool.
            dtype = torch.uint8 if dtype is torch.bool and "shift" in step.name else dtype
            return torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        if isinstance(arg, HostScalar):
            return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
        return _META if isinstance(arg, torch.device) else arg

    # With neither, the op would run for real.
    has_device = isinstance(step.named("device"), torch.device)
    require(step.operands or has_device, f"its call of {step.name} is on no device")
    try:
        args, kwargs = step.mapped(stand_in)
        given = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if tensor.is_meta]
        returned = step.func(*args, **kwargs)
        names = dispatcher.argument_names(step.func)
        agree = sizes_agree(step.name, dict(zip(names, args, strict=False)) | kwargs)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InvalidFile(f"PyTorch refuses its call of {step.name}: {first_line:.200}") from None
    require(agree, f"the operands of its call of {step.name} do not fit each other")
    unchanged = [t.shape for t in given] == [ref.layout.shape for ref in step.operands]
    new = [t for t in tensors_in(returned) if not any(t is operand for operand in given)]
    # Of what an op returns only for its backward, each device has its own idea.
    fits = [t.shape for t in new[:1]] == [ref.layout.shape for ref in step.made[:1]]
    if "backward" in step.name:
        fits = all(any(t.shape == ref.layout.shape for t in new) for ref in step.made)
    fits = fits and len(step.made) <= len(new)
    require(unchanged and fits, f"the results of its call of {step.name} have other shapes")
