"""A short run of the fuzzer. `python -m tests.differential.fuzz` makes long ones."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.differential.fuzz import chains
from tests.differential.fuzz.check import fuzz
from tests.differential.fuzz.replayed import check_replays


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        pytest.param("numpy", 50, marks=pytest.mark.exhaustive),
        ("numpy-small", 60),
        ("driver", 40),
        ("hip", 10),
        ("llvm", 60),
        ("llvm-small", 41),
        pytest.param("interpreter", 8, marks=pytest.mark.exhaustive),
        ("interpreter-small", 12),
        pytest.param("interpreter-portable", 40, marks=pytest.mark.exhaustive),
        pytest.param("triton", 25, marks=pytest.mark.gpu),
    ],
    indirect=["backend"],
)
def test_random_programs_equal_eager(backend, device, count):
    totals = fuzz(count, device, backend, seed=count + len(backend))
    assert totals["programs"] == count
    assert totals["fused_ops"] > max(count, totals["eager_ops"])
    assert totals["gradients"] >= count // 10


def test_random_programs_replay_and_load(backend, device):
    count = 24 if device == "cpu" else 12
    totals = fuzz(count, device, backend, seed=8, checker=check_replays)
    assert totals["loaded"] > 0.9 * count
    assert totals["fused_ops"] > max(count, totals["eager_ops"])


@pytest.mark.exhaustive
def test_the_command_for_long_runs():
    command = [sys.executable, "-m", "tests.differential.fuzz", "2", "--jobs", "1"]
    command += ["--backends", "numpy"]
    assert "'programs': 2" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_chains_of_inexact_ops_are_as_close_as_eagers(backend, device):
    assert sum(chains.check(seed, backend, device, most=2**14) for seed in range(8)) > 8
