"""Getting the engine, and what the user is told. Scripts stand in for the compiler.

A process loads the engine once, so most of these tests need a process of their own.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import ruda_fusion
from ruda_fusion.engine import build
from ruda_fusion.engine.build import Build, EngineUnavailable
from tests.conftest import ROOT

FAILING = "echo 'error: no such header' >&2; exit 1"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Empties the cache and hides the compiler. It is a function that installs a fake one."""
    script = tmp_path / "fake-c++"
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", shlex.quote(str(script)))

    def install(body):
        script.write_text(f"#!/bin/sh\nfor output; do :; done\n{body}\n")
        script.chmod(0o755)

    return install


@pytest.fixture
def copying(built_engine):
    """The body of a compiler that works."""
    return f'cp {shlex.quote(str(built_engine))} "$output"'


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that are not about the check, which takes seconds."""
    monkeypatch.setattr(Build, "_check", lambda *_: None)


def start(code):
    command = [sys.executable, "-c", "import torch, ruda_fusion as rf\n" + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def run(code):
    output, errors = (process := start(code)).communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip(), errors


STEP = """
    def step(**options):
        with rf.fuse(backend="llvm", **options) as context:
            y = torch.arange(3.0) * 2 + 1
        assert y.tolist() == [1, 3, 5]
        return context.stats.fused_ops
"""


def test_without_an_engine_all_is_plain_pytorch_with_one_warning(compiler, tmp_path):
    step = ruda_fusion.capture(lambda x: x.sin() * 2, backend="llvm")
    for _ in range(3):
        step(torch.ones(3))
    step.save(tmp_path / "graph")
    program = f"""
    import sys, warnings
    from ruda_fusion.cli import main

    warnings.simplefilter("always")
    x, captured = torch.ones(3), rf.capture(lambda x: x * 2)
    print(step(), step(), rf.enable().stats.kernels, rf.disable(), rf.sync(x))
    print([captured(x).tolist() for _ in range(4)][-1], captured.stats.replays)
    print(torch.equal(rf.load({str(tmp_path / "graph")!r})(x), x.sin() * 2))
    try:
        with rf.fuse(dry_run=True):
            x.add_(1)
    except RuntimeError as error:
        print(x.tolist(), error)
    for command in ("bench", "warm", "dump -o {tmp_path / "dump.txt"}"):
        try:
            main([*command.split(), "bias_gelu"])
        except SystemExit as stop:
            print(stop.code)
    print(main(["doctor"]))
    """
    output, errors = run(STEP + program)
    plain, captured, loaded, dry, *statuses = output.splitlines()
    assert (plain, captured, loaded) == ("0 0 0 None None", "[2.0, 2.0, 2.0] 0", "True")
    assert dry.startswith("[1.0, 1.0, 1.0] a dry run is not possible here, because there is no C++")
    assert statuses[:3] + statuses[-1:] == ["2", "2", "2", "1"]
    assert statuses[-2].startswith("engine: unavailable, because there is no C++ compiler")
    message = "ruda_fusion runs plain PyTorch, because there is no C++ compiler"
    (warning,) = (line for line in errors.splitlines() if "Warning" in line)
    assert warning.startswith("<string>:") and message in warning and "set CXX" in warning
    assert errors.count(message) == 4


def test_the_first_context_waits_and_says_so_and_the_build_can_be_moved(
    compiler, copying, tmp_path, monkeypatch
):
    compiler(copying)
    output, errors = run(STEP + "    print(step())")
    assert output == "3" and "is building its engine" in errors
    shutil.move(tmp_path / "cache", tmp_path / "image")
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "image"))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    assert run(STEP + "    print(step())") == ("3", "")


@pytest.mark.exhaustive
def test_in_the_background_nothing_waits_for_the_build(compiler, copying, tmp_path):
    go = tmp_path / "go"
    compiler(f"until [ -e {shlex.quote(str(go))} ]; do sleep 0.05; done\n{copying}")
    program = f"""
    import pathlib, time

    early = step(background=True), step(background=True)
    pathlib.Path({str(go)!r}).touch()
    while not step(background=True):
        time.sleep(0.05)
    print(*early)
    """
    assert run(STEP + program) == ("0 0", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("background", [False, True])
def test_ctrl_c_leaves_no_compiler_running(compiler, tmp_path, background):
    """The fake compiler has a child of its own, as g++ does."""
    started = tmp_path / "started"
    compiler(f"sleep 300 & echo $! >> {shlex.quote(str(started))}; wait")
    program = f"""
    import signal, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step(background={background})
    # A signal that comes just before a sleep begins is handled only when that sleep ends.
    for _ in range(6000):
        time.sleep(0.05)
    """
    process = start(STEP + program)
    while not started.exists() or len(started.read_text().split()) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    listing = ["ps", "-o", "stat=", "-p", ",".join(started.read_text().split())]
    states = subprocess.run(listing, capture_output=True, text=True, check=False).stdout.split()
    assert all(state.startswith("Z") for state in states)
    assert not Build().failure_log.exists()


def test_a_failure_is_remembered_until_the_compiler_changes(compiler, copying, unchecked, tmp_path):
    runs = tmp_path / "runs"
    # Only the two C++ units fail, so one build counts one or two runs, whichever unit ends first.
    passing = 'case "$output" in *frames.o) exit 0;; esac'
    compiler(f"{passing}; echo >> {shlex.quote(str(runs))}; {FAILING}")
    for _ in range(3):
        with pytest.raises(EngineUnavailable, match=r"build failed; see .*log, then run"):
            Build().run()
    assert len(runs.read_text()) <= 2 and "no such header" in Build().failure_log.read_text()
    compiler(copying)
    os.utime(tmp_path / "fake-c++", (0, 0))
    Build().run()
    assert Build().is_ready()


KILLED = {
    "the driver": "kill -9 $$",
    "its child": "echo 'c++: fatal error: Killed signal terminated program cc1plus'; exit 1",
    "under a shell": "exit 137",
    "a full disk": "echo 'error writing to a.s: No space left on device'; exit 1",
}


@pytest.mark.parametrize("case", KILLED)
def test_a_compiler_that_was_killed_is_not_remembered(compiler, case):
    compiler(KILLED[case])
    with pytest.raises(EngineUnavailable, match="cut short"):
        Build().run()
    Build().require_tools()
    assert not Build().failure_log.exists()


def test_a_binary_that_fails_its_check_is_not_used(compiler):
    compiler('echo garbage > "$output"')
    with pytest.raises(EngineUnavailable, match="build failed"):
        Build().run()
    assert not Build().path.exists() and "ImportError" in Build().failure_log.read_text()


@pytest.mark.parametrize("damage", [lambda b: b[:4096], lambda b: b[:9999] + b"\xff" + b[9999:-1]])
def test_a_damaged_binary_is_built_again(compiler, copying, unchecked, built_engine, damage):
    compiler(copying)
    Build().run()
    Build().path.write_bytes(damage(Build().path.read_bytes()))
    assert not Build().is_ready()
    Build().run()
    assert Build().is_ready() and Build().path.read_bytes() == built_engine.read_bytes()


def test_a_binary_that_others_can_write_is_not_loaded(compiler, copying, unchecked):
    compiler(copying)
    Build().run()
    Build().path.chmod(0o777)
    with pytest.raises(EngineUnavailable, match="others can write"):
        Build().is_ready()


def test_the_binary_of_a_wheel_needs_no_compiler(compiler, built_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    shutil.copytree(built_engine.parent, Build().prebuilt.parent)
    Build().run()
    assert Build().is_ready()


def test_no_version_of_torch_is_refused(compiler, copying, unchecked, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    compiler(copying)
    Build().run()
    assert Build().is_ready() and "2.99.0" in Build().name


def test_macos_gets_a_bundle_and_no_flag_of_linux(compiler, tmp_path, monkeypatch):
    compiler(f'echo "$@" >> {shlex.quote(str(tmp_path / "commands"))}')
    monkeypatch.setattr(sys, "platform", "darwin")
    Build().compile(tmp_path / "engine.so")
    words = (tmp_path / "commands").read_text().split()
    assert {"-bundle", "dynamic_lookup"} <= set(words) and not {"-shared", "-fno-plt"} & set(words)


@pytest.mark.exhaustive
def test_a_wheel_and_a_source_distribution_are_whole(tmp_path, monkeypatch):
    def tool(*words, **options):
        return subprocess.run([sys.executable, "-m", *words], check=True, **options)

    tool("build", "--sdist", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    tool("pytest", "-q", "tests/test_stored_formats.py", "tests/cli/test_benchmarks.py", cwd=source)
    tool("pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, source)
    shutil.unpack_archive(next(tmp_path.glob("*-cp*.whl")), tmp_path / "site", "zip")
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "missing")
    tool("ruda_fusion", "doctor", cwd=tmp_path / "site")
