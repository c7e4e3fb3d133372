"""Find the functions of other people's C++ extensions, which reach tensors past the dispatcher.

An extension counts if it is linked against PyTorch. Any other can get at a tensor's memory only
through Python, where the barriers are.
"""

import ctypes
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from types import ModuleType
from typing import Any

import torch

from ruda_fusion.engine.build import MODULE

# `c10::get_default_dtype()`. Looking a symbol up in a library also searches those that it needs.
_PYTORCH_SYMBOL = "_ZN3c1017get_default_dtypeEv"
_PYTORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# The types that CPython, pybind11, nanobind and Cython give to functions and methods.
_FUNCTION_TYPES = (
    *("builtin_function_or_method", "method_descriptor", "instancemethod"),
    *("nb_func", "nb_method", "cython_function_or_method"),
)


def watch(tell: Callable[[Any, str], None]) -> None:
    """Call `tell` with the module or class and the name of each function, now and at each import.

    `torch.utils.cpp_extension.load` goes around `sys.modules` and `sys.meta_path`.
    """
    execute = ExtensionFileLoader.exec_module

    def tell_all(module: ModuleType) -> None:
        for owner, name in list(_functions(module)) if _uses_pytorch(module) else ():
            tell(owner, name)

    @functools.wraps(execute)
    def execute_and_tell(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        tell_all(module)

    setattr(ExtensionFileLoader, "exec_module", execute_and_tell)  # noqa: B010
    # The collector does not list what `gc.freeze` has set aside.
    found = itertools.chain(list(sys.modules.values()), gc.get_objects())
    for module in {own for own in found if type(own) is ModuleType}:
        tell_all(module)


def _uses_pytorch(module: ModuleType) -> bool:
    path = vars(module).get("__file__")
    if not isinstance(path, str) or not path.endswith(tuple(EXTENSION_SUFFIXES)):
        return False
    if path.startswith(_PYTORCH_FOLDER) or module.__name__ == MODULE:
        return False
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), _PYTORCH_SYMBOL)
    except OSError:
        return False


def _functions(owner: Any) -> Iterator[tuple[Any, str]]:
    """Those of a module or a class, and of the modules and classes that it defines."""
    prefix = f"{owner.__name__}." if isinstance(owner, ModuleType) else None
    for name, value in vars(owner).items():
        value = value.__func__ if isinstance(value, staticmethod) else value
        if type(value).__name__ in _FUNCTION_TYPES and name != "__new__":
            yield owner, name
        elif prefix and isinstance(value, ModuleType | type) and value is not owner:
            home = value.__module__ if isinstance(value, type) else value.__name__
            if f"{home}.".startswith(prefix):
                yield from _functions(value)
