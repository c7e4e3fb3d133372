"""The `ruda-fusion` command, as a user types it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ruda_fusion
from ruda_fusion.cli import main
from ruda_fusion.cli.bench.examples import EXAMPLES
from ruda_fusion.cli.bench.saved import saved_builder
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.settings import NUMERICS

QUICK = ["--device", "cpu", "--backend", "numpy", "--rounds", "1", "--calls", "1"]

TARGETS = """
import itertools
import torch

builds = itertools.count()

def chain(device):
    print("building")
    return (lambda x: (x * 2 + 1).relu()), (torch.randn(64, 33, device=device),)

def whole():
    return torch.randn(64, 33) * 2 + 1

def dropped():
    torch.ones(8) * 2

def wrong_when_fused(device):
    error = next(builds) == 1  # the second build is the fused run's
    return (lambda x: x + error), (torch.zeros(8),)

def returns_a_tensor(device):
    return torch.ones(8)

def trains(device):
    weight = torch.ones(8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5)

    def step(x):
        (weight * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return weight.detach() + 0

    step.weight = weight
    return step, (torch.ones(8),)

def takes_two(a, b):
    return a + b
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_targets.py").write_text(TARGETS)
    (tmp_path / "broken.py").write_text("raise OSError('no data')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_targets", None)


def bench(capsys, target, *options, status=0):
    assert main(["bench", target, *QUICK, "--json", *options]) == status
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stopped:
        main(argv)
    printed = capsys.readouterr()
    assert (stopped.value.code, printed.out) == (2, "")
    return printed.err.splitlines()


def test_table_goes_to_stdout_and_progress_to_stderr(capsys):
    assert main(["bench", "my_targets.py:chain", *QUICK]) == 0
    printed = capsys.readouterr()
    for text in ("first call ms", "wall ms", "GPU ms", "peak MB", "\neager ", "\nfused "):
        assert text in printed.out
    assert "results: exact" in printed.out
    assert "round 1 of 1" in printed.err


@pytest.mark.parametrize("target", ["my_targets.py:chain", "my_targets:chain", "my_targets:whole"])
def test_json_of_each_kind_of_function(capsys, target):
    report = bench(capsys, target)
    assert (report["target"], report["check"]["status"]) == (target, "exact")
    assert (report["stats"]["kernels"], report["stats"]["eager_ops"]) == (1, 0)
    assert list(report["contenders"]) == ["eager", "fused"]
    assert report["contenders"]["eager"]["peak_bytes"] >= 64 * 33 * 4
    assert report["contenders"]["fused"]["gpu_ms"] is None


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_fuse(capsys, name):
    assert main(["dump", name, "--device", "cpu", "--backend", "numpy", "-o", "graph.txt"]) == 0
    assert "eager_ops 0" in capsys.readouterr().out
    assert "fused_" in Path("graph.txt").read_text()


def test_saved_hugging_face_model(capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    report = bench(capsys, "hf:tiny", "--batch", "2", "--length", "8")
    assert report["check"]["status"] in ("exact", "close")
    assert report["stats"]["kernels"] > 0
    assert "at most 8" in refusal(capsys, "bench", "hf:tiny", *QUICK)[-1]


def test_saved_graph_gets_random_complex_inputs(capsys, tmp_path):
    step, path = ruda_fusion.capture(lambda z: (z * 2).exp()), tmp_path / "waves.graph"
    for _ in range(2):
        step(torch.ones(64, dtype=torch.complex64))
    step.save(path)
    _, (z,) = saved_builder(path)("cpu")
    assert z.real.all() and z.imag.all()
    assert bench(capsys, str(path))["check"]["status"] in ("exact", "close")


def test_wrong_result_sets_the_exit_status(capsys):
    assert bench(capsys, "my_targets.py:wrong_when_fused", status=1)["check"]["status"] == "differs"


def test_dropped_result_does_not_pass_as_a_match(capsys):
    assert bench(capsys, "my_targets.py:dropped")["check"]["status"] == "unchecked"


def test_torch_compile_is_a_third_contender(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn: fn)  # the real one takes half a minute
    report = bench(capsys, "my_targets.py:chain", "--compile")
    assert list(report["contenders"]) == ["eager", "fused", "torch.compile"]


def test_torch_compile_gets_an_optimizer_of_its_own(capsys, monkeypatch):
    weights = []
    monkeypatch.setattr(torch, "compile", lambda fn: weights.append(fn.weight.tolist()) or fn)
    bench(capsys, "my_targets.py:trains", "--compile")
    assert weights == [[1] * 8]


def test_max_autotune_is_a_further_contender(capsys, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda fn, mode=None: modes.append(mode) or fn)
    report = bench(capsys, "my_targets.py:chain", "--compile", "--max-autotune")
    assert list(report["contenders"]) == ["eager", "fused", "torch.compile", "max-autotune"]
    assert modes == [None, "max-autotune-no-cudagraphs"]


def test_failure_of_max_autotune_leaves_torch_compile(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn: fn)
    report = bench(capsys, "my_targets.py:chain", "--compile", "--max-autotune")
    assert list(report["contenders"]) == ["eager", "fused", "torch.compile"]
    assert (report["compile_error"], report["max_autotune_error"][:9]) == (None, "TypeError")


@pytest.mark.parametrize("numerics", NUMERICS)
def test_every_numerics_of_fuse_is_accepted(capsys, numerics):
    report = bench(capsys, "my_targets.py:chain", "--numerics", numerics)
    assert report["settings"]["numerics"] == numerics


def test_failure_of_torch_compile_leaves_the_other_two(capsys, monkeypatch):
    def fail(fn):
        raise RuntimeError("no C++ compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", fail)
    report = bench(capsys, "my_targets.py:chain", "--compile")
    assert list(report["contenders"]) == ["eager", "fused"]
    assert report["compile_error"] == "RuntimeError: no C++ compiler"


@pytest.mark.gpu
def test_gpu_time_and_launches(capsys):
    fused = bench(capsys, "bias_gelu", "--device", "cuda", "--backend", "triton")["contenders"][
        "fused"
    ]
    assert (fused["kernels"], fused["gpu_library_ms"]) == (1, 0)
    assert fused["gpu_ms"] is not None


@pytest.mark.parametrize("suffix", [".txt", ".json", ".dot"])
def test_dump_names_the_kernel(folder, suffix):
    path = folder / f"graph{suffix}"
    argv = ["dump", "my_targets.py:chain", "--device", "cpu", "--backend", "numpy", "-o", str(path)]
    assert main(argv) == 0
    assert "fused_" in path.read_text()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", ["bench", "dump"]),
        ("bench nothing", ["file.py:name", "module:name", "hf:MODEL", *EXAMPLES]),
        ("bench hf:", ["hf:MODEL"]),
        ("bench missing.py:f", ["missing.py", "file.py:name"]),
        ("bench missing_module:f", ["missing_module", "module:name"]),
        ("bench broken.py:f", ["broken.py", "no data"]),
        ("bench my_targets.py:missing", ["missing", "chain", "whole"]),
        ("bench my_targets.py:takes_two", ["(fn, args)", "take nothing"]),
        ("dump my_targets.py:returns_a_tensor -o graph.txt", ["Tensor", "(fn, args)"]),
        ("bench rope --backend cuda", ["triton", "numpy", "torch"]),
        ("bench rope --numerics loose", ["eager", "exact"]),
        ("bench rope --device tpu", ["tpu", "cpu"]),
        ("throughput --device tpu", ["tpu", "cpu", "WebGPU"]),
        ("warm rope --device wgpu:cpu", ["nothing to warm", "WebGPU"]),
        ("bench rope --rounds 0", ["--rounds", "1 or more"]),
        ("bench rope --batch 2", ["--batch", "hf:MODEL"]),
        ("dump rope -o graph.png", [".txt", ".json", ".dot"]),
        ("run missing.py", ["no file missing.py"]),
        ("run -o graph.png broken.py", [".txt", ".json", ".dot"]),
        ("run --backend cuda broken.py", ["triton", "numpy", "torch"]),
        ("cache", ["info", "clear"]),
        ("dump rope -o missing/graph.txt", ["no folder missing"]),
    ],
)
def test_mistake_gets_one_line(capsys, command, words):
    [line] = refusal(capsys, *command.split())
    assert [word for word in words if word not in line] == []


def test_backend_that_cannot_run_says_why(capsys, monkeypatch):
    backends = {"triton": "not installed", "numpy": None, "torch": None}
    monkeypatch.setattr(ruda_fusion, "backends", lambda: backends)
    [line] = refusal(capsys, "bench", "rope", "--backend", "triton")
    assert "triton" in line
    assert "numpy" in line


def test_runs_as_a_module(request):
    command = [sys.executable, "-m", "ruda_fusion", "--version"]
    printed = subprocess.check_output(command, cwd=request.config.rootpath, text=True)
    assert printed.strip() == ruda_fusion.__version__


def test_dump_can_time_the_kernels(folder, monkeypatch):
    figures = throughput.Throughput(((1, 1e-6),), 0, 0, 0, 0)
    monkeypatch.setattr(throughput, "remembered", lambda device: figures)
    assert main(["dump", "my_targets:chain", *QUICK[:4], "--profile", "-o", "graph.json"]) == 0
    dump = json.loads((folder / "graph.json").read_text())
    assert ["seconds" in step for step in dump["steps"]] == [True]
    assert dump["lines"][0]["text"].startswith("return (lambda x:")
