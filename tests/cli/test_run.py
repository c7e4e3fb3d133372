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


CODE = PROGRAM.replace("__file__", "'__file__' in globals()")


@pytest.mark.parametrize(
    "program",
    [
        ["my app/__main__.py"],
        pytest.param(["my app"], marks=pytest.mark.exhaustive),
        ["-m", "my app"],
        pytest.param(["-mmy app"], marks=pytest.mark.exhaustive),
        ["-c", CODE],
        pytest.param([f"-c{CODE}"], marks=pytest.mark.exhaustive),
    ],
    ids=["script", "folder", "-m NAME", "-mNAME", "-c CODE", "-cCODE"],
)
def test_a_program_runs_as_under_python(program, both, tmp_path):
    (tmp_path / "my app").mkdir()
    (tmp_path / "my app" / "__main__.py").write_text(PROGRAM)
    plain, fused = both([*program, "-o", "$HOME; x", "-cx", "--", "-m"], ["-o", "graph.json"])
    assert plain.stdout.endswith("Config 2097152.0\nat exit\n")
    assert (fused.returncode, fused.stdout) == (0, plain.stdout), fused.stderr
    assert fused.stderr.startswith("ruda-fusion: kernels ")
    assert json.loads((tmp_path / "graph.json").read_text())["stats"]["fused_ops"] == 3


@pytest.mark.parametrize(
    "text", ["raise SystemExit(7)", "def f():\n    1 / 0\nf()", "if", "raise GeneratorExit"]
)
def test_a_script_keeps_its_exit_status_and_its_traceback(text, both, tmp_path):
    (tmp_path / "script.py").write_text(text)
    plain, fused = both(["script.py"])
    assert fused.returncode == plain.returncode != 0
    assert fused.stderr.startswith(plain.stderr + "ruda-fusion: the program did not import")


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", ["import torch", "from ruda_fusion import fuse"])
def test_a_script_sets_things_up_before_torch_loads(first, both, tmp_path):
    (tmp_path / "networkx.py").write_text("OWN = True")
    (tmp_path / "script.py").write_text(
        f"""
import os, sys, networkx
print(networkx.OWN)
del sys.modules["networkx"], sys.path[0]
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
sys.stderr = sys.stdout
{first}
import torch
print(torch.get_num_threads(), (torch.ones(8) * 2).sum().item())
"""
    )
    plain, fused = both(["script.py"])
    assert fused.stdout == plain.stdout == "True\n1 16.0\n"
    assert "fused_ops 3" in fused.stderr


@pytest.mark.exhaustive
def test_the_module_that_imports_torch_gets_its_barriers(both, tmp_path):
    (tmp_path / "script.py").write_text(
        """
from safetensors.torch import load, save
import torch
x = torch.ones(8)
print(sorted(load(save({"x": x.mul_(2), "y": torch.arange(4).bfloat16() + 1})).items()))
"""
    )
    plain, fused = both(["script.py"])
    assert (fused.returncode, fused.stdout) == (0, plain.stdout), fused.stderr
