"""The device guard, which PyTorch's C++ asks for the device's type. This is all private API."""

import ctypes
import threading
from typing import Any

import torch

_C: Any = torch._C
_TYPE = _C._autograd.DeviceType.PrivateUse1
# Through ctypes, any function of Python's own raises the error that is set, and so clears it.
_raise_current_error = ctypes.pythonapi.PyErr_Occurred
_held = threading.local()


class DeviceGuard(_C._acc.DeviceGuard):
    """The guard of a device that is made in Python."""

    def type_(self) -> Any:
        """A destructor calls this while a backward hook's error is set, and aborts if it raises."""
        try:
            _raise_current_error()
        except BaseException as error:
            _held.error = error
        return _TYPE


def take_error() -> BaseException | None:
    """The error that the guard has cleared on this thread, if there is one."""
    return vars(_held).pop("error", None)
