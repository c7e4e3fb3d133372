"""A failure belongs to the memory that it left unwritten, until something overwrites that."""

import logging

import torch
from torch import Tensor

from ruda_fusion.devices.memory import storage_of
from ruda_fusion.trace.trace import Trace

_log = logging.getLogger(__name__)


def blamed(cause: BaseException, trace: Trace, position: int) -> BaseException:
    """What is kept of an entry's error. The error itself has a traceback, which holds tensors."""
    name, line = trace.entries[position].op.name, trace.line(position)
    where = f"at {line}" if line else "on a line that fuse(lines=True) would name"
    text = f"{cause}\nThe op was {name}, recorded {where}."
    _log.info("%s", text)
    if isinstance(cause, torch.OutOfMemoryError):
        return torch.OutOfMemoryError(text)
    return RuntimeError(text if type(cause) is RuntimeError else f"{type(cause).__name__}: {text}")


def raised_again(error: BaseException) -> BaseException:
    """For whoever reads a failed result."""
    if isinstance(error, torch.OutOfMemoryError):
        return torch.OutOfMemoryError(*error.args)
    return RuntimeError(f"this tensor was never computed: {error}")


def covers_its_storage(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes == storage_of(tensor).nbytes() and tensor.permute(order).is_contiguous()
