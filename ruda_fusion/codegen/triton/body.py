"""The lines of a function as they are written, and the names that are in scope."""

import contextlib
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator


class Body:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[Hashable, str] = ChainMap()
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def add(self, line: str) -> None:
        self.lines.append("    " * len(self.names.maps) + line)

    def fresh(self, prefix: str = "t") -> str:
        return f"{prefix}{next(self._counters[prefix])}"

    def assign(self, text: str, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.add(f"{name} = {text}")
        return name

    def shared(self, text: str, prefix: str) -> str:
        """A name for the expression, which is written out once in each scope."""
        if text not in self.names:
            self.names[text] = self.assign(text, prefix)
        return self.names[text]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
