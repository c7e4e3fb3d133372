"""A server on loopback, and a proxy before it that delays, counts and drops. Tests use both."""

import contextlib
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


class Served:
    """`ruda-fusion serve` in a process of its own, with its secrets and its log in `folder`."""

    def __init__(self, folder, *options, device="cpu"):
        self.folder, self.log = Path(folder), Path(folder) / "log"
        command = [sys.executable, "-m", "ruda_fusion", "serve", "--port", "0"]
        command += ["--device", device] if device else []
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--state", self.folder / "state", *options],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.ticket = self.process.stdout.readline().strip()
        assert self.ticket, self.log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=30)


class Proxy:
    """Passes connections on to a ticket's server. A round trip through it takes `delay` seconds."""

    def __init__(self, ticket, delay=0.0):
        self.delay, self._target = delay, ("127.0.0.1", int(re.search(r":(\d+)/", ticket)[1]))
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.ticket = re.sub(r":\d+/", f":{self._listener.getsockname()[1]}/", ticket)
        # The bytes that clients have sent, TLS included, and those that they have received.
        self.sent = self.received = 0
        # While it is down it takes no connection, and while it is mute it swallows all bytes.
        self.is_down = self.is_mute = False
        # If set, it is given the count of all bytes so far, and says whether to cut there.
        self.cuts_at = None
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        """Drop every connection, with whatever is under way."""
        sockets, self._sockets = self._sockets, []
        for own in sockets:
            with own, contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            self._sockets.append(client)
            try:
                if self.is_down:
                    raise ConnectionRefusedError
                self._sockets.append(server := socket.create_connection(self._target))
                for source, target, count in (
                    (client, server, "sent"),
                    (server, client, "received"),
                ):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line = queue.SimpleQueue()
                    threading.Thread(
                        target=self._read, args=(source, line, count), daemon=True
                    ).start()
                    threading.Thread(target=self._write, args=(line, target), daemon=True).start()
            except OSError:
                client.close()

    def _read(self, source, line, count):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                setattr(self, count, getattr(self, count) + len(data))
                if self.cuts_at and self.cuts_at(self.sent + self.received):
                    self.cut()
                elif not self.is_mute:
                    line.put((time.monotonic() + self.delay / 2, data))
        line.put(None)

    def _write(self, line, target):
        with contextlib.suppress(OSError):
            for due, data in iter(line.get, None):
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
            if not self.is_mute:
                target.shutdown(socket.SHUT_WR)
