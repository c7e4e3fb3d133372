"""`doctor` and `cache`: the state of this installation."""

import argparse
import importlib.metadata
import os
import platform
import shutil
from pathlib import Path

import torch

import ruda_fusion
from ruda_fusion.caching import store
from ruda_fusion.caching.folders import STORE, cache_folder, why_not_writable
from ruda_fusion.cli.bench import output
from ruda_fusion.cli.bench.workload import UsageError
from ruda_fusion.context import engine
from ruda_fusion.engine import build

_LIBRARIES = ("triton", "llvmlite", "numpy", "networkx")
# The remedy for a backend that does not work, by some words of the reason that it gives.
_REMEDIES = {
    "Triton is not": "install a CUDA build of torch, which brings it",
    "no NVIDIA GPU": "if there is one, check `nvidia-smi` and install a CUDA build of torch",
    "compute capability": "hide older GPUs with CUDA_VISIBLE_DEVICES",
    "llvmlite": "pip install --upgrade llvmlite",
}


def doctor(options: argparse.Namespace) -> int:
    """Describe the installation, and build the engine.

    The exit status is 1 if that cannot be had.
    """
    size = _size_in_words()
    print(f"ruda-fusion {ruda_fusion.__version__}, Python {platform.python_version()}, ", end="")
    print(", ".join([f"torch {torch.__version__}", *map(_version, _LIBRARIES)]))
    for device in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))):
        print(f"device {device}: {output.hardware(device)}")
    for name, problem in ruda_fusion.backends().items():
        print(f"backend {name}: {_with_remedy(problem) if problem else 'works'}")
    print(f"cache: {cache_folder()}, {size}")
    if problem := why_not_writable(STORE):
        print(f"cache: {problem}, so each process compiles anew; set RUDA_FUSION_CACHE")
    for name in sorted(name for name in os.environ if name.startswith("RUDA_FUSION_")):
        print(f"setting {name}: {os.environ[name]}")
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


def _version(library: str) -> str:
    try:
        return f"{library} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {library}"


def _with_remedy(problem: str) -> str:
    remedies = (remedy for words, remedy in _REMEDIES.items() if words in problem)
    return f"{problem}; {next(remedies, 'another backend serves in its place')}"


def _size_in_words() -> str:
    try:
        most = store.max_bytes()
    except ValueError as error:
        raise UsageError(str(error)) from error
    return f"{_megabytes(sum(map(sum, store.usage().values())))} of at most {_megabytes(most)}"


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MB"
