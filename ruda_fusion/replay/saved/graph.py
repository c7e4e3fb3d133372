"""A recorded graph with what a file adds to it: the structure of its arguments and its result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import UntypedStorage

from ruda_fusion.replay.recording.graph import RecordedGraph, TensorRef
from ruda_fusion.replay.saved import trees
from ruda_fusion.replay.saved.domain import Domain
from ruda_fusion.replay.saved.trees import UNUSED, Tree
from ruda_fusion.replay.sizes.binding import Binding, Symbolic


@dataclass(frozen=True)
class SavedGraph(RecordedGraph):
    """The integers in the two trees are positions in `inputs` and in `outputs`."""

    arguments: Tree
    inputs: tuple[TensorRef, ...]
    result: Tree
    domain: Domain = field(default_factory=Domain)
    # All that its guards have looked at and a file does not keep, or None if that is not known.
    # Two variants of one function that are equal in this agree wherever both take the arguments.
    circumstances: Any = None

    @property
    def is_general(self) -> bool:
        """Whether it takes arguments of more than one form."""
        return bool(self.domain) or UNUSED in trees.leaves(self.arguments)

    @property
    def given(self) -> list[Symbolic]:
        """The symbolic numbers of its arguments, in order."""
        numbers = [number for ref in self.inputs for number in ref.numbers[:-1]]
        numbers += trees.leaves(self.arguments)
        return [number for number in numbers if isinstance(number, Symbolic)]

    def with_numbers(self, change: Callable[[Any], Any]) -> "SavedGraph":
        return replace(
            super().with_numbers(change),
            arguments=trees.with_numbers(self.arguments, change),
            inputs=tuple(ref.with_numbers(change) for ref in self.inputs),
            result=trees.with_numbers(self.result, change),
        )

    def at(self, binding: Binding) -> "SavedGraph":
        """The graph without symbols that serves this binding alone."""
        if not self.domain:
            return self
        return replace(self.with_numbers(binding.value_of), domain=Domain())

    def as_recorded(self) -> "SavedGraph":
        binding = self.domain.recorded
        assert binding is not None
        return self.at(binding)


# A graph, with the storage in each slot that neither an argument nor a step fills.
Saved = tuple[SavedGraph, dict[int, UntypedStorage]]
