"""Wrap a function that is written in C, in place, before there is an engine to do that.

The program may have imported the function by name long ago. `builtins.h` does the same for the
barriers, and costs less for each call.
"""

import ctypes
from collections.abc import Callable
from typing import Any


class _Definition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        *(("name", ctypes.c_char_p), ("function", ctypes.c_void_p)),
        *(("flags", ctypes.c_int), ("doc", ctypes.c_char_p)),
    )


class _Builtin(ctypes.Structure):
    """The start of CPython's `PyCFunctionObject`."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_void_p) for name in ("definition", "self", "module")),
    )


_TAKES_A_TUPLE_AND_A_DICT = 3


def redirect(function: Any, wrap: Callable[[Any], Any]) -> None:
    """Make this very function object call `wrap(original)`.

    CPython calls its C code with `self`, a tuple and a dict. Those are just the parameters of
    `PyObject_Call`, so that becomes the C code, and the wrapper becomes `self`.
    """
    builtin = _Builtin.from_address(id(function))
    old = _Definition.from_address(builtin.definition)
    assert old.flags == _TAKES_A_TUPLE_AND_A_DICT
    new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    original = new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))(
        builtin.definition, builtin.self, builtin.module
    )
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    wrapper, definition = wrap(original), _Definition(old.name, call, old.flags, old.doc)
    for immortal in (wrapper, definition):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
    builtin.definition, builtin.self = ctypes.addressof(definition), id(wrapper)
