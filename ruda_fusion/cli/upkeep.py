"""`doctor` and `cache`: the state of this installation."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shutil
from pathlib import Path

import torch

import ruda_fusion
from ruda_fusion import compiler
from ruda_fusion.caching import store
from ruda_fusion.caching.folders import STORE, cache_folder, why_not_writable
from ruda_fusion.cli.bench import output
from ruda_fusion.cli.usage import UsageError
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.context import engine
from ruda_fusion.engine import build
from ruda_fusion.environment import is_disabled
from ruda_fusion.settings import KNOWN_VARIABLES

_LIBRARIES = ("triton", "llvmlite", "numpy", "networkx", "wgpu")


def doctor(options: argparse.Namespace) -> int:
    """Describe the installation, and build the engine.

    The exit status is 1 if that cannot be had.
    """
    size = _size_in_words()
    print(f"ruda-fusion {ruda_fusion.__version__}, Python {platform.python_version()}, ", end="")
    print(", ".join([f"torch {torch.__version__}", *map(_version, _LIBRARIES)]))
    for device in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        why = compiler.why_not_fused(torch.device(device))
        print(f"device {device}: {output.hardware(device)}", end="")
        print(f"; nothing fuses on it, because {why}" if why else "")
    for name, summary in _adapters().items():
        print(f"device {name}: {summary}")
    for name in ruda_fusion.backends():
        print(f"backend {name}: {(name in BACKENDS and BACKENDS[name].unavailable()) or 'works'}")
    print(f"cache: {cache_folder()}, {size}")
    if problem := why_not_writable(STORE):
        print(f"cache: {problem}, so each process compiles anew; set RUDA_FUSION_CACHE")
    for name in sorted(name for name in os.environ if name.startswith("RUDA_FUSION_")):
        unknown = "" if name in KNOWN_VARIABLES else "; this variable has no effect, so unset it"
        print(f"setting {name}: {os.environ[name].strip()}{unknown}")
    try:
        ruda_fusion.fuse()
        if is_disabled():
            print("fusion is off; unset RUDA_FUSION_DISABLE to turn it on")
    except ValueError as error:
        raise UsageError(str(error)) from error
    try:
        engine.require(retry=True)
    except build.EngineUnavailable as problem:
        print(f"engine: unavailable, because {problem}")
        return 1
    print(f"engine: works, from {engine.path}")
    return 0


def cache_info(options: argparse.Namespace) -> int:
    print(f"{cache_folder()}: {_size_in_words()}")
    builds = [path.stat().st_size for path in build.binaries()]
    for name, sizes in [*sorted(store.usage().items()), ("engine", builds)]:
        print(f"{name:<12}{len(sizes):>7} {_megabytes(sum(sizes)):>12}")
    return 0


def cache_clear(options: argparse.Namespace) -> int:
    """Remove what is ours. The folder may be one that the user chose, with other things in it."""
    entries = [path for path in (cache_folder() / STORE).glob("[0-9a-f][0-9a-f]") if path.is_dir()]
    for folder in (*entries, *build.folders()):
        _remove(folder)
    print(f"cleared {cache_folder()}")
    return 0


def _remove(folder: Path) -> None:
    # Running programs may add and remove entries meanwhile, which is no failure.
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists() and not all(os.access(path, os.W_OK) for path in (folder, folder.parent)):
        raise UsageError(f"cannot remove {folder}: it is read-only, or another user's")


def _adapters() -> dict[str, str]:
    """WebGPU's adapters, if that extra is installed."""
    if not importlib.util.find_spec("wgpu"):
        return {}
    from ruda_fusion.webgpu.adapters import adapters

    return {name: own.summary for name, own in adapters().items()} or {"wgpu": "none has a driver"}


def _version(library: str) -> str:
    try:
        return f"{library} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {library}"


def _size_in_words() -> str:
    try:
        most = store.max_bytes()
    except ValueError as error:
        raise UsageError(str(error)) from error
    return f"{_megabytes(sum(map(sum, store.usage().values())))} of at most {_megabytes(most)}"


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MB"
