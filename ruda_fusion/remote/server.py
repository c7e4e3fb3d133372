"""The process that listens. It checks tickets, and gives each client a relay and a worker."""

import asyncio
import hmac
import itertools
import logging
import multiprocessing
import re
import signal
import socket
from collections.abc import Callable
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from ruda_fusion.remote import protocol, worker
from ruda_fusion.remote.identity import ServerIdentity
from ruda_fusion.remote.relay import Relay, WorkerProcess
from ruda_fusion.remote.ticket import Ticket
from ruda_fusion.remote.worker import ServerSettings

_log = logging.getLogger(__name__)


class Server:
    """Serves the clients that have its ticket. Each refusal is a phrase about the server."""

    def __init__(self, ticket: Ticket, settings: ServerSettings) -> None:
        self._ticket, self._settings, self._versions = ticket, settings, protocol.versions()
        self._relays: dict[str, Relay] = {}
        # Those of the sessions that have ended too, until their workers have.
        self._unfinished: set[asyncio.Future[None]] = set()
        self._numbers = itertools.count(1)
        # A fork spares each worker seconds of imports, but CUDA does not survive one.
        self._processes = multiprocessing.get_context(
            "forkserver" if settings.device == "cpu" else "spawn"
        )
        self._processes.set_forkserver_preload(worker.MODULES)

    async def run(
        self, listener: socket.socket, identity: ServerIdentity, on_ready: Callable[[], None]
    ) -> None:
        """Serve until SIGINT or SIGTERM. Raises `ValueError` if no worker can."""
        protocol.keep_freed_blocks()
        stopping = asyncio.get_running_loop().create_future()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.cancel)
        # One worker always stands ready for the next client.
        self._spare = WorkerProcess(self._processes, self._settings)
        try:
            await asyncio.wait([self._spare.problem, stopping], return_when=asyncio.FIRST_COMPLETED)
            if stopping.done():
                return
            if problem := self._spare.problem.result():
                raise ValueError(problem)
            async with serve(
                self._serve,
                sock=listener,
                ssl=identity.context,
                process_request=self._admit,
                compression=None,
                server_header=None,
                open_timeout=protocol.CONNECT_SECONDS,
                ping_interval=protocol.PING_SECONDS,
                ping_timeout=protocol.SILENCE_SECONDS,
                close_timeout=1,
                max_size=protocol.MAX_MESSAGE_BYTES,
                logger=protocol.SILENT,
            ):
                on_ready()
                await asyncio.wait([stopping])
                for relay in [*self._relays.values()]:
                    relay.end("the server is shutting down")
                await asyncio.gather(*self._unfinished)
        finally:
            await self._spare.stop()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Refuse a request, or make sure that its session exists."""
        peer = connection.remote_address[0]
        if refusal := self._refusal(request):
            _log.info("refused %s: the server %s", peer, refusal[1])
            return connection.respond(*refusal)
        if (key := _header(request, protocol.SESSION_HEADER)) not in self._relays:
            name = f"client {next(self._numbers)}"
            ready, self._spare = self._spare, WorkerProcess(self._processes, self._settings)
            relay = Relay(name, ready, self._settings.resume_seconds, lambda: self._relays.pop(key))
            self._relays[key] = relay
            self._unfinished.add(relay.finished)
            relay.finished.add_done_callback(self._unfinished.discard)
            _log.info("%s has come from %s", name, peer)
        return None

    def _refusal(self, request: Request) -> tuple[HTTPStatus, str] | None:
        given = _header(request, "Authorization").encode(errors="replace")
        if not hmac.compare_digest(given, self._ticket.authorization.encode()):
            return HTTPStatus.UNAUTHORIZED, "does not know this token; ask it for its ticket"
        if "Origin" in request.headers:
            return HTTPStatus.FORBIDDEN, "takes no requests from web pages"
        if (theirs := _header(request, protocol.VERSIONS_HEADER)) != self._versions:
            text = (
                f"has {self._versions}, and this client has {theirs!r:.80}; they must be the same"
            )
            return HTTPStatus.CONFLICT, text
        key = _header(request, protocol.SESSION_HEADER)
        if not re.fullmatch("[0-9a-f]{32}", key):
            return HTTPStatus.BAD_REQUEST, "finds no session named in this request"
        if protocol.RESUME_HEADER in request.headers or key in self._relays:
            if key not in self._relays or not self._relays[key].can_resume(_wanted(request)):
                text = "no longer has this session or its tensors; device(ticket) starts a new one"
                return HTTPStatus.GONE, text
        elif len(self._relays) >= (most := self._settings.max_clients):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"is full: its --max-clients is {most}"
        return None

    async def _serve(self, connection: ServerConnection) -> None:
        request = connection.request
        assert request is not None
        own = connection.transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if relay := self._relays.get(_header(request, protocol.SESSION_HEADER)):
            await relay.serve(connection, _wanted(request))


def _header(request: Request, name: str) -> str:
    return ",".join(request.headers.get_all(name))


def _wanted(request: Request) -> int:
    """The number of the first reply that a connection wants, or -1 if that is garbled."""
    text = _header(request, protocol.RESUME_HEADER) or "0"
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else -1
