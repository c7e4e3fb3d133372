"""The server's side of a session. It passes messages to a worker, and outlives connections."""

import asyncio
import contextlib
import logging
import mmap
import os
import socket
import tempfile
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from ruda_fusion.remote import protocol
from ruda_fusion.remote.protocol import LENGTH, MAX_UNANSWERED, NUMBER
from ruda_fusion.remote.worker import INBOX_BYTES, ServerSettings, place_in_inbox, work

_DIED = "its process on the server has died, perhaps for want of memory"

_log = logging.getLogger(__name__)


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("ruda-fusion inbox"), "r+b")
    return tempfile.TemporaryFile()


class WorkerProcess:
    """A worker, as the server sees it. `processes` is a context of `multiprocessing`."""

    def __init__(self, processes: Any, settings: ServerSettings) -> None:
        self._channel, self._theirs = socket.socketpair()
        with _anonymous_file() as file:
            file.truncate(INBOX_BYTES)
            self._inbox = mmap.mmap(file.fileno(), INBOX_BYTES)
            socket.send_fds(self._channel, [b"."], [file.fileno()])
        self._process = processes.Process(target=work, args=(self._theirs, settings), daemon=True)
        self._writer: asyncio.StreamWriter | None = None
        self._started = asyncio.ensure_future(asyncio.to_thread(self._start))
        # Why it cannot serve, or None once it can.
        self.problem = asyncio.ensure_future(self._greeting())

    def _start(self) -> None:
        with self._theirs:
            self._process.start()

    async def _greeting(self) -> str | None:
        try:
            await asyncio.shield(self._started)
            self._reader, self._writer = await asyncio.open_connection(
                sock=self._channel, limit=protocol.CHUNK_BYTES
            )
            return (await self.receive()).decode() or None
        except (EOFError, OSError) as error:
            return f"a process for a client did not start ({type(error).__name__})"

    def send(self, number: int, message: bytes) -> None:
        assert self._writer is not None
        self._inbox[place_in_inbox(number, len(message))] = message
        self._writer.write(LENGTH.pack(len(message)))

    async def receive(self) -> bytes:
        (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
        return await self._reader.readexactly(length)

    async def stop(self) -> int | None:
        """End the process, which frees all its memory. Returns its exit status."""
        self.problem.cancel()
        with contextlib.suppress(EOFError, OSError):
            await self._started
            self._process.kill()
            await asyncio.to_thread(self._process.join)
        self._writer.transport.abort() if self._writer else self._channel.close()
        self._inbox.close()
        return self._process.exitcode


class Relay:
    """One session. `on_end` is called when it ends, and `finished` is done once its worker has."""

    def __init__(
        self, name: str, worker: WorkerProcess, resume_seconds: float, on_end: Callable[[], Any]
    ) -> None:
        self._name, self._worker, self._resume_seconds = name, worker, resume_seconds
        self._on_end = on_end
        # How many messages have gone to the worker, and how many it has answered.
        self._received = self._answered = 0
        self._replies: deque[bytes] = deque(maxlen=MAX_UNANSWERED)
        self._has_replies = asyncio.Event()
        self._connection: ServerConnection | None = None
        self._ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._expiry = self._expire_later(resume_seconds + protocol.CONNECT_SECONDS)
        self.finished = asyncio.ensure_future(self._live())

    def can_resume(self, wanted: int) -> bool:
        """Whether it has every reply from this number on."""
        return self._answered - len(self._replies) <= wanted <= self._answered

    def end(self, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(reason)
            self._on_end()

    async def serve(self, connection: ServerConnection, wanted: int) -> None:
        """Serve one connection, which wants the replies from this number on."""
        if self._ending.done():
            return await connection.close(protocol.SESSION_OVER, self._ending.result()[:120])
        if self._connection:  # it has dropped, unseen so far
            self._connection.transport.abort()
        self._connection = connection
        self._expiry.cancel()
        sender = asyncio.ensure_future(self._send_replies(connection, wanted))
        try:
            while True:
                message = await connection.recv()
                if not self._received:
                    await asyncio.wait([self._worker.problem])
                self._pass_on(message)
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code == CloseCode.NORMAL_CLOSURE:
                self.end("the client has left")
            elif closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                self.end(f"a message has more than {protocol.MAX_MESSAGE_BYTES >> 20} MB")
        finally:
            sender.cancel()
            if self._connection is connection and not self._ending.done():
                _log.info(
                    "%s has dropped, and may resume for %g s", self._name, self._resume_seconds
                )
                self._connection, self._expiry = None, self._expire_later(self._resume_seconds)

    def _pass_on(self, message: str | bytes) -> None:
        if self._ending.done():
            return None
        if isinstance(message, str) or len(message) < NUMBER.size:
            return self.end("a message has no number")
        (number,) = NUMBER.unpack_from(message)
        if number > self._received:
            self.end("a message is out of order")
        elif number - self._answered >= MAX_UNANSWERED:
            self.end(f"more than {MAX_UNANSWERED} messages are unanswered")
        elif number == self._received:  # an older one has been sent again
            self._received += 1
            self._worker.send(number, message)

    async def _send_replies(self, connection: ServerConnection, number: int) -> None:
        with contextlib.suppress(ConnectionClosed):
            while self.can_resume(number):
                if number == self._answered:
                    self._has_replies.clear()
                    await self._has_replies.wait()
                else:
                    await connection.send(self._replies[number - self._answered])
                    number += 1
            self.end(f"more than {MAX_UNANSWERED} replies are unread")

    async def _collect_replies(self) -> None:
        if problem := await self._worker.problem:
            return self.end(problem)
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._replies.append(await self._worker.receive())
                self._answered += 1
                self._has_replies.set()
        self.end(_DIED)

    async def _live(self) -> None:
        collector = asyncio.ensure_future(self._collect_replies())
        reason = await self._ending
        collector.cancel()
        self._expiry.cancel()
        status = await self._worker.stop()
        detail = f" (exit status {status})" if reason == _DIED else ""
        _log.info("%s has ended: %s%s", self._name, reason, detail)
        if self._connection:
            await self._connection.close(protocol.SESSION_OVER, reason[:120])

    def _expire_later(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self.end, "the client is gone")
