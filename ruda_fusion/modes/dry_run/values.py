"""Work that a dry run has skipped, kept in case the program reads its result."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import UntypedStorage

# A function from storages that it must not change to new ones. Both are known by numbers.
Compute = Callable[[dict[int, Any]], dict[int, Any]]


class SkippedWork:
    """An op that has not run. It runs once at most, and then lets go of what it read."""

    __slots__ = ("compute", "depth", "inputs", "results")

    def __init__(self, compute: Compute, inputs: Mapping[int, "LazyValue"]) -> None:
        self.compute: Compute | None = compute
        self.inputs, self.results = inputs, dict[int, Any]()
        # The length of the longest chain of skipped work that ends here.
        self.depth: int = 1 + max((value.work.depth for value in inputs.values()), default=0)

    def run(self) -> None:
        """Run it and all that it needs. A chain may be too long for recursion."""
        stack = [self]
        while stack:
            if waiting := [value.work for value in stack[-1].inputs.values() if value.work.compute]:
                stack += waiting
            elif compute := (work := stack.pop()).compute:
                work.results = compute({at: v.work.results[v.key] for at, v in work.inputs.items()})
                work.compute, work.inputs, work.depth = None, {}, 0


class LazyValue(NamedTuple):
    """One version of one storage: a result of some skipped work."""

    work: SkippedWork
    key: int

    @staticmethod
    def of(storage: UntypedStorage) -> "LazyValue":
        """The value that is in a storage which nothing will change."""
        return LazyValue(SkippedWork(lambda _: {0: storage}, {}), 0)

    def computed(self) -> Any:
        self.work.run()
        return self.work.results[self.key]
