"""Build the engine against the installed PyTorch, and check it once.

A binary serves one build of torch, one minor version of Python and one platform, since it uses
their internals. There is no list of allowed versions. A binary is used if it compiles, and then
passes `check.py` in a child process, where a crash does no harm.
"""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ruda_fusion.caching.folders import ENGINE, cache_folder, is_trusted, make_private

MODULE = "_ruda_fusion_engine"
# The cache keeps this many builds. One is needed for each version of torch, of Python and of this
# package that is in use.
MAX_BUILDS = 16
# They are in `cpp/` and `cpython/`.
SOURCES = Path(__file__).parent
# A wheel may carry a binary here, in a folder with the name of its build.
PREBUILT = Path(__file__).with_name("prebuilt")

_FLAGS = (
    "-std=c++20",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    "-DAT_PER_OPERATOR_HEADERS",
)
# The two halves are compiled side by side, as `engine.h` explains. The linker keeps the first copy
# of each inline function, so the optimised half comes first. Higher levels gain nothing measurable.
_UNITS = {"core": "-O1", "module": "-Og"}
# What a compiler says when it was killed, or ran short of something. It may succeed next time.
_TRANSIENT = re.compile(
    r"Killed|Terminated|Interrupt|signal terminated|[Oo]ut of memory|memory exhausted"
    r"|Cannot allocate memory|No space left|quota exceeded|temporarily unavailable"
)
_STOP_SIGNALS = {-9, -15, -2, -1}


class EngineUnavailable(RuntimeError):
    """There will be no engine. The message gives the cause and the remedy, after "because"."""


class _CommandFailed(Exception):
    """A compiler or the check has failed, and would do so again. The message is its output."""


class Build:
    """The engine's binary for this torch and this Python, in a folder of the cache."""

    def __init__(self, parent: Path | None = None) -> None:
        if os.name != "posix":
            raise EngineUnavailable("the engine needs Linux or macOS; on Windows, use WSL")
        sources = sorted(own for end in ("h", "cpp", "c") for own in SOURCES.glob(f"cp*/*.{end}"))
        settings = f"{_FLAGS}{_UNITS}{torch.version.git_version}".encode()
        digest = _digest(b"".join([*map(Path.read_bytes, sources), settings]))[:16]
        self.name = f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest}"
        self.path = (parent or cache_folder() / ENGINE) / self.name / f"{MODULE}.so"
        # It is written once the binary has passed its check.
        self._checksum = self.path.with_suffix(".sha256")
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_cancelled = False
        self._starting = threading.Lock()

    @property
    def prebuilt(self) -> Path:
        return PREBUILT / self.name / self.path.name

    @property
    def failure_log(self) -> Path:
        """Where a failure is remembered. Another compiler, or an updated one, gets another try."""
        found = shutil.which(_compiler()[0])
        compiler = f"{_compiler()}{found and os.stat(found).st_mtime_ns}"
        return self.path.with_name(f"failed-{_digest(compiler.encode())[:8]}.log")

    def is_ready(self) -> bool:
        """Whether there is a binary that has passed its check, and has not been damaged since."""
        try:
            is_whole = self._checksum.read_bytes() == _digest(self.path.read_bytes()).encode()
            is_ours = all(is_trusted(path.stat()) for path in (self.path, self.path.parent))
        except OSError:
            return False
        if not is_ours:
            raise EngineUnavailable(
                f"others can write to {self.path}; run `ruda-fusion cache clear`"
            )
        return is_whole

    def require_tools(self) -> None:
        """Raise at once if it is already clear that there will be no binary."""
        if self.failure_log.exists():
            raise self._failed()
        if not self.prebuilt.exists():
            require_compiler()

    def run(self) -> None:
        """Make the binary ready. Of several processes, one builds and the others wait for it."""
        try:
            with self._locked() as scratch:
                if not self.is_ready():
                    self.require_tools()
                    self._build(scratch)
        except OSError as error:
            raise EngineUnavailable(
                f"the engine cannot be built in {self.path.parent} ({error}); "
                "set RUDA_FUSION_CACHE to a folder that can be written"
            ) from None

    def cancel(self) -> None:
        """Stop the commands of a build that is under way, with all that they have started."""
        with self._starting:
            self._is_cancelled = True
            for process in list(self._running):
                _kill(process)

    def forget(self) -> None:
        """Have the next build try again, whatever became of the last one."""
        for path in (self.failure_log, self._checksum):
            with contextlib.suppress(OSError):
                path.unlink()

    def compile(self, binary: Path) -> None:
        """Compile and link, with the binary's folder for scratch files."""
        require_compiler()
        root, scratch = Path(torch.__file__).parent, binary.parent
        headers = [root / "include", Path(sysconfig.get_path("include"))]
        flags = [*_FLAGS, *(word for folder in headers for word in ("-isystem", str(folder)))]
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
        if sys.platform == "darwin":
            link = ["-bundle", "-undefined", "dynamic_lookup", f"-Wl,-rpath,{root / 'lib'}"]
        else:
            flags, link = [*flags, "-fno-plt"], ["-shared"]
        link += [f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10", "-pthread"]
        units = {f"cpp/{unit}.cpp": [*flags, level] for unit, level in _UNITS.items()}
        units["cpython/frames.c"] = ["-x", "c", "-fPIC", "-O1", "-isystem", str(headers[1])]
        objects = {unit: str(scratch / f"{Path(unit).stem}.o") for unit in units}
        commands = [
            [*_compiler(), *own, "-c", str(SOURCES / unit), "-o", objects[unit]]
            for unit, own in units.items()
        ]
        self._run_all(commands, scratch)
        self._run_all([[*_compiler(), *objects.values(), *link, "-o", str(binary)]], scratch)

    def _build(self, scratch: Path) -> None:
        binary = scratch / self.path.name
        try:
            if not self._take_prebuilt(binary):
                self.compile(binary)
                self._check(binary)
        except _CommandFailed as failure:
            self.failure_log.write_text(str(failure), encoding="utf-8")
            raise self._failed() from None
        binary.chmod(0o755)
        checksum = _digest(binary.read_bytes())
        binary.replace(self.path)
        self._checksum.write_text(checksum)

    def _take_prebuilt(self, binary: Path) -> bool:
        """Copy the wheel's binary, if there is one. Returns whether that has passed the check."""
        if not self.prebuilt.exists():
            return False
        shutil.copyfile(self.prebuilt, binary)
        try:
            self._check(binary)
        except _CommandFailed:
            if shutil.which(_compiler()[0]) is None:
                raise
            return False
        return True

    def _check(self, binary: Path) -> None:
        """The child finds its modules where this process does."""
        paths = [str(Path(__file__).parents[2]), *filter(None, map(str, sys.path))]
        program = "import sys; sys.path[:0] = sys.argv[2:]; import ruda_fusion.engine.check"
        program += "; ruda_fusion.engine.check.main(sys.argv[1])"
        self._run_all([[sys.executable, "-c", program, str(binary), *paths]], binary.parent)

    def _failed(self) -> EngineUnavailable:
        return EngineUnavailable(
            f"the engine's build failed; see {self.failure_log}, then run `ruda-fusion doctor`"
        )

    def _run_all(self, commands: Sequence[list[str]], scratch: Path) -> None:
        """Run some commands side by side. However this ends, none of them is left running."""
        environment = os.environ | {"LC_ALL": "C", "TMPDIR": str(scratch)}
        with contextlib.ExitStack() as stack:
            outputs = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in commands]
            stack.callback(self._stop_all)
            processes = []
            for command, output in zip(commands, outputs, strict=True):
                with self._starting:
                    if self._is_cancelled:
                        raise EngineUnavailable("the engine's build was cancelled")
                    # Each leads a process group, so that its own children can be stopped too.
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        env=environment,
                        start_new_session=True,
                    )
                    self._running.add(process)
                processes.append(process)
            for command, process, output in zip(commands, processes, outputs, strict=True):
                if status := process.wait():
                    output.seek(0)
                    _raise_for(command, status, output.read().decode(errors="replace"))

    def _stop_all(self) -> None:
        while self._running:
            process = self._running.pop()
            _kill(process)
            process.wait()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Path]:
        """Hold the lock of this build's folder. It yields a folder for scratch files."""
        import fcntl

        folder = self.path.parent
        make_private(folder)
        for old in sorted(folder.parent.glob("torch-*"), key=os.path.getmtime)[:-MAX_BUILDS]:
            if old != folder:
                shutil.rmtree(old, ignore_errors=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                for stale in folder.glob("scratch-*"):  # of a process that was killed
                    shutil.rmtree(stale, ignore_errors=True)
                with tempfile.TemporaryDirectory("", "scratch-", folder, True) as scratch:
                    yield Path(scratch)
            finally:
                # Closing is not enough, since a forked child shares the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)


def folders() -> list[Path]:
    """The cache's folder for each build that was begun."""
    return list((cache_folder() / ENGINE).glob("torch-*"))


def binaries() -> list[Path]:
    return [path for folder in folders() for path in folder.glob(f"{MODULE}.so")]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def require_compiler() -> None:
    """Raise unless there is a compiler, and Python's headers for it."""
    if shutil.which(name := _compiler()[0]) is None:
        raise EngineUnavailable(
            f"there is no C++ compiler ({name}) to build the engine; install g++, or set CXX"
        )
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise EngineUnavailable(
            f"the engine needs Python's headers, which are not in {headers}; install python3-dev"
        )


def _raise_for(command: list[str], status: int, output: str) -> None:
    # A shell reports the signal that stopped its command as 128 plus the signal's number.
    if status in _STOP_SIGNALS or 128 - status in _STOP_SIGNALS or _TRANSIENT.search(output):
        raise EngineUnavailable(
            f"the engine's build was cut short ({Path(command[0]).name} was killed, or ran out of "
            "memory or disk space); run the program again, or `ruda-fusion doctor`"
        )
    raise _CommandFailed(f"{shlex.join(command)}\n{output}\nexit status {status}\n")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
