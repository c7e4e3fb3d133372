"""A journal as plain data. This is the JSON format, and the other formats are drawn from it."""

from collections.abc import Iterable
from typing import Any

from ruda_fusion.program.events import Discarded, Flushed, RanInPyTorch
from ruda_fusion.program.plan import Code, Invocation
from ruda_fusion.program.trace import Entry, Layout, ScalarArg, SizeArg, TensorArg
from ruda_fusion.report.journal import Journal

FORMAT = "ruda-fusion dump"
VERSION = 1

Document = dict[str, Any]


def describe(journal: Journal) -> Document:
    steps = _Steps()
    for event in journal.events:
        if isinstance(event, Flushed):
            steps.add_flush(event)
        elif isinstance(event, Discarded):
            steps.add_discarded(event.names)
        else:
            steps.add_eager(event)
    reasons = journal.stats.eager_reasons.most_common()
    return {
        "format": FORMAT,
        "version": VERSION,
        "stats": journal.stats.counts(),
        "eager_reasons": [
            {"op": op, "reason": why, "count": count} for (op, why), count in reasons
        ],
        "forgotten_events": journal.forgotten,
        "steps": steps.steps,
        "kernels": [{"name": code.name, "source": code.source} for code in steps.kernels],
    }


class _Steps:
    def __init__(self) -> None:
        self.steps: list[Document] = []
        self.kernels: dict[Code, int] = {}
        self._writers: dict[Any, int] = {}

    def _add(self, kind: str, read: Iterable[Any], written: Iterable[Any], **details: Any) -> None:
        inputs = sorted({self._writers[storage] for storage in read if storage in self._writers})
        self._writers.update(dict.fromkeys(written, len(self.steps)))
        self.steps.append({"kind": kind, "inputs": inputs, **details})

    def add_eager(self, event: RanInPyTorch) -> None:
        kind, reason = ("eager", event.reason) if event.reason else ("library", "a library call")
        self._add(kind, event.read, event.written, name=event.name, reason=reason, ops=[])

    def add_discarded(self, names: Iterable[str]) -> None:
        for name in names:
            self._add("discarded", (), (), name=name, reason="nothing reads its result", ops=[])

    def add_flush(self, event: Flushed) -> None:
        template, entries = event.template, event.trace.entries

        def storage(buffer: int) -> Any:
            return event.storages[buffer] if buffer < len(event.storages) else (id(event), buffer)

        for launch in template.steps:
            if isinstance(launch, Invocation):
                entry, read = entries[launch.origin], (x.buffer for x in launch.operands)
                details = {"name": entry.op.name, "reason": "a library call", "ops": [_op(entry)]}
                self._add("library", map(storage, read), map(storage, launch.written), **details)
                continue
            reason = f"ends at: {event.cause}"
            self._add(
                "kernel",
                map(storage, launch.read),
                map(storage, launch.written),
                name=launch.code.name,
                reason=f"{launch.boundary}; {reason}" if launch.boundary else reason,
                ops=[_op(entries[at]) for at in launch.origins],
                kernel=self.kernels.setdefault(launch.code, len(self.kernels)),
            )
        for giver, taker in template.moves:
            self._writers[storage(taker)] = self._writers.pop(storage(giver))
        self.add_discarded(entries[at].op.name for at in sorted(template.unused - template.carried))


def _op(entry: Entry) -> str:
    """As in `v2: float32[8] = add(v0: float32[8], 1)`. Each flush numbers its storages anew."""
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

    args, kwargs = op.form.bind(fill)
    shown = [*map(text, args), *(f"{name}={text(arg)}" for name, arg in kwargs.items())]
    return f"{', '.join(map(tensor, op.outputs))} = {op.name}({', '.join(shown)})"
