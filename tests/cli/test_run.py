"""`ruda-fusion run` is `python`, with fusion on and a summary at the end."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PROGRAM = """
import atexit, os, pickle, sys, threading, torch

class Config:
    pass

def checkpoint():
    threading.main_thread().join()
    x = torch.ones(2**20)
    print(pickle.loads(pickle.dumps(Config())).__class__.__name__, (x * 2).sum().item())

threading.Thread(target=checkpoint).start()
atexit.register(print, "at exit")
print(__name__, __file__, __package__, sys.argv, sys.path[0], sys.modules["__main__"].Config)
os.chdir("..")
"""


@pytest.fixture
def both(tmp_path):
    """A function that runs a command line under `python`, and then under `run` with options."""

    def run(words, options=()):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return [
            subprocess.run(
                [sys.executable, *runner, *words],
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                text=True,
                timeout=300,
            )
            for runner in ([], ["-m", "ruda_fusion", "run", "--backend", "numpy", *options])
        ]

    return run


@pytest.mark.parametrize("program", [["my app/__main__.py"], ["my app"], ["-m", "my app"]])
def test_a_program_runs_as_under_python(program, both, tmp_path):
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app" / "__main__.py").write_text(PROGRAM)
    plain, fused = both([*program, "-o", "$HOME; x", "--", "-m"], ["-o", "graph.json"])
    assert plain.stdout.endswith("Config 2097152.0\nat exit\n")
    assert (fused.returncode, fused.stdout) == (0, plain.stdout), fused.stderr
    assert fused.stderr.startswith("ruda-fusion: kernels ")
    assert json.loads((tmp_path / "graph.json").read_text())["stats"]["fused_ops"] == 3


@pytest.mark.parametrize("text", ["raise SystemExit(7)", "def f():\n    1 / 0\nf()", "if"])
def test_a_script_keeps_its_exit_status_and_its_traceback(text, both, tmp_path):
    (tmp_path / "script.py").write_text(text)
    plain, fused = both(["script.py"])
    assert fused.returncode == plain.returncode != 0
    assert fused.stderr.startswith(plain.stderr + "ruda-fusion: kernels 0")
