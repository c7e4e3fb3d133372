"""Workers compile side by side, cost only time if they fail, and end with their parent."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ruda_fusion.codegen import pool
from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.llvm import objects, toolchain
from ruda_fusion.codegen.triton.toolchain import compile_to_entry

# The parent's first kernel lasts until each of its workers has had one.
TOOLCHAIN = """
import os, pathlib, sys, time

def import_compiler():
    assert "torch" not in sys.modules and "ruda_fusion" not in sys.modules

def compile_(machine, source):
    folder, parent, workers = machine
    if os.getpid() != parent:
        pathlib.Path(folder, str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(folder)) < workers and time.monotonic() < deadline:
        time.sleep(0.01)
    if os.getpid() != parent and source.options == "dies":
        os._exit(1)
    if source.options == "hangs":
        print(flush=True)
        time.sleep(600)
    if source.options == "raises":
        raise ValueError("a bad kernel")
    return f"{source.text} {os.getpid()}".encode()
"""


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A function that compiles twelve kernels, and returns the processes that did so."""
    (tmp_path / "fake_toolchain.py").write_text(TOOLCHAIN)
    (tmp_path / "seen").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fake_toolchain", raising=False)
    monkeypatch.setattr(pool, "usable_cores", lambda: 3)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.1)
    function = __import__("fake_toolchain").compile_

    def run(options=None, workers=2, is_ahead=False):
        tool = pool.Tool(function, (str(tmp_path / "seen"), os.getpid(), workers))
        sources = {at: Source("kernel", str(at), None, options=options) for at in range(12)}
        if is_ahead:
            pool.compile_ahead(tool, sources)
            while pool.is_busy():
                time.sleep(0.01)
        answers = sorted(
            (at, *map(int, own.split())) for at, own in pool.compile_all(tool, sources)
        )
        assert [own[:2] for own in answers] == [(at, at) for at in range(12)]
        return {process for *_, process in answers}

    return run


def has_ended(process):
    for _ in range(500):
        try:
            if "State:\tZ" in Path(f"/proc/{process}/status").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


def test_each_core_compiles_and_idle_workers_end(fake):
    workers = fake() - {os.getpid()}
    assert len(workers) == 2 and all(map(has_ended, workers))


def test_what_a_worker_drops_is_compiled_here(fake):
    assert fake("dies") == {os.getpid()}


def test_what_was_begun_ahead_is_not_compiled_again(fake):
    processes = fake(is_ahead=True)
    assert len(processes) == 2 and os.getpid() not in processes


@pytest.mark.parametrize("options", [None, "dies"])
def test_with_workers_enough_this_process_only_stands_in(fake, monkeypatch, options):
    monkeypatch.setattr(pool, "ENOUGH_WORKERS", 1)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 2)
    fake(is_ahead=True)  # starts the workers
    assert (os.getpid() in fake(options)) == (options == "dies")


def test_an_error_is_the_compilers_own(fake):
    with pytest.raises(ValueError, match="a bad kernel"):
        fake("raises")


def test_workers_that_cannot_start_are_not_waited_for(fake, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert fake(workers=0) == {os.getpid()}


def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(pool, "_CPU_QUOTA", quota := tmp_path / "cpu.max")
    counts = [pool.usable_cores()]
    for text in ("max 100000\n", "250000 100000\n"):
        quota.write_text(text)
        counts.append(pool.usable_cores())
    assert counts == [64, 64, 3]


UNGUARDED = """
import os, sys, fake_toolchain
from ruda_fusion.codegen import pool
from ruda_fusion.codegen.backend import Source

pool.usable_cores = lambda: 2
tool = pool.Tool(fake_toolchain.compile_, (sys.argv[1], os.getpid(), 1))
list(pool.compile_all(tool, dict.fromkeys(range(9), Source("kernel", "", None, options="hangs"))))
"""


def test_a_busy_worker_ends_when_its_parent_is_killed(fake, tmp_path, request):
    (script := tmp_path / "unguarded.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    command = [sys.executable, script, tmp_path / "seen"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"\n"
        finally:
            parent.kill()
    (worker,) = os.listdir(tmp_path / "seen")
    assert has_ended(worker)


LLVM = "define void @nothing(ptr %record) {\n  store i64 7, ptr %record\n  ret void\n}"
TRITON = (
    "import triton\nimport triton.language as tl\n@triton.jit\ndef nothing(x):\n tl.store(x, 7)\n"
)
TRITON_OPTIONS = {
    "types": {"x": "*fp32"},
    "multiples": {},
    "warps": 1,
    "asserts": False,
    "older_dots": False,
}


@pytest.mark.parametrize("name", ["llvmlite", "triton"])
def test_a_worker_makes_the_same_binary(name):
    pytest.importorskip(name)
    if name == "triton":
        tool, source = (
            pool.Tool(compile_to_entry, 90),
            Source("nothing", TRITON, None, 1, TRITON_OPTIONS),
        )
    else:
        tool, source = (
            pool.Tool(objects.compile_for, tuple(toolchain.host())),
            Source("nothing", LLVM, None),
        )
    with pool._worker(tool) as connection:
        assert pool._ask(connection, source) == tool(source)


def test_workers_that_never_answer_are_not_waited_for(fake, monkeypatch, tmp_path):
    (silent := tmp_path / "silent").write_text("#!/bin/sh\nexec sleep 2\n")
    silent.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(silent))
    monkeypatch.setattr(pool, "ENOUGH_WORKERS", 1)
    assert fake(workers=0) == {os.getpid()}
    assert any(own._size for own in pool._pools_of(os.getpid()).values() if not own._ready)
