"""The text of an LLVM function as it is written: its registers, loops and branches."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence

_GROUP = "!0"
# Hints for a loop. No iteration depends on another, whatever its pointers may alias.
INDEPENDENT = f'!"llvm.loop.parallel_accesses", {_GROUP}'
# LLVM would write out even a loop of a hundred steps, and then make no vectors of it.
ROLLED = '!"llvm.loop.unroll.disable"'
# The last vector is masked. That is little code, and fast for short rows where masks are cheap.
NO_TAIL = '!"llvm.loop.vectorize.predicate.enable", i1 true'


def width(lanes: int) -> str:
    return f'!"llvm.loop.vectorize.width", i32 {lanes}'


def side_by_side(vectors: int) -> str:
    return f'!"llvm.loop.interleave.count", i32 {vectors}'


def _access(kind: str, address: str) -> str:
    """A vector may start at any element."""
    return f"ptr {address}{', align 1' * kind.startswith('<')}, !llvm.access.group {_GROUP}"


class Function:
    def __init__(self) -> None:
        self.names: ChainMap[Hashable, str] = ChainMap()
        self.declarations: set[str] = set()
        self._numbers = itertools.count()
        self._setup: list[str] = []
        self._lines: list[str] = []
        self._metadata = [f"{_GROUP} = distinct !{{}}"]
        self._label = "start"

    def add(self, line: str) -> None:
        self._lines.append("  " * len(self.names.maps) + line)

    def assign(self, text: str, prefix: str = "t") -> str:
        name = f"%{prefix}.{next(self._numbers)}"
        self.add(f"{name} = {text}")
        return name

    def shared(self, text: str, prefix: str = "i") -> str:
        """A name for the expression, which is written out once in each scope."""
        if text not in self.names:
            self.names[text] = self.assign(text, prefix)
        return self.names[text]

    def variable(self, kind: str, count: str = "1") -> str:
        name = f"%local.{next(self._numbers)}"
        self._setup.append(f"  {name} = alloca {kind}, i64 {count}, align 64")
        return name

    def load(self, kind: str, address: str) -> str:
        return self.assign(f"load {kind}, {_access(kind, address)}")

    def store(self, kind: str, value: str, address: str) -> None:
        self.add(f"store {kind} {value}, {_access(kind, address)}")

    def offset(self, kind: str, address: str, count: str | int) -> str:
        return self.shared(f"getelementptr {kind}, ptr {address}, i64 {count}")

    def shuffle(self, vector: str, first: str, second: str, picks: Sequence[int]) -> str:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {at}' for at in picks)}>"
        return self.assign(f"shufflevector {vector} {first}, {vector} {second}, {mask}")

    def call(self, name: str, kind: str, *args: str, text: str = "") -> str:
        """Without the function's `text`, it is declared."""
        self.declarations.add(text or f"declare {kind} @{name}({', '.join([kind] * len(args))})")
        return self.assign(f"call {kind} @{name}({', '.join(f'{kind} {arg}' for arg in args)})")

    def prefetch(self, address: str) -> None:
        """Into the second-level cache. Any address will do."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.add(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def end(self, start: str, length: str, limit: str) -> str:
        stop = self.assign(f"add nsw i64 {start}, {length}")
        return stop if length == "1" else self.call("llvm.smin.i64", "i64", stop, limit)

    @contextlib.contextmanager
    def loop(self, name: str, start: str, stop: str, *hints: str) -> Iterator[str]:
        """It runs at least once."""
        head, before = f"{name}.loop.{next(self._numbers)}", self._label
        counter, following = f"%{head}.at", f"%{head}.next"
        self.add(f"br label %{head}")
        with self._block(head):
            self.add(f"{counter} = phi i64 [{start}, %{before}], [{following}, %{head}.end]")
            yield counter
            self.add(f"br label %{head}.end")
            self._begin(f"{head}.end")
            self.add(f"{following} = add nsw i64 {counter}, 1")
            more = self.assign(f"icmp slt i64 {following}, {stop}", "more")
            note = f", !llvm.loop {self._note(hints)}" if hints else ""
            self.add(f"br i1 {more}, label %{head}, label %{head}.done{note}")
        self._begin(f"{head}.done")

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Until `leave_if`."""
        self.add("br label %again")
        with self._block("again"):
            yield
            self.add("br label %again")

    def leave_if(self, condition: str) -> None:
        self.add(f"br i1 {condition}, label %leave, label %stay")
        self._begin("stay")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[str]:
        label = f"then.{next(self._numbers)}"
        self.add(f"br i1 {condition}, label %{label}, label %{label}.done")
        with self._block(label):
            yield label
            self.add(f"br label %{label}.done")
        self._begin(f"{label}.done")

    def load_if(self, condition: str, kind: str, address: str) -> str:
        """Zero where the condition fails. A vector loop makes a masked load of it."""
        before = self._label
        with self.when(condition) as label:
            value = self.load(kind, address)
        return self.assign(f"phi {kind} [{value}, %{label}], [zeroinitializer, %{before}]")

    def text(self, name: str, first: list[str]) -> str:
        head = [f"define void @{name}(ptr %record) nounwind {{", "start:", *first, *self._setup]
        tail = ["leave:", "  ret void", "}", "", *sorted(self.declarations), *self._metadata]
        return "\n".join([*head, *self._lines, *tail, ""])

    def _note(self, hints: Sequence[str]) -> str:
        name = f"!{len(self._metadata)}"
        parts = "".join(f", !{{{hint}}}" for hint in hints)
        self._metadata.append(f"{name} = distinct !{{{name}{parts}}}")
        return name

    def _begin(self, label: str) -> None:
        self._label = label
        self._lines.append("  " * (len(self.names.maps) - 1) + f"{label}:")

    @contextlib.contextmanager
    def _block(self, label: str) -> Iterator[None]:
        self.names = self.names.new_child()
        self._begin(label)
        yield
        self.names = self.names.parents
