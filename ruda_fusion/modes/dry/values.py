"""Work that a dry run has skipped, kept in case the program reads its result."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import UntypedStorage

# From storages that it must not change to new ones. Both are known by numbers.
Work = Callable[[dict[int, Any]], dict[int, Any]]


class Step:
    """It runs once at most, and then lets go of what it read."""

    __slots__ = ("depth", "inputs", "results", "work")

    def __init__(self, work: Work, inputs: Mapping[int, "Value"]) -> None:
        self.work: Work | None = work
        self.inputs, self.results = inputs, dict[int, Any]()
        self.depth: int = 1 + max((value.step.depth for value in inputs.values()), default=0)

    def run(self) -> None:
        stack = [self]
        while stack:
            if waiting := [value.step for value in stack[-1].inputs.values() if value.step.work]:
                stack += waiting
            elif work := (step := stack.pop()).work:
                step.results = work({at: v.step.results[v.key] for at, v in step.inputs.items()})
                step.work, step.inputs, step.depth = None, {}, 0


class Value(NamedTuple):
    """One version of one storage."""

    step: Step
    key: int

    @staticmethod
    def of(make: Callable[[], UntypedStorage]) -> "Value":
        return Value(Step(lambda _: {0: make()}, {}), 0)

    def computed(self) -> Any:
        self.step.run()
        return self.step.results[self.key]
