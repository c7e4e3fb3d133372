"""Turns a journal into a *document*: the plain data that a JSON dump holds.

The document is a stored format, which docs/viewer.md describes. Keys may be added to a version, but
no key may change its meaning.
"""

import linecache
from collections.abc import Iterable, Iterator
from typing import Any

from ruda_fusion.report.costs import ranked_costs
from ruda_fusion.report.journal import Journal
from ruda_fusion.trace.events import Discarded, Event, Flushed, RanInPyTorch, Recorded, Replayed
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import Layout, ScalarArg, SizeArg, TensorArg
from ruda_fusion.trace.plan import Code, LibraryStep
from ruda_fusion.trace.trace import Entry, SlotState

FORMAT = "ruda-fusion dump"
VERSION = 1
_LIBRARY_CALL = "a library call"

Document = dict[str, Any]


def describe(journal: Journal) -> Document:
    """Return the document for a journal's counts and events."""
    history = _Graphs()
    for event in _with_replayed_plans(journal.history.events):
        if isinstance(event, Flushed):
            history.add_flush(event)
        elif isinstance(event, Discarded):
            history.add_discarded([event.name])
        else:
            history.add_eager(event)
    reasons = journal.stats.eager_reasons.most_common()
    return {
        "format": FORMAT,
        "version": VERSION,
        "stats": journal.stats.counts(),
        "eager_reasons": [
            {"op": op, "reason": why, "count": count} for (op, why), count in reasons
        ],
        "forgotten_events": journal.history.forgotten,
        "steps": history.steps.nodes,
        "kernels": [{"name": code.name, "source": code.source} for code in history.kernels],
        "calls": history.calls.nodes,
        "lines": [
            line._asdict() | {"text": linecache.getline(line.file, line.number).strip()}
            for line in history.lines
        ],
        "costs": ranked_costs(history.steps.nodes),
    }


def _with_replayed_plans(events: Iterable[Event]) -> Iterator[Flushed | RanInPyTorch | Discarded]:
    """The events, with each replayed plan in the place of its first replay."""
    shown: set[int] = set()
    for event in events:
        if isinstance(event, Recorded) or not getattr(event, "is_counted", True):
            continue
        if not isinstance(event, Replayed):
            yield event
        elif id(event.plans) not in shown:
            shown.add(id(event.plans))
            yield from event.plans


def location(document: Document, line: int | None) -> str:
    """Return text such as ` at model.py:12` for one of the document's lines, or "" for None."""
    return "" if line is None else " at {file}:{number}".format(**document["lines"][line])


def format_bytes(count: float) -> str:
    """Return a number of bytes as text such as `1.5 MB`."""
    power = max((p for p in range(4) if abs(count) >= 1000**p), default=0)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


class _DependencyGraph:
    """A list of nodes. A node's inputs are the nodes that last wrote the storages it reads."""

    def __init__(self) -> None:
        self.nodes: list[Document] = []
        self.writers: dict[Any, int] = {}

    def add(self, read: Iterable[Any], written: Iterable[Any], **details: Any) -> int:
        inputs = sorted({self.writers[storage] for storage in read if storage in self.writers})
        self.writers.update(dict.fromkeys(written, len(self.nodes)))
        self.nodes.append({**details, "inputs": inputs})
        return len(self.nodes) - 1


class _Graphs:
    """Builds two graphs from events: the steps that ran, and the calls that the program made."""

    def __init__(self) -> None:
        self.steps, self.calls = _DependencyGraph(), _DependencyGraph()
        # The position in the document of each distinct kernel, and of each distinct line.
        self.kernels: dict[Code, int] = {}
        self.lines: dict[Line, int] = {}

    def _line(self, line: Line | None) -> int | None:
        return None if line is None else self.lines.setdefault(line, len(self.lines))

    def add_eager(self, event: RanInPyTorch) -> None:
        kind, reason = ("eager", event.reason) if event.reason else ("library", _LIBRARY_CALL)
        shared: Document = {"name": event.name, "line": self._line(event.line)}
        call = self.calls.add(event.read, event.written, **shared)
        self.steps.add(
            event.read, event.written, kind=kind, **shared, reason=reason, ops=[], calls=[call]
        )

    def add_discarded(self, names: Iterable[str]) -> None:
        for name in names:
            details: Document = {"reason": "nothing reads its result", "ops": [], "calls": []}
            self.steps.add((), (), kind="discarded", name=name, line=None, **details)

    def add_flush(self, event: Flushed) -> None:
        """Add a call for each op that the flush computed, and a step for each of its steps."""
        template, entries = event.template, event.trace.entries

        def storage(buffer: int) -> Any:
            """Return a buffer's key in the graphs. A temporary's key is unique to this flush."""
            return event.storages[buffer] if buffer < len(event.storages) else (id(event), buffer)

        calls = {
            at: self.calls.add(
                (
                    storage(s)
                    for s, x in zip(entry.slots, entry.op.operands, strict=False)
                    if x.span
                ),
                (storage(entry.slots[output]) for output in entry.op.outputs),
                name=entry.op.name,
                line=self._line(event.trace.line(at)),
            )
            for at, entry in enumerate(entries)
            if at not in template.unused
        }
        # The bytes that each op would move in eager. Only the first kernel that computes an op
        # counts them as saved. A library op still runs, so it saves nothing.
        uncounted = {at: entries[at].op.traffic for at in calls if at not in template.called}
        first = len(self.steps.nodes)
        for step in template.steps:
            read, written = map(storage, step.read), map(storage, step.written)
            computed: Document = {
                "ops": [_format_op(entries[at]) for at in step.source_ops],
                "calls": [calls[at] for at in step.source_ops],
            }
            if isinstance(step, LibraryStep):
                call = self.calls.nodes[calls[step.source_op]]
                named = {"name": call["name"], "line": call["line"], "reason": _LIBRARY_CALL}
                self.steps.add(read, written, kind="library", **named, **computed)
                continue
            reason = f"ends at: {event.cause}"
            moved = round(step.traffic_share * sum(entries[i].op.traffic for i in step.source_ops))
            self.steps.add(
                read,
                written,
                kind="kernel",
                name=step.code.name,
                line=self._line(event.line),
                reason=f"{step.boundary}; {reason}" if step.boundary else reason,
                **computed,
                kernel=self.kernels.setdefault(step.code, len(self.kernels)),
                flush=first,
                cause=event.cause,
                device=str(event.trace.signature.device),
                moved_bytes=moved,
                saved_bytes=sum(uncounted.pop(at, 0) for at in step.source_ops) - moved,
            )
        for donor, recipient in template.donations:
            self.steps.writers[storage(recipient)] = self.steps.writers.pop(storage(donor))
        # Forget who wrote a dead storage, since its number will be given to another.
        for slot, state in enumerate(event.trace.states):
            if not state & SlotState.ALIVE:
                self.steps.writers.pop(storage(slot), None)
                self.calls.writers.pop(storage(slot), None)
        self.add_discarded(
            entries[at].op.name for at in sorted(template.unused - template.rematerialized)
        )


def _format_op(entry: Entry) -> str:
    """Return text such as `v2: float32[8] = add(v0: float32[8], 1)`, numbered by trace slot."""
    op = entry.op

    def tensor(position: int) -> str:
        layout: Layout = op.layouts[position]
        return f"v{entry.slots[position]}: {layout}"

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        if isinstance(arg, TensorArg):
            return tensor(arg.position)
        return (op.sizes if isinstance(arg, SizeArg) else entry.scalars)[arg.position]

    def text(arg: Any) -> str:
        return f"[{', '.join(map(text, arg))}]" if isinstance(arg, list) else str(arg)

    args, kwargs = op.signature.bind(fill)
    shown = [*map(text, args), *(f"{name}={text(arg)}" for name, arg in kwargs.items())]
    return f"{', '.join(map(tensor, op.outputs))} = {op.name}({', '.join(shown)})"
