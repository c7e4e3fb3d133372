"""Settings, logging, the profiler and `torch.compile`: the ways in besides `fuse()`."""

import logging

import pytest
import torch

import ruda_fusion as rf
from tests.compare import check_against_eager, compare

GPU = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("value", "is_on"),
    [*((off, False) for off in ("0\r", "false\r", "0 ", " ", "n", "OFF")), (" Yes\r", True)],
)
def test_switches_as_people_type_them(value, is_on, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_DISABLE", value)
    monkeypatch.setenv("RUDA_FUSION_BACKEND", " NumPy\r")
    stats = check_against_eager(lambda: torch.ones(8) * 2, None, fuses=False)
    assert stats.kernels == (not is_on)


@pytest.mark.parametrize("name", ["DISABLE", "VERIFY", "AUTOTUNE", "BACKGROUND", "LINES"])
def test_an_unknown_word_is_an_error_that_names_its_variable(name, monkeypatch):
    monkeypatch.setenv(f"RUDA_FUSION_{name}", "flase")
    with pytest.raises(ValueError, match=f"RUDA_FUSION_{name} is 'flase'; use 1"), rf.fuse():
        pass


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
