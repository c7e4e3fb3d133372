"""Scripts, settings, logging, the profiler and `torch.compile`: the ways in besides `fuse()`."""

import json
import logging
import sys
from pathlib import Path

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion.cli import main
from tests.compare import check_against_eager, compare

GPU = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs text as a script, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def command(text, *options, arguments=()):
        Path("my script.py").write_text(f"import os, sys, torch\n{text}")
        return main(["run", "--backend", "numpy", *options, "my script.py", *arguments])

    return command


def test_a_script_runs_fused_with_its_own_arguments(run, capsys, tmp_path):
    text = "os.chdir('..'); print(__name__, sys.argv, (torch.ones(2) * 2 + 1).tolist())"
    assert run(text, "-o", "graph.json", arguments=["-o", "$HOME; x"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "__main__ ['my script.py', '-o', '$HOME; x'] [3.0, 3.0]\n"
    assert printed.err.startswith("ruda-fusion: kernels 1,")
    assert json.loads((tmp_path / "graph.json").read_text())["stats"]["fused_ops"] == 3


def test_a_script_keeps_its_exit_status_and_its_traceback(run, capsys):
    with pytest.raises(SystemExit, match="7"):
        run("sys.exit(7)")
    assert "ruda-fusion: kernels 0" in capsys.readouterr().err
    assert run("1 / 0") == 1
    assert capsys.readouterr().err.splitlines()[1] == '  File "my script.py", line 2, in <module>'


def test_a_script_is_over_when_its_threads_are(run, capsys):
    assert run("import threading; threading.Timer(0.1, print, ['late']).start()") == 0
    assert capsys.readouterr().out == "late\n"


def test_an_option_comes_from_its_argument_and_then_its_variable(monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_BACKEND", "numpy")
    monkeypatch.setenv("RUDA_FUSION_NUMERICS", "exact")
    x = torch.ones(4)
    assert check_against_eager(lambda: x.exp() + 1, None).fused_ops == 1
    assert check_against_eager(lambda: x.exp() + 1, None, numerics="eager").fused_ops == 2
    assert check_against_eager(lambda: x.exp() + 1, "torch").fused_ops == 0
    monkeypatch.setenv("RUDA_FUSION_NUMERICS", "loose")
    with pytest.raises(ValueError, match="'loose' in RUDA_FUSION_NUMERICS; use one of: eager"):
        rf.fuse()


@pytest.mark.usefixtures("fresh_plans")
def test_the_log_is_silent_until_asked(caplog):
    x = torch.ones(4)
    check_against_eager(lambda: x * 2, "numpy")
    assert not caplog.records
    with caplog.at_level(logging.INFO, "ruda_fusion"):
        check_against_eager(lambda: x * 2 + 1, "numpy")
    (message,) = caplog.messages
    assert message.startswith("compiled 2 ops in") and message.endswith(": fused_mul_add")


@pytest.mark.parametrize("backend", ["numpy", "llvm", GPU], indirect=True)
def test_the_profiler_shows_kernels_by_name(backend, device):
    x = torch.ones(4, device=device)
    with torch.profiler.profile() as profile:
        check_against_eager(lambda: (x * 2).relu(), backend)
    assert [e.name for e in profile.events() if "fused" in e.name] == ["fused_mul_relu"]


@pytest.fixture
def installed(request, tmp_path, monkeypatch):
    """The project's entry points, as installing it would declare them."""
    project = pytest.importorskip("tomllib").loads(request.config.inipath.read_text())["project"]
    (tmp_path / "ruda_fusion-0.dist-info").mkdir()
    (tmp_path / "ruda_fusion-0.dist-info" / "METADATA").write_text("Name: ruda-fusion")
    with (tmp_path / "ruda_fusion-0.dist-info" / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
    monkeypatch.syspath_prepend(tmp_path)
    from torch._dynamo.backends import registry

    registry._discover_entrypoint_backends.cache_clear()
    registry._discover_entrypoint_backends()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("installed")
def test_it_is_a_backend_of_torch_compile(backend, device):
    def step(fn):
        x = torch.linspace(-1, 1, 8, device=device, requires_grad=True)
        y = fn(x)
        return y, torch.autograd.grad(y, x, y.detach())

    def chain(x):
        return (x * 2).sin() + 1

    compiled = torch.compile(chain, backend="ruda_fusion", options={"backend": backend})
    compare(step(compiled), step(chain))
    with torch.profiler.profile() as profile:
        step(compiled)
    names = [event.name for event in profile.events() if "fused" in event.name]
    assert names == ["fused_mul_sin_add", "fused_cos_mul"]


@pytest.mark.usefixtures("installed")
def test_compiled_decoding_works_inside_a_context(backend, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    prompt = torch.randint(3, 99, (1, 5), device=device)
    how = transformers.CompileConfig(backend="ruda_fusion", mode=None, options={"backend": backend})
    how._compile_all_devices = True
    want = model.generate(prompt, min_new_tokens=6, max_new_tokens=6)
    with rf.fuse(backend=backend) as context:
        got = model.generate(
            prompt,
            min_new_tokens=6,
            max_new_tokens=6,
            cache_implementation="static",
            compile_config=how,
        )
    compare(got, want)
    assert hasattr(model, "_compiled_call") and context.stats.kernels > 6 * 4
