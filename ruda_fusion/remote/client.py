"""The runtime that turns the device's work into commands for a server."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.remote import codec, ops
from ruda_fusion.remote.link import Exchange, Link
from ruda_fusion.remote.protocol import CHUNK_BYTES, MAX_TRACES, MAX_UNANSWERED, Buffer
from ruda_fusion.remote.ticket import Ticket
from ruda_fusion.remote.uploads import MIN_STORED_BYTES, Uploads
from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.replay.saved.calls import decode_dtype
from ruda_fusion.tensors.runtime import Runtime
from ruda_fusion.tensors.traces import TraceForm, TraceRun
from ruda_fusion.trace.ops import Layout

# Small uploads wait for other work to travel with, until they make so many commands or a chunk.
MAX_QUEUED = 1024


@dataclass
class SentTrace:
    """A trace that the server knows by this number, and the words of its latest run."""

    number: int
    words: codec.Words | int = 0


class RemoteRuntime(Runtime):
    """One session with a server."""

    def __init__(self, ticket: Ticket) -> None:
        self.link = Link(ticket)
        self._uploads = Uploads(self.link)
        # The commands that have not been posted, and their bytes.
        self._commands: list[list[Any]] = []
        self._blobs: list[Buffer] = []
        self._queued_bytes = 0
        # Whether one of those commands may read what an upload writes.
        self._has_work = False
        self._traces: OrderedDict[TraceForm, SentTrace] = OrderedDict()
        self._definitions = 0
        try:
            server, digests = self._ask(["open"])
        except BaseException:
            self.link.close()
            raise
        self.name, self.is_gpu = server["name"], server["is_gpu"]
        self.missing_types = tuple(map(decode_dtype, server["missing_types"]))
        self.link.resume_seconds = server["resume_seconds"]
        if server["stores"]:
            self._uploads.use_store(digests)

    def knows(self, func: Any) -> bool:
        return func.namespace == "aten" and ops.is_listed(func)

    def takes(self, step: RecordedOp) -> bool:
        self.check_types(step)
        return codec.can_encode(step)

    def run(self, run: TraceRun, dead: Sequence[int]) -> None:
        self._queue_run("run", run, codec.encode_ascending(dead))

    def free(self, slots: Sequence[int]) -> None:
        if slots:
            self._commands.append(["free", codec.encode_ascending(slots)])

    def grow(self, slot: int, nbytes: int) -> None:
        self._commands.append(["grow", slot, nbytes])

    def seed(self, seed: int) -> None:
        if self._commands and self._commands[-1][0] == "seed":
            self._commands.pop()
        self._commands.append(["seed", seed])

    def set_generator_state(self, state: bytes) -> None:
        self._commands.append(["set_state", state.hex()])

    def submit(self) -> None:
        if self._commands:
            self._post()
            self.link.flush()

    def write(self, slot: int, data: memoryview, is_parameter: bool) -> None:
        if len(data) >= MIN_STORED_BYTES:
            self.submit()
            return self._uploads.write(slot, data, is_parameter)
        uninterrupted(lambda: self._queue(["write", slot, 0, len(data), False], bytes(data)))
        if self._queued_bytes >= CHUNK_BYTES or len(self._commands) >= MAX_QUEUED:
            self.submit()

    def read(self, slot: int, start: int, into: memoryview) -> None:
        """The requests for a large tensor's chunks overlap, so it costs about one round trip."""
        asked: deque[tuple[Exchange, memoryview]] = deque()
        for at in range(0, len(into), CHUNK_BYTES):
            part = into[at : at + CHUNK_BYTES]
            asked.append((self._post(["read", slot, start + at, len(part)]), part))
            is_last = at + CHUNK_BYTES >= len(into)
            while len(asked) > (0 if is_last else MAX_UNANSWERED - 1):
                exchange, part = asked.popleft()
                part[:] = self._answer(exchange)[1]
        self.link.counts["round_trips"] += 1

    def run_for_layouts(self, run: TraceRun, slots: Sequence[int]) -> list[Layout]:
        uninterrupted(lambda: self._queue_run("measure", run, slots))
        layouts, _ = self._ask(None)
        return [Layout(tuple(a), tuple(b), decode_dtype(dtype)) for a, b, dtype in layouts]

    def generator_state(self) -> bytes:
        return bytes(self._ask(["get_state"])[1])

    def synchronize(self) -> None:
        self._ask(["synchronize"])

    def empty_cache(self) -> None:
        self._ask(["empty_cache"])

    def counts(self) -> dict[str, int]:
        own = {**self.link.counts, "traces_sent": self._definitions}
        served, _ = self._ask(["count"])
        self.link.counts["round_trips"] -= 1
        return own | served

    def close(self) -> None:
        self.link.close()

    def _queue(self, command: list[Any], blob: Buffer) -> None:
        self._commands.append(command)
        self._blobs.append(blob)
        self._queued_bytes += len(blob)

    def _queue_run(self, verb: str, run: TraceRun, slots: Sequence[int]) -> None:
        """Both sides follow the words of each trace, so no signal may interrupt this."""
        traces, words = self._traces, codec.words_of(run)
        if (sent := traces.get(run.form)) is None:
            is_full = len(traces) == MAX_TRACES
            number = traces.popitem(last=False)[1].number if is_full else len(traces)
            sent = traces[run.form] = SentTrace(number)
            self._commands.append(["define", number, codec.encode_form(run.form)])
            self._definitions += 1
        traces.move_to_end(run.form)
        self._commands.append([verb, sent.number, codec.encode_changes(words, sent.words), slots])
        sent.words, self._has_work = words, True

    def _post(self, last: list[Any] | None = None) -> Exchange:
        """Post the queued commands as one message. The reply is to the `last`, if there is one."""
        if (last or self._has_work) and not self.link.is_over:
            self._uploads.finish()
        self._commands += filter(None, [last])
        exchange = self.link.post(self._commands, self._blobs)
        self._queued_bytes, self._has_work = 0, False
        return exchange

    def _ask(self, command: list[Any] | None) -> tuple[Any, memoryview]:
        answer = self._answer(self._post(command))
        self.link.counts["round_trips"] += 1
        return answer

    def _answer(self, exchange: Exchange) -> tuple[Any, memoryview]:
        document, data = self.link.wait(exchange)
        if error := document.get("error"):
            raise (torch.OutOfMemoryError if document["is_out_of_memory"] else RuntimeError)(error)
        return document.get("value"), data
