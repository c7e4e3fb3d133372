"""The process behind one client. It holds none of the server's secrets, and no other's memory.

It talks to the server over a pair of sockets, on which each message follows its length. Its first
message says that it is ready, or else why it cannot be.
"""

import contextlib
import os
import signal
import socket
from pathlib import Path
from typing import NamedTuple

from ruda_fusion.remote.protocol import LENGTH

# What a worker imports, PyTorch's meta kernels included. A fork server does so once for all.
MODULES = ["ruda_fusion.remote.session", "torch._dynamo"]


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


def work(channel: socket.socket, settings: ServerSettings) -> None:
    """Serve one session, until the server closes the channel."""
    # Ctrl-C reaches the whole group of processes, and is for the server to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # standard output is the ticket's
    channel.setblocking(True)
    for name in MODULES:
        __import__(name)
    from ruda_fusion import context
    from ruda_fusion.remote.session import Session, find_device, limit_memory

    with contextlib.suppress(ConnectionError, EOFError):
        try:
            device = find_device(settings.device)
            context.fuse(backend=settings.backend, numerics=settings.numerics)
        except ValueError as error:
            return _send(channel, str(error).encode())
        context.engine.is_available()
        _send(channel, b"")
        message = _receive(channel)
        session = Session(settings, device, limit_memory(device, settings.memory_bytes))
        while True:
            _send(channel, session.reply_to(message))
            message = _receive(channel)


def _send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(LENGTH.pack(len(message)) + message)


def _receive(channel: socket.socket) -> bytearray:
    return _receive_exactly(channel, *LENGTH.unpack(_receive_exactly(channel, LENGTH.size)))


def _receive_exactly(channel: socket.socket, count: int) -> bytearray:
    left = memoryview(data := bytearray(count))
    while left:
        if not (received := channel.recv_into(left, 0, socket.MSG_WAITALL)):
            raise EOFError
        left = left[received:]
    return data
