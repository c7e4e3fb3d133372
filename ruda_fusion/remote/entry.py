"""`device(ticket)`. It imports the client only when it is called, since that needs an extra."""

import threading
from typing import TYPE_CHECKING

import torch

from ruda_fusion.remote.ticket import Ticket

if TYPE_CHECKING:
    from ruda_fusion.remote.client import RemoteRuntime

NAME = "remote"

_lock = threading.Lock()
# The latest session, once the device has been registered.
_runtime: "RemoteRuntime | None" = None


def device(ticket: str) -> torch.device:
    """The device of the server that printed this ticket, for `tensor.to()` and `model.to()`.

    A process has one such device, whose functions are in `torch.remote`. After its session has
    ended, another call starts a new one. A server that is out of reach, or that refuses the ticket,
    raises `ConnectionError`.
    """
    if not isinstance(ticket, str):
        raise TypeError(f"a ticket is a str, not {type(ticket).__name__}")
    parsed = Ticket.parse(ticket)
    with _lock:
        if _runtime is None or _runtime.link.is_over:
            _start_session(parsed)
        elif _runtime.link.ticket != parsed:
            raise RuntimeError(
                f"this process has a session at {_runtime.link.ticket.address}, and PyTorch has "
                "room for one such device; call torch.remote.close() first"
            )
    return torch.device(NAME, 0)


def _start_session(ticket: Ticket) -> None:
    global _runtime
    try:
        from ruda_fusion.remote.client import RemoteRuntime
    except ModuleNotFoundError as missing:
        package = str(missing.name).partition(".")[0]
        raise ImportError(f"a remote device needs {package}: install the `remote` extra") from None
    from ruda_fusion.tensors.module import DeviceModule

    runtime = RemoteRuntime(ticket)
    try:
        if _runtime is None:
            DeviceModule(NAME, runtime)
        else:
            getattr(torch, NAME).replace_runtime(runtime)
    except BaseException:
        runtime.close()
        raise
    _runtime = runtime
