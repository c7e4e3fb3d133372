"""Builds the body of a Triton function, line by line."""

import contextlib
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator


class Body:
    """The lines written so far, and the variables in scope, by their node or their text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self.names: ChainMap[Hashable, str] = ChainMap()
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def fresh(self, prefix: str = "t") -> str:
        return f"{prefix}{next(self._counters[prefix])}"

    def assign(self, text: str, prefix: str = "t") -> str:
        """Assign an expression to a new variable, and return the variable's name."""
        name = self.fresh(prefix)
        self.add(f"{name} = {text}")
        return name

    def cse(self, text: str, prefix: str) -> str:
        """Like `assign`, but reuse a variable in scope that holds the same expression."""
        if text not in self.names:
            self.names[text] = self.assign(text, prefix)
        return self.names[text]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Open an indented block. The names that are defined inside go out of scope with it."""
        self.add(header)
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The expressions that are named inside are not reused afterwards."""
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
