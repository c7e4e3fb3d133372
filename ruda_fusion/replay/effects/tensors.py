"""The new tensors that a call leaves behind, with eager's aliasing and version counters."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.effects.script import Handle, ScriptWriter
from ruda_fusion.replay.recording.graph import TensorRef, Uncapturable
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.symbolic import Int


class TensorRecipe(NamedTuple):
    """How the engine makes one tensor: in a slot, or in the storage of its `relative`."""

    slot: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # From the start of the slot, or from the relative's first element.
    offset_bytes: Int
    # Its version, or -1 for an inference tensor.
    version: int
    relative: Any = None
    is_view: bool = False
    shares_version: bool = False


class TensorBuilder:
    """Writes the recipes of one call's tensors.

    `spent` are the autograd nodes that it has used up.
    """

    def __init__(self, script: ScriptWriter, slots: SlotTable, spent: set[Any]) -> None:
        self._script, self._slots, self._spent = script, slots, spent
        # What the recorded graph must hand back.
        self.refs: list[TensorRef] = []
        # The tensors from which a backward pass could reach a leaf. They are made without history.
        self.with_history: list[tuple[Tensor, Handle]] = []
        # The tensors so far and their handles: by their ids, and by their version counters.
        self._built: dict[int, tuple[Tensor, Handle]] = {}
        self._families: dict[int, tuple[Tensor, Handle]] = {}

    def build(self, tensor: Tensor) -> Handle:
        """A plain tensor like this one, which is new."""
        # A C++ extension may have filled it, unseen.
        if internals.is_plain(tensor) and tensor.numel() and self._slots.is_blank(tensor):
            raise Uncapturable("it returns memory that no op has written")
        if tensor.grad_fn is None and tensor.requires_grad and not self._views_an_input(tensor):
            raise Uncapturable("it keeps a new leaf that requires grad")
        if tensor.grad_fn is None and tensor.is_leaf and tensor.grad is not None:
            raise Uncapturable("it keeps a new tensor that has a gradient")
        if tensor.grad_fn is None:
            return self._plain(tensor)
        with dispatcher.BelowDispatch():
            alias = tensor.detach()
        binary.module.share_version(alias, tensor)
        self._slots.symbols.assign(alias, self._slots.symbols.geometry_of(tensor))
        handle = self._plain(alias)
        if not _reaches_a_leaf(tensor.grad_fn, self._spent):
            return self._script.call(_as_spent, handle)
        self.with_history.append((tensor, handle))
        return handle

    @property
    def built(self) -> Iterable[tuple[Tensor, Handle]]:
        return self._built.values()

    def _views_an_input(self, tensor: Tensor) -> bool:
        """Even under `no_grad`, such a view requires grad if its base does."""
        return internals.base_of(tensor) is not None and bool(self._slots.inputs.beside(tensor))

    def _plain(self, tensor: Tensor) -> Handle:
        if id(tensor) not in self._built:
            handle = self._script.tensor(self._recipe(tensor))
            self._built[id(tensor)] = tensor, handle
            self._families.setdefault(binary.module.version_counter_of(tensor), (tensor, handle))
        return self._built[id(tensor)][1]

    def _recipe(self, tensor: Tensor) -> TensorRecipe:
        self.refs.append(ref := self._slots.ref(tensor))
        shape, strides, dtype = ref.layout
        version = -1 if tensor.is_inference() else internals.version_of(tensor)
        start = ref.offset * dtype.itemsize
        recipe = TensorRecipe(ref.slot, dtype, tensor.device, shape, strides, start, version)
        if not tensor.numel() or (found := self._relative(tensor)) is None:
            return recipe
        relative, handle = found
        counters = {binary.module.version_counter_of(own) for own in (tensor, relative)}
        shares_version = len(counters) == 1 and version >= 0
        bases = internals.base_of(tensor), internals.base_of(relative)
        is_view = bases[0] is not None and any(bases[0] is own for own in (relative, bases[1]))
        return recipe._replace(
            offset_bytes=start - self._slots.ref(relative).offset * relative.itemsize,
            relative=handle,
            is_view=is_view and relative.dtype is dtype,
            shares_version=shares_version,
        )

    def _relative(self, tensor: Tensor) -> tuple[Tensor, Handle] | None:
        """The tensor beside which this one is made: its base, or an input, or one of its family."""
        base, family = internals.base_of(tensor), binary.module.version_counter_of(tensor)
        inputs = self._slots.inputs.beside(tensor)

        def closeness(own: Any) -> tuple[bool, bool]:
            is_kin = base is not None and (
                own.tensor is base or internals.base_of(own.tensor) is base
            )
            return is_kin, own.family == family

        if inputs:
            nearest = max(inputs, key=closeness)
            return nearest.tensor, self._script.older(nearest.register)
        if base is not None and base.grad_fn is None and storage_of(base) is storage_of(tensor):
            return base, self._plain(base)
        found = self._families.get(family) if family else None
        return found if found and storage_of(found[0]) is storage_of(tensor) else None


def _reaches_a_leaf(node: Any, spent: set[Any]) -> bool:
    """Whether a backward pass from this node could still give some leaf a gradient."""
    waiting, seen = [node], set()
    while waiting:
        if not (following := (node := waiting.pop()).next_functions):
            return True
        if node not in seen and node not in spent:
            seen.add(node)
            waiting += [own for own, _ in following if own is not None]
    return False


def _as_spent(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return _Spent.apply(torch.empty(0, requires_grad=True), [tensor])


class _Spent(torch.autograd.Function):
    """Stands for the graph that a loss keeps after its backward pass, and is as little use."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("the captured function has already run backward through this graph")
