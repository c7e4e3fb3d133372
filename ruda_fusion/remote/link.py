"""A client's session with a server. It outlives connections, and loses and repeats no message."""

import atexit
import contextlib
import os
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.remote import protocol
from ruda_fusion.remote.connection import Connection, Refused
from ruda_fusion.remote.ticket import Ticket

# While the program is busy elsewhere, a thread answers pings and resumes, this often.
IDLE_SECONDS = 0.5
RETRY_SECONDS, PARTING_SECONDS = 0.25, 2
_CLOSED = "has been left, by torch.remote.close()"


@dataclass(eq=False)
class Exchange:
    """A message, and its reply once that has come."""

    number: int
    message: bytes
    reply: tuple[dict[str, Any], memoryview] | None = None


class Link:
    """Sends messages in order. Once the session is over, whatever would wait raises."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        # The thread that keeps the session alive calls this too.
        self.on_idle: Callable[[], None] = lambda: None
        # For how long it tries to resume. The server has the last word on this.
        self.resume_seconds: float = protocol.CONNECT_SECONDS
        self.counts = Counter(bytes_sent=0, bytes_received=0, round_trips=0, reconnections=0)
        self._headers = {
            protocol.VERSIONS_HEADER: protocol.versions(),
            protocol.SESSION_HEADER: secrets.token_hex(16),
        }
        self._unanswered: deque[Exchange] = deque()
        # How many messages have been posted, and the number of the next one to send.
        self._posted = self._next = 0
        self._lock, self._process = threading.Lock(), os.getpid()
        self._dropped_at: float | None = None
        # Why the session is over, as a phrase about the server.
        self._ending: str | None = None
        self._connection: Connection | None = None
        try:
            self._connection = Connection(ticket, self._headers, protocol.CONNECT_SECONDS)
        except Refused as refusal:
            self._ending = str(refusal)
        except OSError as error:
            self._ending = f"cannot be reached ({_cause(error)}); is it running, and the tunnel?"
        self.check()
        protocol.keep_freed_blocks()
        threading.Thread(target=self._keep_alive, daemon=True).start()
        atexit.register(self.close)

    @property
    def is_over(self) -> bool:
        return self._ending is not None

    def check(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("a forked process cannot use the remote device of its parent")
        if self._ending is not None:
            raise ConnectionError(f"the server at {self.ticket.address} {self._ending}")

    def post(self, commands: list[Any], blobs: list[protocol.Buffer]) -> Exchange:
        """Queue a message, as soon as few enough are unanswered. It empties both lists."""

        def queue() -> None:
            self._unanswered.append(exchange)
            self._posted += 1
            del commands[:], blobs[:]

        if self.is_over:
            del commands[:], blobs[:]
        self._work(lambda: len(self._unanswered) < protocol.MAX_UNANSWERED)
        exchange = Exchange(self._posted, protocol.pack(self._posted, commands, blobs))
        uninterrupted(queue)
        return exchange

    def flush(self) -> None:
        self._work(lambda: True)

    def wait(self, exchange: Exchange) -> tuple[dict[str, Any], memoryview]:
        self._work(lambda: exchange.reply is not None)
        assert exchange.reply is not None
        return exchange.reply

    def close(self) -> None:
        if self._process != os.getpid():
            return
        was_open, self._ending = not self.is_over, self._ending or _CLOSED
        with self._lock:
            # After Ctrl-C there is no connection, and the server would keep the memory for a while.
            if was_open and self._connection is None:
                with contextlib.suppress(OSError, Refused):
                    self._connection = self._resume(PARTING_SECONDS)
            self._hang_up()
        atexit.unregister(self.close)

    def _work(self, is_done: Callable[[], bool]) -> None:
        """Send what is posted, and take in replies until the condition holds."""
        self.check()
        with self._lock:
            while self._ending is None:
                if self._try(is_done):
                    return
            self._hang_up()
        self.check()

    def _keep_alive(self) -> None:
        while self._ending is None:
            time.sleep(IDLE_SECONDS)
            self.on_idle()
            if self._lock.acquire(blocking=False):
                try:
                    self._try(lambda: True, polls=True)
                finally:
                    self._lock.release()
        self.close()

    def _try(self, is_done: Callable[[], bool], polls: bool = False) -> bool:
        """One attempt, on the present connection or a new one. Returns whether it is done."""
        # An interrupt may leave half a frame behind, so the connection is kept only on success.
        connection, self._connection = self._connection, None
        try:
            if self._ending is None:
                connection = connection or self._resume(self.resume_seconds)
                while exchange := self._first_unsent():
                    connection.send(exchange.message)
                    self._next = exchange.number + 1
                    self.counts["bytes_sent"] += len(exchange.message)
                    polls = polls or len(exchange.message) >= protocol.CHUNK_BYTES
                if polls:
                    self._receive(connection, wait=False)
                while not is_done() and self._ending is None:
                    self._receive(connection, wait=True)
            self._connection, connection = connection, None
            return self._ending is None
        except Refused as refusal:
            self._ending = str(refusal)
        except OSError as error:
            self._note_drop(error)
        finally:
            if connection:
                connection.abort()
        return False

    def _first_unsent(self) -> Exchange | None:
        first = self._unanswered[0].number if self._unanswered else self._next
        position = max(self._next - first, 0)
        return self._unanswered[position] if position < len(self._unanswered) else None

    def _receive(self, connection: Connection, wait: bool) -> None:
        messages = connection.receive(wait)
        # A line that connects, and always drops before anything gets through, is not restored.
        if connection.has_heard or not self._unanswered:
            self._dropped_at = None
        for message in messages:
            self.counts["bytes_received"] += len(message)
            if protocol.NUMBER.unpack_from(message)[0] != self._unanswered[0].number:
                raise Refused("has sent a reply out of order")
            document, _ = self._unanswered[0].reply = protocol.unpack(message)
            if "refused" in document:
                self._ending = f"has ended this session: {document['refused']}"
            self._unanswered.popleft().message = b""

    def _resume(self, timeout: float) -> Connection:
        # `post` may run meanwhile, so the count is read first.
        posted = self._posted
        self._next = self._unanswered[0].number if self._unanswered else posted
        headers = self._headers | {protocol.RESUME_HEADER: str(self._next)}
        connection = Connection(self.ticket, headers, min(timeout, protocol.CONNECT_SECONDS))
        self.counts["reconnections"] += 1
        return connection

    def _note_drop(self, error: OSError) -> None:
        if self._dropped_at is None:
            self._dropped_at = time.monotonic()
        elif time.monotonic() - self._dropped_at < self.resume_seconds:
            time.sleep(RETRY_SECONDS)
        else:
            self._ending = (
                f"was lost, and has not come back in {self.resume_seconds:g} seconds "
                f"({_cause(error)}). Its tensors are gone; device(ticket) starts a new session"
            )

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        self._unanswered.clear()
        if connection:
            connection.close()


def _cause(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__
