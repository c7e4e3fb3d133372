"""Which recorder serves, and what the user is told. Scripts stand in for the compiler."""

import shlex
import shutil
import warnings

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion import context
from ruda_fusion.cli import main
from ruda_fusion.engine.choice import Choice
from ruda_fusion.engine.native.build import Build
from tests.compare import check_against_eager


@pytest.fixture
def built(why_not_native):
    if why_not_native:
        pytest.skip(why_not_native)
    return Build().path


@pytest.fixture
def compiler(built, tmp_path, monkeypatch):
    """Empties the cache and hides the compiler. It is a function that installs a fake one."""
    script = tmp_path / "fake-c++"
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RUDA_FUSION_RECORDER", "auto")
    monkeypatch.setenv("CXX", shlex.quote(str(script)))

    def install(body):
        script.write_text(f"#!/bin/sh\nfor output; do :; done\n{body}\n")
        script.chmod(0o755)

    return install


@pytest.fixture
def copying(built):
    return f'cp {shlex.quote(str(built))} "$output"'


FAILING = "echo 'error: no such header' >&2; exit 1"


@pytest.fixture(params=["no C++ compiler", "the build failed", "not one of those tested"])
def obstacle(request, compiler, monkeypatch):
    """Sets one up, and returns the words that name it."""
    if request.param == "the build failed":
        compiler(FAILING)
    if request.param == "not one of those tested":
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    return request.param


@pytest.fixture
def first_use(monkeypatch):
    """The process has not chosen yet."""
    portable = context._scopes.choice.portable
    choice = Choice(context._scopes.choice.oracle)
    choice.portable = portable
    monkeypatch.setattr(context._scopes, "choice", choice)
    return choice


def test_an_obstacle_gives_one_warning_and_the_python_recorder(obstacle, first_use):
    x = torch.randn(8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rf.enable()  # unlike `fuse()`, it waits for the build
        rf.disable()
        kernels = [check_against_eager(lambda: x * 2 + 1, "numpy").kernels for _ in range(2)]
    (warning,) = caught
    assert "records in Python" in str(warning.message) and obstacle in str(warning.message)
    assert warning.filename == __file__
    assert kernels == [1, 1] and context._scopes.recorder is first_use.portable


def test_an_obstacle_is_an_error_if_the_native_recorder_is_named(obstacle, first_use, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_RECORDER", "native")
    with pytest.raises(RuntimeError) as raised, rf.fuse():
        pass
    assert obstacle in str(raised.value)


def test_a_bad_setting_lists_the_good_ones_and_leaves_nothing_open(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RUDA_FUSION_RECORDER", "fast")
        with pytest.raises(ValueError, match=r"'fast'.*auto, native, python"), rf.fuse():
            pass
    x = torch.randn(8)
    assert check_against_eager(lambda: x * 2 + 1, "numpy").kernels == 1


# A process loads the native recorder once, so these tests need their own.
PROGRAM = """
import os, pathlib, time, warnings
import torch
import ruda_fusion as rf
from ruda_fusion import context
from ruda_fusion.engine.native.build import Build

warnings.filterwarnings("error", "ruda_fusion")

def step():
    with rf.fuse(backend="numpy") as fused:
        y = torch.arange(3.0) * 2 + 1
    assert y.tolist() == [1, 3, 5] and fused.stats.kernels == 1
    print(type(context._scopes.recorder).__name__)

def finish_build():
    pathlib.Path(os.environ["GO"]).touch()
    while not Build().path.exists():
        time.sleep(0.05)
"""


@pytest.fixture
def go(compiler, copying, tmp_path):
    """The build waits for this file."""
    go = tmp_path / "go"
    wait = f"for _ in $(seq 600); do [ -e {shlex.quote(str(go))} ] && break; sleep 0.1; done"
    compiler(f"{wait}\n{copying}")
    return go


def test_a_finished_build_takes_over_at_the_next_outermost_context(go, python):
    rest = """
with rf.fuse(backend="numpy"):
    step()
    finish_build()
    step()
step()
"""
    assert python(PROGRAM + rest, GO=go).split() == ["PortableRecorder"] * 2 + ["NativeRecorder"]


def test_a_process_that_only_replays_takes_up_a_finished_build(go, python):
    rest = """
from ruda_fusion.replay.captured import REPLAYS_PER_CONTEXT

net, x = torch.nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
captured = rf.capture(net)
for calls in (3, REPLAYS_PER_CONTEXT):
    assert all(torch.equal(captured(x), net(x)) for _ in range(calls))
    print(captured._variants[0].guards.watch._sight is not None)
    finish_build()
assert captured.stats.recordings == 2
"""
    assert python(PROGRAM + rest, GO=go).split() == ["False", "True"]


def test_what_doctor_built_works_elsewhere_without_a_compiler(
    compiler, copying, python, tmp_path, monkeypatch
):
    compiler(copying)
    doctor = "from ruda_fusion.cli import main; assert main(['doctor']) == 0"
    assert f"recorder: native, from {Build().path}" in python(doctor)
    shutil.move(tmp_path / "cache", tmp_path / "image")
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "image"))
    assert python(PROGRAM + "step()", CXX=tmp_path / "missing") == "NativeRecorder"


def test_doctor_names_the_obstacle_and_fails(obstacle, capsys):
    assert main(["doctor"]) == 1
    *others, last = capsys.readouterr().out.splitlines()
    assert last.startswith("recorder: python, because") and obstacle in last
    assert "backend numpy: works" in others


def test_doctor_tries_a_failed_build_again(compiler):
    for complaint in ("first", "second"):
        compiler(f"echo {complaint} >&2; exit 1")
        assert main(["doctor"]) == 1
        assert Build().log.read_text().strip() == complaint


def test_doctor_builds_nothing_for_the_python_recorder(compiler, monkeypatch, capsys):
    compiler(FAILING)
    monkeypatch.setenv("RUDA_FUSION_RECORDER", "python")
    assert main(["doctor"]) == 0
    assert "recorder: python, because RUDA_FUSION_RECORDER" in capsys.readouterr().out
    assert not Build().log.exists()


def test_doctor_gives_a_bad_setting_one_line(monkeypatch, capsys):
    monkeypatch.setenv("RUDA_FUSION_RECORDER", "fast")
    with pytest.raises(SystemExit) as raised:
        main(["doctor"])
    assert raised.value.code == 2 and "auto, native, python" in capsys.readouterr().err
