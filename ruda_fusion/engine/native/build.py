"""Build the native recorder against the installed PyTorch, or find it built."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from ruda_fusion.caching.folders import RECORDER, cache_folder, is_trusted, make_private
from ruda_fusion.engine.native import builder

# It relies on PyTorch's internals, which a release may change in ways that still compile.
TESTED = ("2.11", "2.13", "2.14")
MODULE = "_ruda_fusion_recorder"
# One is needed for each version of torch, of Python and of this package that is in use.
MAX_BUILDS = 16
_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-shared"),
    *("-fvisibility=hidden", "-fno-access-control"),
)


class Unavailable(Exception):
    """Why there will be no native recorder. The text follows the word "because"."""


class Build:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise Unavailable("the native recorder needs Linux")
        if ".".join(torch.__version__.split(".")[:2]) not in TESTED:
            tested = ", ".join(TESTED)
            raise Unavailable(f"torch {torch.__version__} is not one of those tested ({tested})")
        sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
        made_from = [
            *map(Path.read_bytes, sources),
            f"{_FLAGS}{torch.version.git_version}".encode(),
        ]
        digest = hashlib.sha256(b"".join(made_from)).hexdigest()[:16]
        name = f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest}"
        self.path = cache_folder() / RECORDER / name / f"{MODULE}.so"
        self.log = self.path.with_suffix(".log")
        self._process: subprocess.Popen[bytes] | None = None

    def load(self, wait: bool) -> ModuleType | None:
        """None while it is being built in the background."""
        if not self.path.exists() and not self.log.exists():
            self._start(wait)
        if self.path.exists():
            return self._import()
        if self.log.exists():
            raise Unavailable(f"the build failed; see {self.log}, then run `ruda-fusion doctor`")
        if wait or (self._process and self._process.poll() is not None and not self.path.exists()):
            raise Unavailable("the build was cut short; run `ruda-fusion doctor`")
        return None

    def forget_failure(self) -> None:
        with contextlib.suppress(OSError):
            self.log.unlink()

    def _start(self, wait: bool) -> None:
        if self._process and not wait:
            return
        command = _command()
        try:
            make_private(self.path.parent)
            for old in sorted(folders(), key=os.path.getmtime)[:-MAX_BUILDS]:
                shutil.rmtree(old, ignore_errors=True)
            if wait:
                builder.build(self.path, command)
                return
            self._process = subprocess.Popen(
                [sys.executable, "-I", builder.__file__, self.path, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"the build cannot run: {error}") from None

    def _import(self) -> ModuleType:
        if not all(is_trusted(path.stat()) for path in (self.path, self.path.parent)):
            raise Unavailable(f"others can write to {self.path}; run `ruda-fusion cache clear`")
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)  # what was used longest ago goes first
        spec = importlib.util.spec_from_file_location(MODULE, self.path)
        assert spec is not None and spec.loader is not None
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            raise Unavailable(f"{error}; delete that file to build it again") from None
        return module


def folders() -> list[Path]:
    """One for each build that was begun."""
    return list((cache_folder() / RECORDER).glob("torch-*"))


def all_built() -> list[Path]:
    return [path for folder in folders() for path in folder.glob(f"{MODULE}.so")]


def _command() -> list[str]:
    named = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(named[0]) is None:
        raise Unavailable(f"there is no C++ compiler ({named[0]}); install one, or set CXX")
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise Unavailable(f"Python's headers are not in {python}; install python3-dev")
    root = Path(torch.__file__).parent
    includes = [word for folder in (root / "include", python) for word in ("-isystem", str(folder))]
    libraries = [f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return [*named, *_FLAGS, abi, *includes, str(_SOURCES / "module.cpp"), *libraries]
