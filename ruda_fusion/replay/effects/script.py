"""A straight-line program of calls, on a list of objects that each call's result is added to.

The list begins with the older objects that the guards have found, then has the new tensors, and
then the constants, of which the symbolic ones are computed anew for each call.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import Storages, picker
from ruda_fusion.replay.sizes.binding import Binding, NumberList, program_for


class Section(IntEnum):
    """A part of the list of objects."""

    OLDER = 0
    TENSOR = 1
    CONSTANT = 2
    RESULT = 3


class Handle(NamedTuple):
    """An object of the list, by its place within a section."""

    section: Section
    position: int


class ScriptWriter:
    """A script while it is being written."""

    def __init__(self, exported: list[int]) -> None:
        """It adds to `exported` the guards' registers whose objects it needs."""
        self._exported, self._positions = exported, dict[int, int]()
        self.tensors: list[Any] = []
        self.constants: list[Any] = []
        self.steps: list[tuple[Callable[..., Any], tuple[Handle, ...]]] = []

    def position_of(self, register: int) -> int:
        if register not in self._positions:
            self._positions[register] = len(self._exported)
            self._exported.append(register)
        return self._positions[register]

    def older(self, register: int) -> Handle:
        return Handle(Section.OLDER, self.position_of(register))

    def tensor(self, recipe: Any) -> Handle:
        self.tensors.append(recipe)
        return Handle(Section.TENSOR, len(self.tensors) - 1)

    def constant(self, value: Any) -> Handle:
        self.constants.append(value)
        return Handle(Section.CONSTANT, len(self.constants) - 1)

    def call(self, function: Callable[..., Any], *arguments: Handle) -> Handle:
        self.steps.append((function, arguments))
        return Handle(Section.RESULT, len(self.steps) - 1)

    def index_of(self, handle: Handle) -> int:
        """The object's place in the list. That is known only once the script is complete."""
        lengths = len(self._exported), len(self.tensors), len(self.constants)
        return sum(lengths[: handle.section]) + handle.position


class Script:
    """A finished script. `writes` has each older tensor that is written, and how many times."""

    def __init__(
        self,
        writer: ScriptWriter,
        result: Handle,
        writes: Sequence[tuple[Handle, int]],
        settled: Callable[[Any], Any],
    ) -> None:
        at = writer.index_of
        recipes = [
            own._replace(relative=at(own.relative) if own.relative else -1)
            for own in writer.tensors
        ]
        numbers = [settled(n) for r in recipes for n in (*r.shape, *r.strides, r.offset_bytes)]
        self._make_tensors = binary.module.TensorMaker(
            recipes, program_for(numbers), [(at(own), n) for own, n in writes]
        ).make
        self._constants, self._result = NumberList([*map(settled, writer.constants)]), at(result)
        self._steps = [(function, picker([*map(at, given)])) for function, given in writer.steps]

    def run(self, objects: list[Any], storages: Storages, binding: Binding) -> Any:
        """Apply the effects, and return the call's result."""
        self._make_tensors(objects, storages, binding.sizes)
        objects += self._constants.at(binding)
        add = objects.append
        for function, arguments in self._steps:
            add(function(*arguments(objects)))
        return objects[self._result]
