"""`ruda-fusion serve`. Only its workers import torch, so this file does not."""

import argparse
import ipaddress
import logging
import os
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruda_fusion.cli.usage import UsageError

DEFAULT_PORT = 7347

_log = logging.getLogger("ruda_fusion.remote")


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser("serve", help="lend a device to other machines; prints a ticket")
    parser.set_defaults(run=serve)

    def add(flag: str, text: str, default: Any = None, **options: Any) -> None:
        shown = "" if default is None else "; default: %(default)s"
        parser.add_argument(flag, default=default, help=text + shown, **options)

    add("--device", "cpu, cuda[:N] or a WebGPU adapter; default: cuda if there is one, else cpu")
    add("--host", "the address to listen on", "127.0.0.1")
    add("--port", "0 picks a free one", DEFAULT_PORT, type=_within(0, 65535))
    add("--max-clients", "at a time", 4, type=_within(1, 1024), metavar="N")
    everything = "for each client; default: all of a GPU, or half of the host's"
    add("--memory", everything, type=_size, metavar="SIZE")
    add("--store-size", "of the uploads that it keeps, or 0", "20G", type=_size, metavar="SIZE")
    patience = "for how long a client that has dropped keeps its tensors"
    add("--resume-seconds", patience, 30, type=_within(1, 10**6), metavar="N")
    folder = "for the secrets and the uploads; default: ~/.local/state/ruda-fusion"
    add("--state", folder, type=Path, metavar="FOLDER")
    add("--backend", "as for fuse(); default: the best for the device")
    add("--numerics", "as for fuse(); default: eager")
    parser.add_argument(
        "--new-ticket", action="store_true", help="replace the secrets, and drop the old uploads"
    )


def _within(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"0|([0-9]{1,7}) ?([MG])B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 500M or 2G")
    return int(found[1] or 0) * (2**20 if found[2] == "M" else 2**30)


def serve(options: argparse.Namespace) -> int:
    import asyncio

    try:
        from ruda_fusion.remote.identity import ServerIdentity
        from ruda_fusion.remote.server import Server
        from ruda_fusion.remote.ticket import Ticket
        from ruda_fusion.remote.worker import ServerSettings
    except ModuleNotFoundError as missing:
        raise UsageError(f"serve needs {missing.name}: install the `remote` extra") from None

    if options.memory == 0:
        raise UsageError("--memory must be more than 0")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    _log.setLevel(logging.INFO)
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "ruda-fusion"
    state = (options.state or home).expanduser().absolute()
    with _listen(options.host, options.port) as listener:
        try:
            identity = ServerIdentity(state, renew=options.new_ticket)
            uploads = _uploads_folder(state, identity.token_name)
        except (OSError, ValueError) as error:
            raise UsageError(str(error)) from None
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        host = socket.gethostname() if address.is_unspecified else options.host
        ticket = Ticket(host, port, identity.fingerprint, identity.token)
        limits = options.max_clients, options.memory, options.resume_seconds
        settings = ServerSettings(
            options.device, options.backend, options.numerics, *limits, uploads, options.store_size
        )

        def announce() -> None:
            print(ticket.reveal(), flush=True)
            _log.info(
                "listening on %s, port %d. Keep the ticket as you would a password", bound, port
            )
            if address.is_loopback:
                tunnel = f"ssh -N -L {port}:{ticket.address} {socket.gethostname()}"
                _log.info("to use it from another machine, first run there: %s", tunnel)

        try:
            asyncio.run(Server(ticket, settings).run(listener, identity, announce))
        except ValueError as error:
            raise UsageError(str(error)) from None
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        # With both kinds of address, as for localhost, IPv4 comes first.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(f"cannot listen on {host!r}, port {port}: {cause}") from None


def _uploads_folder(state: Path, token_name: str) -> Path:
    """This token's folder. No client can reach those of earlier tokens, so they are removed."""
    folder = state / f"uploads-{token_name}"
    folder.mkdir(mode=0o700, exist_ok=True)
    for other in state.glob("uploads-" + "[0-9a-f]" * len(token_name)):
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)
    return folder
