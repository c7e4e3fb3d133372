"""Choosing an adapter, whole models, limits and failures."""

import contextlib
import ctypes
import io
import itertools

import pytest
import torch

import ruda_fusion
from ruda_fusion.cli import main
from ruda_fusion.webgpu.adapters import adapters
from tests.tensors import models
from tests.webgpu.checks import check


def test_names_of_adapters(wgpu, adapter):
    assert ruda_fusion.device(adapter) == wgpu == torch.device("wgpu", 0)
    with pytest.raises(ValueError, match="none of"):
        ruda_fusion.device("wgpu:fast")
    with pytest.raises(RuntimeError, match=rf"no .* 'wgpu:99'; it has .*'{adapter}'"):
        ruda_fusion.device("wgpu:99")
    # A software adapter is never taken unasked, and neither is a second adapter.
    other, listed = ("wgpu", "wgpu:0") if adapter == "wgpu:cpu" else ("wgpu:cpu",) * 2
    with pytest.raises(RuntimeError, match="room for one" if listed in adapters() else "has no"):
        ruda_fusion.device(other)


def test_no_driver_offers_its_llvm_to_other_libraries(wgpu):
    """Triton would bind to it in place of its own, and crash on import."""
    assert not hasattr(ctypes.CDLL(None), "LLVMContextCreate")


def test_a_decoder_gives_the_cpus_tokens_and_stops_compiling(wgpu):
    model, ids = models.Decoder(layers=1).eval(), torch.randint(50, (1, 3))
    want = list(itertools.islice(model.tokens(ids), 12))
    tokens, before = model.to(wgpu).tokens(ids.to(wgpu)), torch.wgpu.stats()
    with ruda_fusion.fuse() as context:
        got = list(itertools.islice(tokens, 9))
        warm = torch.wgpu.stats()
        got += itertools.islice(tokens, 3)
    after = torch.wgpu.stats()
    assert got == want and context.stats.replays
    assert (after.compiled, after.cpu_ops) == (warm.compiled, before.cpu_ops)


@pytest.mark.parametrize(
    "kind", ["convolutional", pytest.param("transformer", marks=pytest.mark.exhaustive)]
)
def test_training_gives_the_cpus_losses(wgpu, kind):
    def train(device):
        torch.manual_seed(0)
        images, ids = torch.randn(4, 3, 8, 8).to(device), torch.randint(50, (2, 9)).to(device)
        model = (models.Decoder() if kind == "transformer" else models.convolutional()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        loss = (lambda m, _: m.loss(ids)) if kind == "transformer" else lambda m, _: m(images).var()
        return models.losses(model, optimizer, loss, 3)

    before = torch.wgpu.stats().cpu_ops
    torch.testing.assert_close(train(wgpu), train("cpu"), rtol=1e-4, atol=1e-6)
    assert torch.wgpu.stats().cpu_ops == before


def test_new_scalars_need_no_new_kernel(wgpu):
    x = torch.randn(9)
    check(wgpu, lambda x: x * 4.5 + 7.25, x)
    before = torch.wgpu.stats().compiled
    check(wgpu, lambda x: x * 5.5 + 9.75, x)
    assert torch.wgpu.stats().compiled == before


def test_an_op_in_place_reads_what_it_overlaps_as_it_was(wgpu):
    x = torch.arange(600.0).to(wgpu)
    x.view(2, 300)[:, 1:].copy_(x.view(2, 300)[:, :-1])
    assert x[:300].tolist() == [0, *range(299)]


@pytest.mark.filterwarnings("ignore:.*runs on this machine's CPU")
def test_pooling_along_one_axis_has_the_cpus_strides(wgpu):
    for needs_gradient in False, True:
        x = torch.randn(4, 6, 5, requires_grad=needs_gradient)
        got, want = (torch.max_pool1d(own.mT, 2, 1, 1) for own in (x.to(wgpu), x))
        torch.testing.assert_close(got.cpu(), want)
        assert got.stride() == want.stride()


def test_any_other_op_runs_on_the_cpu_and_is_counted(wgpu):
    x, before = torch.randn(9), torch.wgpu.stats().cpu_ops
    assert x.to(wgpu).median().item() == x.median().item()
    assert torch.wgpu.stats().cpu_ops - before == {"median": 1}


def test_a_bad_index_raises_at_the_next_read(wgpu):
    x = torch.ones(4).to(wgpu)
    for index in (4, 2**32, -5):
        with pytest.raises(IndexError, match="out of range"):
            x[torch.tensor([0, index], device=wgpu)].tolist()
    with pytest.raises(IndexError, match="no distribution"):
        (-x).multinomial(1).item()
    assert x.tolist() == [1] * 4


def test_limits_are_refused_and_the_device_goes_on(wgpu):
    x = torch.ones(4, device=wgpu)
    for wide in (x.double, lambda: torch.ones(2).double().to(wgpu)):
        with pytest.raises(TypeError, match=r"WebGPU .* has no torch\.float64"):
            wide()
    with pytest.raises(torch.OutOfMemoryError, match="at most"):
        torch.empty(2**32, device=wgpu)
    with pytest.raises(RuntimeError, match="never computed: WebGPU cannot"):
        x[:1].expand(2**32).sum().item()
    assert (x + 1).tolist() == [2] * 4


def test_a_lost_device_raises(wgpu, adapter):
    from wgpu.backends.wgpu_native._ffi import lib

    from ruda_fusion.webgpu import adapters, native, runtime

    other = runtime.WebGpuRuntime(adapters.adapters()[adapter])
    other.grow(1, 4)
    lib.wgpuDeviceDestroy(native.handle_of(other._launcher._gpu))
    with pytest.raises(RuntimeError, match="has lost the device"):
        other.grow(2, 4)
    with pytest.raises(Exception, match="device is lost"):
        other.read(1, 0, memoryview(bytearray(4)))


def test_buffers_are_pooled_and_freed(wgpu):
    before = torch.wgpu.memory_allocated()
    x = torch.ones(1000, device=wgpu)
    for _ in range(5):
        assert (x := x + 1).sum().item() > 0
    assert torch.wgpu.memory_allocated() == before + 4096
    torch.wgpu.empty_cache()
    assert x.resize_(5000)[:1000].tolist() == [6] * 1000


def test_the_commands_take_the_device(wgpu, adapter, tmp_path):
    target = tmp_path / "small.py"
    target.write_text(
        "import torch\n"
        "def build(device):\n"
        "    return lambda x: (x * 2).softmax(1), (torch.randn(8, 64, device=device),)\n"
    )
    before, printed = torch.wgpu.stats().kernels, io.StringIO()
    with contextlib.redirect_stdout(printed):
        assert main(["doctor"]) == 0
        options = "--device", adapter, "--rounds", "1", "--calls", "1"
        assert main(["bench", f"{target}:build", *options]) == 0
    assert f"device {adapter}: " in printed.getvalue()
    assert f"wgpu ({torch.wgpu.get_device_name()})" in printed.getvalue()
    assert torch.wgpu.stats().kernels > before
