"""One graph of a loaded file: whether it takes a call's arguments, and the replayer for them."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.replay.execution.ranges import MAX_BINDINGS, MAX_RANGES, Replayers
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef, Uncapturable
from ruda_fusion.replay.saved.arguments import CallArguments
from ruda_fusion.replay.saved.errors import InvalidFile
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.matching import Match
from ruda_fusion.replay.saved.trees import Tree
from ruda_fusion.replay.saved.validation import BindingValidator
from ruda_fusion.replay.sizes.binding import Binding, Symbolic, symbols_in
from ruda_fusion.replay.sizes.symbols import LEAST
from ruda_fusion.trace.ops import Layout

# So many of the latest bindings are remembered as valid.
MAX_INSTANCES = 256


@dataclass(eq=False)
class Instance:
    """A graph's arguments and result at one binding, which has been validated."""

    binding: Binding
    values: dict[Symbolic, Any]
    # It has no steps.
    outline: SavedGraph
    # Whether the kernels that serve a range of bindings serve this one. None until that is known.
    shares_kernels: bool | None = None


class Fit(NamedTuple):
    """A call that a variant takes, with its tensors in the graph's order and layouts."""

    instance: Instance
    call: CallArguments


class LoadedVariant:
    """`build` compiles a graph for a binding, and returns its replayer."""

    def __init__(self, graph: SavedGraph, build: Callable[[SavedGraph, Binding], Replayer]) -> None:
        self.graph, self._build = graph, build
        self._validator, self._ranges = BindingValidator(graph), Replayers(graph)
        self._instances: Lru[Hashable, Instance] = Lru(MAX_INSTANCES)
        # The replayers of the instances that share no kernels.
        self._own: Lru[Instance, Replayer] = Lru(MAX_BINDINGS)
        # Where no argument is written, it does not matter which of them share a storage.
        is_read_only = graph.updated.isdisjoint(ref.slot for ref in graph.inputs)
        refs = (ref for step in self._validator.calls for ref in (*step.operands, *step.made))
        shapes: Any = [ref.layout.shape for ref in refs]
        self._axes = {size for shape in shapes for size in shape if type(size) is not int}
        self._apart = {
            at for at, ref in enumerate(graph.inputs) if is_read_only and symbols_in(ref.numbers)
        }

    def fit(self, tree: Tree, tensors: Sequence[Tensor], may_copy: bool) -> Fit | None:
        """It raises `InvalidFile` if the graph takes the arguments, and is not valid for them."""
        graph = self.graph
        match = Match.of(graph, tree, list(map(_layout, tensors)))
        if match is None or len(match.tensors) < len(graph.inputs):
            return None
        ordered = [tensors[given] for _, given in sorted(match.tensors.items())]
        if any(tensor.device != graph.device for tensor in ordered):
            return None
        if (instance := self._instance(*match.values())) is None:
            return None
        # Unlike `==`, the text tells 0.0 from -0.0, and takes one NaN for another.
        if any(repr(instance.values.get(a, a)) != repr(b) for a, b in match.numbers):
            return None
        inputs = instance.outline.inputs
        ordered = [own.detach() if own.layout is torch.strided else own for own in ordered]
        if may_copy:
            ordered = list(map(self._as_saved, ordered, inputs))
        try:
            call = CallArguments(ordered, self._apart)
        except Uncapturable:
            return None
        return Fit(instance, call) if call.refs == inputs else None

    def replayer(self, instance: Instance) -> Replayer:
        """Without the engine, or where no range serves, a binding is compiled for itself alone."""
        may_share = self.graph.domain and binary.module and instance.shares_kernels is not False
        if may_share and (replayer := self._shared(instance)):
            return replayer
        instance.shares_kernels = False
        if (replayer := self._own.get(instance)) is None:
            replayer = self._own[instance] = self._build(self.graph.at(instance.binding), Binding())
        return replayer

    def _instance(self, sizes: tuple[int, ...], floats: tuple[float, ...]) -> Instance | None:
        key = sizes, *map(float.hex, floats)
        if instance := self._instances.get(key):
            return instance
        if (binding := self.graph.domain.bind(sizes, floats)) is None:
            return None
        try:
            values, concrete = self._validator.check(binding)
        except InvalidFile as error:
            given = ", ".join(f"s{at} = {size}" for at, size in enumerate(sizes)) or "these floats"
            raise InvalidFile(f"the saved graph is not valid for {given}: {error}") from None
        outline = replace(concrete, sizes=(), steps=())
        instance = self._instances[key] = Instance(binding, values, outline)
        # The kernels of a range take it for granted that no axis with a symbol is broadcast.
        if any(values[size] < LEAST for size in self._axes):
            instance.shares_kernels = False
        return instance

    def _shared(self, instance: Instance) -> Replayer | None:
        binding = instance.binding
        if (replayer := self._ranges.find(binding)) is None and len(self._ranges) < MAX_RANGES:
            # The products of a file's coefficients may be too large for a size program.
            with contextlib.suppress(OverflowError):
                self._ranges.add(self._build(self.graph, binding))
            replayer = self._ranges.find(binding)
        if replayer and instance.shares_kernels is None:
            instance.shares_kernels = _fuses_alike(replayer.compiled, self._validator.calls)
        return replayer if instance.shares_kernels else None

    def _as_saved(self, tensor: Tensor, ref: TensorRef) -> Tensor:
        """A copy in the saved layout will do for an argument that is only read."""
        if ref.slot in self.graph.updated or ref.layout.may_overlap_itself:
            return tensor
        return tensor.new_empty_strided(ref.layout.shape, ref.layout.strides).copy_(tensor)


def _fuses_alike(compiled: CompiledGraph, steps: Sequence[RecordedOp]) -> bool:
    """Whether each fused op is, at the graph's present binding, the op that it was compiled as.

    A recording's conditions see to that, but a file may have left some of them out.
    """
    then, now = compiled.ops, OpTable(compiled.graph, compiled.options, compiled.binding)

    with dispatcher.BelowDispatch():
        pairs = ((then.infer(step).op, now.infer(step).op) for step in steps)
        return all(a.opaque or (not b.opaque and a.signature == b.signature) for a, b in pairs)


def _layout(tensor: Tensor) -> Layout:
    strides = tensor.stride() if tensor.layout is torch.strided else (0,) * tensor.ndim
    return Layout(tuple(tensor.shape), strides, tensor.dtype)
