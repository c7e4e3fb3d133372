"""The process behind one client. It holds none of the server's secrets, and no other's memory.

The server puts each message into the inbox, which is memory that the two share, and sends its
length over a socket. Each reply comes back over that socket, after its length. So does the worker's
greeting, which is empty, or else says why it cannot serve.
"""

import contextlib
import itertools
import mmap
import os
import signal
import socket
from pathlib import Path
from typing import NamedTuple

from ruda_fusion.remote.protocol import LENGTH, MAX_MESSAGE_BYTES, MAX_UNANSWERED

# What a worker imports, PyTorch's meta kernels included. A fork server does so once for all.
MODULES = ["ruda_fusion.remote.session", "torch._dynamo"]
# The inbox has a place for each message that may be unanswered. Only the pages in use take memory.
INBOX_BYTES = MAX_UNANSWERED * MAX_MESSAGE_BYTES


class ServerSettings(NamedTuple):
    """The options of `ruda-fusion serve` that concern the sessions."""

    device: str | None
    backend: str | None
    numerics: str | None
    max_clients: int
    # For each client. None leaves it to the device.
    memory_bytes: int | None
    resume_seconds: float
    uploads: Path
    store_bytes: int


def place_in_inbox(number: int, length: int) -> slice:
    start = number % MAX_UNANSWERED * MAX_MESSAGE_BYTES
    return slice(start, start + length)


def work(channel: socket.socket, settings: ServerSettings) -> None:
    """Serve one session, until the server closes the channel."""
    # Ctrl-C reaches the whole group of processes, and is for the server to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # standard output is the ticket's
    channel.setblocking(True)
    for name in MODULES:
        __import__(name)
    from ruda_fusion import context
    from ruda_fusion.remote.session import Session, find_device

    with contextlib.suppress(ConnectionError):
        _, (descriptor,), *_ = socket.recv_fds(channel, 1, 1)
        inbox, session = memoryview(mmap.mmap(descriptor, INBOX_BYTES)), None
        try:
            device = find_device(settings.device)
            context.fuse(backend=settings.backend, numerics=settings.numerics)
        except ValueError as error:
            return _send(channel, str(error).encode())
        context.engine.is_available()
        _send(channel, b"")
        for number in itertools.count():
            if len(length := channel.recv(LENGTH.size, socket.MSG_WAITALL)) < LENGTH.size:
                return None
            # A worker that waits for a client takes none of the device's memory.
            session = session or Session(settings, device)
            _send(channel, session.reply_to(inbox[place_in_inbox(number, *LENGTH.unpack(length))]))


def _send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(LENGTH.pack(len(message)) + message)
