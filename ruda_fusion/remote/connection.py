"""One websocket from a client to a server, over TLS with a pinned certificate.

It drives the library's protocol from the caller's thread. The library's threaded client would add
two switches of thread to each round trip, and use one TLS socket from both.
"""

import contextlib
import hashlib
import hmac
import socket
import ssl
import time

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import parse_uri

from ruda_fusion.remote import protocol
from ruda_fusion.remote.ticket import Ticket

_PIECE_BYTES = 2**16
# After any other close code, the session may be resumed.
_FINAL = protocol.SESSION_OVER, CloseCode.MESSAGE_TOO_BIG


class Refused(Exception):
    """Another try would not help. The message says why, as a phrase about the server."""


class Connection:
    """An open websocket. Each method raises `OSError` if it has dropped, or else `Refused`."""

    def __init__(self, ticket: Ticket, headers: dict[str, str], timeout: float) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # The ticket vouches for the certificate, in place of an authority.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with socket.create_connection((ticket.host, ticket.port), timeout) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket = context.wrap_socket(plain)
        self._protocol = ClientProtocol(
            parse_uri(f"wss://{ticket.address}/"),
            max_size=protocol.MAX_MESSAGE_BYTES,
            logger=protocol.SILENT,
        )
        self._frames: list[Frame] = []
        self._heard_at = time.monotonic()
        # Whether a message or a ping has come.
        self.has_heard = False
        try:
            self._open(ticket, headers, timeout)
        except BaseException:
            self.abort()
            raise

    def _open(self, ticket: Ticket, headers: dict[str, str], timeout: float) -> None:
        fingerprint = hashlib.sha256(self._socket.getpeercert(binary_form=True) or b"").digest()
        if not hmac.compare_digest(fingerprint, ticket.fingerprint):
            raise Refused("has another certificate than the ticket names; ask it for its ticket")
        request = self._protocol.connect()
        request.headers.update(headers | {"Authorization": ticket.authorization})
        self._protocol.send_request(request)
        self._flush()
        while self._protocol.state is State.CONNECTING:
            if not self._read(timeout):
                raise TimeoutError("it does not answer")

    def send(self, message: bytes) -> None:
        self._protocol.send_binary(message)
        self._flush()

    def receive(self, wait: bool) -> list[bytes]:
        """The messages that have come. With `wait`, it first waits for a message or a ping."""
        while self._read(protocol.SILENCE_SECONDS if wait and not self._frames else 0):
            if wait and self._frames:
                break
        if time.monotonic() - self._heard_at >= protocol.SILENCE_SECONDS:
            raise TimeoutError(f"it has been silent for {protocol.SILENCE_SECONDS} seconds")
        frames, self._frames = self._frames, []
        self.has_heard |= bool(frames)
        return [bytes(frame.data) for frame in frames if frame.opcode is Opcode.BINARY]

    def close(self) -> None:
        """End the session. The answer is awaited, or a reset might overtake the message."""
        with self._socket, contextlib.suppress(OSError, Refused):
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush(timeout=1)
            while self._read(1):
                pass

    def abort(self) -> None:
        self._socket.close()

    def _flush(self, timeout: float = protocol.SILENCE_SECONDS) -> None:
        for data in self._protocol.data_to_send():
            self._socket.settimeout(timeout)
            # The timeout is for each piece, so that a slow line is not taken for a dead one.
            view = memoryview(data)
            for start in range(0, len(view), _PIECE_BYTES):
                self._socket.sendall(view[start : start + _PIECE_BYTES])

    def _read(self, timeout: float) -> bool:
        """Take in what comes within this time. Returns whether anything did."""
        self._socket.settimeout(timeout)
        try:
            data = self._socket.recv(_PIECE_BYTES)
        except (TimeoutError, ssl.SSLWantReadError):
            return False
        self._protocol.receive_data(data) if data else self._protocol.receive_eof()
        self._heard_at = time.monotonic()
        for event in self._protocol.events_received():
            if not isinstance(event, Response):
                self._frames.append(event)  # type: ignore[arg-type]
            elif self._protocol.handshake_exc:
                raise Refused(bytes(event.body or b"").decode(errors="replace").strip()[:500])
        if (close := self._protocol.close_rcvd) and close.code in _FINAL:
            raise Refused(f"has ended this session: {close.reason}")
        if not data or self._protocol.state in (State.CLOSING, State.CLOSED):
            raise ConnectionResetError("it has closed the connection")
        self._flush()
        return True
