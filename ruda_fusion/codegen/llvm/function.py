"""Builds the text of an LLVM function: its registers, loops and branches.

Throughout this folder, a `kind` is the name of an LLVM type, such as `float` or `<8 x i32>`.
"""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence

# A thread's stack may be as small as 128 KB, so a kernel's arrays take no more of it than this.
MAX_STACK_BYTES = 2**15
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}

# Every load and store is in this access group, so that one hint can speak of them all.
_ACCESS_GROUP = "!0"
# A loop hint: no iteration depends on another, even if the loop's pointers may alias.
INDEPENDENT = f'!"llvm.loop.parallel_accesses", {_ACCESS_GROUP}'
# A loop hint. LLVM would fully unroll even a hundred iterations, and then not vectorize them.
NO_UNROLL = '!"llvm.loop.unroll.disable"'
# A loop hint: mask the last vector (tail folding), in place of a scalar tail. That gives little
# code, and is fast for short rows on processors where masks are cheap.
MASKED_TAIL = '!"llvm.loop.vectorize.predicate.enable", i1 true'


def vector_width(lanes: int) -> str:
    return f'!"llvm.loop.vectorize.width", i32 {lanes}'


def interleave(vectors: int) -> str:
    """Return the loop hint to process this many vectors in each iteration."""
    return f'!"llvm.loop.interleave.count", i32 {vectors}'


def _access(kind: str, address: str) -> str:
    """Return the pointer operand of a load or store. A vector may start at any element."""
    align = ", align 1" if kind.startswith("<") else ""
    return f"ptr {address}{align}, !llvm.access.group {_ACCESS_GROUP}"


class FunctionBuilder:
    """The lines written so far, and in `names` the registers and facts that are in scope."""

    def __init__(self) -> None:
        self.names: ChainMap[Hashable, str] = ChainMap()
        self.declarations: set[str] = set()
        self._numbers = itertools.count()
        self._allocas: list[str] = []
        self._stack_room: float = MAX_STACK_BYTES
        self._heap: list[tuple[str, str, str]] = []
        self._lines: list[str] = []
        self._metadata = [f"{_ACCESS_GROUP} = distinct !{{}}"]
        self._label = "start"

    def add(self, line: str) -> None:
        self._lines.append("  " * len(self.names.maps) + line)

    def assign(self, text: str, prefix: str = "t") -> str:
        name = f"%{prefix}.{next(self._numbers)}"
        self.add(f"{name} = {text}")
        return name

    def cse(self, text: str, prefix: str = "i") -> str:
        """Like `assign`, but reuse a register in scope that holds the same expression."""
        if text not in self.names:
            self.names[text] = self.assign(text, prefix)
        return self.names[text]

    def alloca(self, kind: str, count: str = "1") -> str:
        """Scratch memory for one thread. An array that would not fit the stack is on the heap."""
        name = f"%local.{next(self._numbers)}"
        if count != "1":
            nbytes = int(count) * _BYTES[kind] if count.isdigit() else math.inf
            if nbytes > self._stack_room:
                self._heap.append((name, kind, count))
                return name
            self._stack_room -= nbytes
        self._allocas.append(f"  {name} = alloca {kind}, i64 {count}, align 64")
        return name

    def load(self, kind: str, address: str) -> str:
        return self.assign(f"load {kind}, {_access(kind, address)}")

    def store(self, kind: str, value: str, address: str) -> None:
        self.add(f"store {kind} {value}, {_access(kind, address)}")

    def offset(self, kind: str, address: str, count: str | int) -> str:
        return self.cse(f"getelementptr {kind}, ptr {address}, i64 {count}")

    def shuffle(self, vector: str, first: str, second: str, picks: Sequence[int]) -> str:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {at}' for at in picks)}>"
        return self.assign(f"shufflevector {vector} {first}, {vector} {second}, {mask}")

    def call(self, name: str, kind: str, *args: str, text: str = "") -> str:
        """Call a function. Its definition is `text`, and without that it is only declared."""
        self.declarations.add(text or f"declare {kind} @{name}({', '.join([kind] * len(args))})")
        return self.assign(f"call {kind} @{name}({', '.join(f'{kind} {arg}' for arg in args)})")

    def prefetch(self, address: str) -> None:
        """Prefetch into the second-level cache. The address need not be valid."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.add(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def range_end(self, start: str, length: str, limit: str) -> str:
        """Return `min(start + length, limit)`, given that `start` is below the limit."""
        stop = self.assign(f"add nsw i64 {start}, {length}")
        return stop if length == "1" else self.call("llvm.smin.i64", "i64", stop, limit)

    @contextlib.contextmanager
    def loop(self, name: str, start: str, stop: str, *hints: str) -> Iterator[str]:
        """Open a counted loop, and yield its counter. The body runs at least once."""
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
            note = f", !llvm.loop {self._loop_metadata(hints)}" if hints else ""
            self.add(f"br i1 {more}, label %{head}, label %{head}.done{note}")
        self._begin(f"{head}.done")

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Open an endless loop, from which `leave_if` returns from the function."""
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
        """Load if the condition holds, and else give zero. Vectorized, this is a masked load."""
        before = self._label
        with self.when(condition) as label:
            value = self.load(kind, address)
        return self.assign(f"phi {kind} [{value}, %{label}], [zeroinitializer, %{before}]")

    def text(self, name: str, entry: list[str]) -> str:
        """Return the whole module. The function begins with the lines of `entry`."""
        head = [f"define void @{name}(ptr %record) nounwind {{", "entry:", *entry, *self._allocas]
        frees = [f"  call void @free(ptr {own})" for own, _, _ in self._heap]
        body = [*self._allocate_on_heap(), "start:", *self._lines, "leave:", *frees, "  ret void"]
        return "\n".join([*head, *body, "}", "", *sorted(self.declarations), *self._metadata, ""])

    def _allocate_on_heap(self) -> Iterator[str]:
        """A thread that gets no memory leaves at once, and the others take its tiles."""
        failed = "false"
        for name, kind, count in self._heap:
            self.declarations.add("declare noalias align 64 ptr @aligned_alloc(i64, i64)")
            self.declarations.add("declare void @free(ptr)")
            yield f"  {name}.exact = mul i64 {count}, {_BYTES[kind]}"
            yield f"  {name}.less = or i64 {name}.exact, 63"
            yield f"  {name}.bytes = add i64 {name}.less, 1"
            yield f"  {name} = call ptr @aligned_alloc(i64 64, i64 {name}.bytes)"
            yield f"  {name}.null = icmp eq ptr {name}, null"
            yield f"  {name}.failed = or i1 {name}.null, {failed}"
            failed = f"{name}.failed"
        yield f"  br i1 {failed}, label %leave, label %start"

    def _loop_metadata(self, hints: Sequence[str]) -> str:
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
