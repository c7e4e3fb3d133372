"""Find the functions of other people's C++ extensions, which reach tensors past the dispatcher.

An extension counts if it is linked against PyTorch. Any other can get at a tensor's memory only
through Python, where the barriers are.
"""

import ctypes
import functools
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from types import ModuleType
from typing import Any

import torch

from ruda_fusion.engine.build import MODULE

# `c10::get_default_dtype()`. Looking a symbol up in a library also searches those that it needs.
_PYTORCH_SYMBOL = "_ZN3c1017get_default_dtypeEv"
_PYTORCH_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.realpath(torch.__file__))
)
_SUFFIXES = tuple(EXTENSION_SUFFIXES)
# The path of each file that is mapped as code, in Linux's list of a process's mappings.
_MAPPED_CODE = re.compile(rb"^\S+ ..x. \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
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
        if _uses_pytorch(_path_of_extension(module)):
            for owner, name in list(_functions(module)):
                tell(owner, name)

    @functools.wraps(execute)
    def execute_and_tell(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        tell_all(module)

    setattr(ExtensionFileLoader, "exec_module", execute_and_tell)  # noqa: B010
    for module in _loaded_modules():
        tell_all(module)


def _loaded_modules() -> set[ModuleType]:
    """The process's modules, among which are all the extensions that use PyTorch.

    To search all objects takes a tenth of a second, so that is done only if one may be unlisted.
    """
    listed = {own for own in list(sys.modules.values()) if type(own) is ModuleType}
    # An extension lists its submodules, without a spec, even if it is not listed itself.
    imported = (own for own in listed if vars(own).get("__spec__"))
    only_ops = (path for path in torch.ops.loaded_libraries if not _may_be_a_module(path))
    known = {*filter(None, map(_path_of_extension, imported)), *only_ops}
    if _may_have_other_extensions(set(map(os.path.realpath, known))):
        return listed | {own for own in gc.get_objects() if type(own) is ModuleType}
    return listed


def _may_have_other_extensions(known: set[str]) -> bool:
    """Whether the process may have loaded any library but these that is linked against PyTorch."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            others = set(map(os.fsdecode, _MAPPED_CODE.findall(maps.read()))) - known
    except OSError:
        return True
    # A library whose file has been deleted cannot be asked.
    return any(_uses_pytorch(path) or not os.path.exists(path) for path in others)


def _may_be_a_module(path: str) -> bool:
    """Whether a library that was loaded for its operators can be imported too."""
    return _has_symbol(path, f"PyInit_{os.path.basename(path).partition('.')[0]}")


def _path_of_extension(module: ModuleType) -> str | None:
    path = vars(module).get("__file__")
    return path if isinstance(path, str) and path.endswith(_SUFFIXES) else None


def _uses_pytorch(path: str | None) -> bool:
    """Whether a loaded library is linked against PyTorch, and is neither its own nor ours."""
    if not path or path.startswith(_PYTORCH_FOLDERS) or os.path.basename(path).startswith(MODULE):
        return False
    return _has_symbol(path, _PYTORCH_SYMBOL)


def _has_symbol(path: str, name: str) -> bool:
    """It is False for a file that is no loaded library."""
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), name)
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
