"""Builds two graphs from events: the steps that ran, and the ops as the program called them."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ruda_fusion.report.arithmetic import flops_of
from ruda_fusion.report.places import SourcePlaces
from ruda_fusion.report.text import format_call, format_entry
from ruda_fusion.trace.events import Discarded, Event, Flushed, RanInPyTorch, Recorded, Replayed
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import Layout, traffic_of
from ruda_fusion.trace.plan import Code, KernelStep, LibraryStep
from ruda_fusion.trace.trace import SlotState, Trace

# One item of any of a document's lists.
Record = dict[str, Any]

# A plan is shown again for each new set of sizes, until replays have made this many steps.
MAX_REPLAYED_STEPS = 8192

# The reasons of the steps that the stats do not count as eager ops.
LIBRARY_CALL = "a library call"
SCALAR_READ = "Python reads the value"
RANDOM_DRAW = "a random draw"
RECORDED_CALL = "it ran in PyTorch, to be recorded for replay"

# Of the ops that count nowhere, these read a value, these compute nothing, and the others draw.
_READS = {"_local_scalar_dense": "item", "equal": "equal", "is_nonzero": "is_nonzero"}
_BOOKKEEPING = ("resize_", "resize_as_", "record_stream", "is_pinned")


class _DependencyGraph:
    """A list of nodes. A node's inputs are the nodes that last wrote the storages it reads."""

    def __init__(self) -> None:
        self.nodes: list[Record] = []
        self.writers: dict[Any, int] = {}

    def add(self, read: Iterable[Any], written: Iterable[Any], **details: Any) -> int:
        inputs = sorted({self.writers[storage] for storage in read if storage in self.writers})
        self.writers.update(dict.fromkeys(written, len(self.nodes)))
        self.nodes.append({**details, "inputs": inputs})
        return len(self.nodes) - 1


class StepGraphs:
    """A document's "steps", "calls" and "plans".

    If `is_brief`, it leaves out what only a reader needs: ops as text, and a plan's other sizes.
    """

    def __init__(self, events: Iterable[Event], places: SourcePlaces, is_brief: bool) -> None:
        self._steps, self._calls = _DependencyGraph(), _DependencyGraph()
        self._places, self._is_brief = places, is_brief
        self.steps, self.calls, self.plans = self._steps.nodes, self._calls.nodes, list[Record]()
        # The position in the document of each distinct kernel.
        self.kernels: dict[Code, int] = {}
        # By the number of a range in a profile: the steps that ran in it, in order.
        self.ranges: dict[int, list[Record]] = {}
        # By the id of a replay's plans, and then by their numbers: what stands for those.
        self._shown: dict[int, dict[Hashable, tuple[Record, list[Record]]]] = {}
        # The calls of the matmuls that generated kernels have computed.
        self._multiplied: set[int] = set()
        self._room = MAX_REPLAYED_STEPS
        for event in events:
            self._add(event)

    def _add(self, event: Event) -> None:
        if isinstance(event, Discarded):
            return self._add_discarded([event.name])
        first = len(self.steps)
        if isinstance(event, Flushed):
            self._add_flush(event)
        elif isinstance(event, RanInPyTorch):
            self._add_eager(event)
        elif isinstance(event, Recorded):
            self._add_recorded(event)
        ran = self._add_replay(event) if isinstance(event, Replayed) else self._ran_since(first)
        if event.range:
            self.ranges.setdefault(event.range, []).extend(ran)

    def _ran_since(self, first: int) -> list[Record]:
        return [step for step in self.steps[first:] if step["calls"]]

    def _add_discarded(self, names: Iterable[str]) -> None:
        for name in names:
            details: Record = {"reason": "nothing reads its result", "ops": [], "calls": []}
            self._steps.add((), (), kind="discarded", name=name, line=None, **details)

    def _add_eager(self, event: RanInPyTorch) -> None:
        name, reason, read = event.name, event.reason, event.read
        if name in _BOOKKEEPING:
            return
        if not event.is_counted:
            name, reason = _READS.get(name, name), SCALAR_READ if name in _READS else RANDOM_DRAW
            # A draw reads nothing of what it fills, and a new storage may have a dead one's number.
            read = tuple(storage for storage in read if storage not in event.written)
        details: Record = {"ops": []}
        if event.device and self._is_brief:
            details["device"] = event.device
        elif event.device:
            operands = [Layout(*own) for own in event.operands]
            results = [Layout(*own) for own in event.results]
            details = _work(event.device, name, operands, results)
            details["ops"] = [format_call(name, operands, results)]
        call = self._calls.add(read, event.written, name=name, **self._places.origin(event.line))
        self._add_unfused(read, event.written, call, reason, event.line, details)

    def _add_unfused(
        self,
        read: Iterable[Any],
        written: Iterable[Any],
        call: int,
        reason: str | None,
        line: Line | None,
        details: Record,
    ) -> None:
        """Add the step of one op that ran in PyTorch. Only a library call has no reason."""
        self._steps.add(
            read,
            written,
            kind="eager" if reason else "library",
            name=self.calls[call]["name"],
            line=self.calls[call]["line"],
            reason=reason or LIBRARY_CALL,
            calls=[call],
            **self._main_origin([call]),
            within=line and line.within,
            **details,
        )

    def _add_recorded(self, event: Recorded) -> None:
        self._forget_writers()
        name, line = event.callee.name, event.line
        call = self._calls.add((), (), name=name, **self._places.origin(line))
        self._add_unfused((), (), call, RECORDED_CALL, line, {"ops": [], "recorded": True})

    def _add_replay(self, event: Replayed) -> list[Record]:
        """Returns the steps that stand for this replay, which may be those of an earlier one."""
        self._forget_writers()
        shown = self._shown.setdefault(id(event.plans), {})
        knows_sizes = event.has_symbols and not self._is_brief
        numbers = tuple(map(tuple, event.numbers())) if knows_sizes and event.numbers else ()
        if numbers not in shown and (not shown or self._room > 0):
            shown[numbers] = self._add_plan(event, numbers)
        plan, steps = shown.get(numbers) or next(reversed(shown.values()))
        plan["runs"] += 1
        plan["other_sizes"] |= event.has_symbols and not (numbers and numbers in shown)
        return steps

    def _add_plan(
        self, event: Replayed, numbers: Sequence[Sequence[int]]
    ) -> tuple[Record, list[Record]]:
        """Add a replay's steps, with these numbers in its traces if there are any."""
        first = len(self.steps)
        for flush, own in itertools.zip_longest(event.plans, numbers):
            self._add_flush(flush._replace(trace=_resized(flush.trace, own)) if own else flush)
        self._forget_writers()
        steps = self._ran_since(first)
        for step in steps:
            step["plan"] = len(self.plans)
        self._room -= len(steps)
        self.plans.append({"name": event.callee.name, "runs": 0, "other_sizes": False})
        return self.plans[-1], steps

    def _forget_writers(self) -> None:
        """A replay numbers its storages apart, and its results may get the numbers of dead ones."""
        self._steps.writers.clear()
        self._calls.writers.clear()

    def _add_flush(self, event: Flushed) -> None:
        """Add a call for each op that the flush computed, and a step for each of its steps."""
        template, entries, first = event.template, event.trace.entries, len(self.steps)

        def storage(buffer: int) -> Any:
            """Return a buffer's key in the graphs. A temporary's key is unique to this flush."""
            return event.storages[buffer] if buffer < len(event.storages) else (first, buffer)

        calls = {
            at: self._calls.add(
                (storage(s) for s, x in zip(slots, op.operands, strict=False) if x.span),
                (storage(slots[output]) for output in op.outputs),
                name=op.name,
                **self._places.origin(event.trace.line(at)),
            )
            for at, (op, slots, *_) in enumerate(entries)
            if at not in template.unused
        }
        # The bytes that each op would move in eager. Only the first kernel that computes an op
        # counts them as saved. A library op still runs, so it saves nothing.
        uncounted = {at: entries[at].op.traffic for at in calls if at not in template.called}
        for step in template.steps:
            read, written = map(storage, step.read), map(storage, step.written)
            texts = [] if self._is_brief else [format_entry(entries[i]) for i in step.source_ops]
            if isinstance(step, LibraryStep):
                details = _library_work(event, step)
                details.update(ops=texts, flush=first)
                reason, line = _why_unfused(event, step), event.trace.line(step.source_op)
                self._add_unfused(read, written, calls[step.source_op], reason, line, details)
                continue
            details = self._kernel_details(event, step, [calls[at] for at in step.source_ops])
            saved = sum(uncounted.pop(at, 0) for at in step.source_ops) - details["moved_bytes"]
            self._steps.add(read, written, **details, ops=texts, flush=first, saved_bytes=saved)
        for donor, recipient in template.donations:
            self._steps.writers[storage(recipient)] = self._steps.writers.pop(storage(donor))
        # Forget who wrote a dead storage, since its number will be given to another.
        for slot, state in enumerate(event.trace.states):
            if not state & SlotState.ALIVE:
                self._steps.writers.pop(storage(slot), None)
                self._calls.writers.pop(storage(slot), None)
        unneeded = sorted(template.unused - template.rematerialized)
        self._add_discarded(entries[at].op.name for at in unneeded)

    def _kernel_details(self, event: Flushed, step: KernelStep, calls: list[int]) -> Record:
        ops = [event.trace.entries[at].op for at in step.source_ops]
        reason = f"ends at: {event.cause}"
        details: Record = {
            "kind": "kernel",
            "name": step.code.name,
            "line": self._places.line(event.line),
            "reason": f"{step.boundary}; {reason}" if step.boundary else reason,
            "calls": calls,
            "within": event.line and event.line.within,
            "kernel": self.kernels.setdefault(step.code, len(self.kernels)),
            "cause": event.cause,
            "device": event.device or str(event.trace.signature.device),
            "moved_bytes": round(step.traffic_share * sum(op.traffic for op in ops)),
        }
        if ops and ops[-1].outputs:
            details["result"] = str(ops[-1].layouts[ops[-1].outputs[0]])
        # Beside a matmul, the other ops of a kernel take no time. A kernel that only reads its
        # result may have the matmul among its ops too, but the first kernel is the one that works.
        flops = {
            at: flops_of(op.name, op.operands, op.results)
            for at, op in zip(calls, ops, strict=True)
        }
        main = [at for at in calls if flops[at] and at not in self._multiplied]
        if main:
            self._multiplied.update(main)
            details["flops"] = sum(flops[at] for at in main)
        main = main or [at for at in calls if not flops[at]] or calls
        return details | {"main_calls": main} | self._main_origin(main)

    def _main_origin(self, calls: list[int]) -> Record:
        """The keys that say where most of these calls come from."""
        origins = [self.calls[at] for at in calls]

        def commonest(key: str, among: list[Record]) -> Any:
            known = Counter(own[key] for own in among if own[key] is not None)
            return max(known, key=known.__getitem__, default=None)

        module = commonest("module", origins)
        inside = [own for own in origins if own["module"] == module]
        line = commonest("line", inside)
        gradient = any(own["gradient"] for own in inside if own["line"] == line)
        return {"main_line": line, "module": module, "gradient": gradient}


def _why_unfused(event: Flushed, step: LibraryStep) -> str | None:
    op = event.trace.entries[step.source_op].op
    is_draw = op.opaque and not op.library
    return event.eager_reasons.get(step.source_op) or (RANDOM_DRAW if is_draw else None)


def _library_work(event: Flushed, step: LibraryStep) -> Record:
    op = event.trace.entries[step.source_op].op
    results = [op.layouts[at] for at in op.outputs]
    return _work(str(op.signature.device), op.name, op.operands, results)


def _work(device: str, name: str, operands: Sequence[Layout], results: Sequence[Layout]) -> Record:
    """The keys that say how much an op that ran in PyTorch had to do."""
    work: Record = {"device": device, "moved_bytes": traffic_of(name, operands, results)}
    if results:
        work["result"] = str(results[0])
    if flops := flops_of(name, operands, results):
        work["flops"] = flops
    return work


def _resized(trace: Trace, numbers: Sequence[int]) -> Trace:
    """The trace with other `numbers()`."""
    source, entries = iter(numbers), []
    for entry in trace.entries:
        own = tuple(itertools.islice(source, len(entry.op.numbers)))
        offsets = tuple(itertools.islice(source, len(entry.offsets)))
        op = entry.op if own == entry.op.numbers else entry.op.with_numbers(own)
        entries.append(entry._replace(op=op, offsets=offsets))
    return trace._replace(entries=tuple(entries))
