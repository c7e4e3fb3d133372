"""`verify=True` catches a broken kernel, and passes whatever rounding explains."""

import re
import runpy
import sys
import tempfile
from dataclasses import replace

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion.codegen.numpy import NumpyBackend
from tests.compare import check_against_eager
from tests.integration.test_models import forward

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def damage(monkeypatch, tmp_path):
    """A function that makes a replacement in the source of every numpy kernel."""

    def replacing(pattern, new):
        def emit(*arguments):
            source = original(*arguments)
            return replace(source, text=re.sub(pattern, new, source.text))

        monkeypatch.setattr(NumpyBackend, "emit", emit)

    original = NumpyBackend.emit
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield replacing
    rf.context.engine.forget_plans()


def test_it_names_the_line_and_writes_a_script(damage, monkeypatch, capsys):
    damage(r"np\.sin\b", "np.cos")
    x, total = torch.randn(6, 5), torch.zeros(5, dtype=torch.float64)
    with pytest.raises(RuntimeError) as raised, rf.fuse(backend="numpy", verify=True):
        y = (x.t()[1:] * 2).clamp(max=torch.inf).view(torch.int32).view(torch.float32)
        line = sys._getframe().f_lineno + 1
        y = y.sin()
        total[1:] += (y + 1).softmax(0).sum(1)
    head, *_, last = str(raised.value).splitlines()
    assert f"result of sin at {__file__}:{line} differs" in head
    with pytest.raises(RuntimeError, match="never computed"):
        total.tolist()

    script = last.removeprefix("To reproduce it, run ")
    with pytest.raises(RuntimeError, match=r"result of sin at .*reproduce\.py"):
        runpy.run_path(script)
    damage("nothing at all", "")
    rf.context.engine.forget_plans()
    runpy.run_path(script)
    assert capsys.readouterr().out == "No difference this time.\n"


BROKEN = {
    "a last bit of an exact op": (lambda x: x * 3, r"c0\.astype.*", "np.float32(3.0000002)"),
    "a small error": (
        lambda x: x.exp().sum(1),
        r"np\.exp\b",
        "(lambda *a, **k: np.exp(*a, **k).__imul__(1.001))",
    ),
    "a NaN": (lambda x: x.cos().mul_(2), r"np\.cos\b", "np.sqrt"),
    "a comparison": (lambda x: x.tanh() > 0.5, r"np\.tanh\b", "np.sin"),
    "an imaginary part": (lambda x: torch.complex(x, x).exp(), r"np\.sin\b", "np.tanh"),
    "16 bits": (lambda x: x.bfloat16().tanh() * 2, r"np\.tanh\b", "np.sin"),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("case", BROKEN)
def test_it_catches(damage, case):
    fn, pattern, new = BROKEN[case]
    damage(pattern, new)
    x = torch.randn(40, 50)
    with pytest.raises(RuntimeError, match="differs from PyTorch's"):
        rf.fuse(backend="numpy", verify=True)(fn)(x)


def test_it_says_so_if_memory_is_too_short_to_check(monkeypatch):
    def short(storage):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("ruda_fusion.modes.verify.parts.copy_of", short)
    x = torch.ones(4)
    with pytest.warns(match="could not verify some kernels: no room"):
        rf.fuse(backend="numpy", verify=True)(x.add_)(1)
    assert x.tolist() == [2] * 4


TOUCHY = {
    "cancellation": lambda x: (x.exp() - x.double().exp().float()) * 1e9,
    "a sum that cancels": lambda x: ((x - x.flip(0)) * 1e4).sum() / 1e-3,
    "a comparison": lambda x: x.tanh() == x.double().tanh().float(),
    "a tie": lambda x: (x.sin() ** 2 + x.cos() ** 2).argmax(1),
    "a root of nearly nothing": lambda x: (1 - x.sin() ** 2 - x.cos() ** 2).abs().sqrt(),
    "complex numbers": lambda x: (torch.complex(x, x.flip(0)) * 2).exp().sqrt().sum(0),
    "complex cancellation": lambda x: (torch.complex(x, -x).exp().log() - x) * 1e6,
    "in place": lambda x: x.clone()[1::2].sigmoid_().sub_(0.5).mul_(1e6),
}


@pytest.mark.parametrize("case", TOUCHY)
def test_it_passes_what_rounding_explains(backend, device, case):
    x = torch.randn(300, 200, device=device)
    checked, plain = (rf.fuse(backend=backend, verify=verify) for verify in (True, False))
    assert torch.equal(checked(TOUCHY[case])(x), plain(TOUCHY[case])(x))
    assert checked.stats.kernels == plain.stats.kernels > 0


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ConvNextForImageClassification"])
def test_a_model_raises_no_alarm(backend, device, name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check_against_eager(forward(name, device), backend, verify=True).kernels > 4


def test_it_draws_no_random_number_and_writes_once(backend, device):
    def fn():
        x = torch.randn(64, 64, device=device)
        x.add_(1).mul_(2)
        return x, (x.exp() - x.double().exp().float()).mul(1e9).isfinite(), torch.rand(3)

    assert check_against_eager(fn, backend, verify=True).kernels
