"""Stats, dumps, saved graphs and a server, with the device."""

import json

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from benchmarks.network import Served
from tests.remote.harness import assert_close
from tests.tensors import models


def dumped(context, folder):
    context.dump(folder / "dump.json")
    return json.loads((folder / "dump.json").read_text())


def test_a_context_counts_its_own_kernels_even_after_it_has_ended(wgpu):
    x = torch.randn(8, 8).to(wgpu)
    outside = x.sin()
    with ruda_fusion.fuse() as context:
        inside = (outside * 2).relu()
        x.cos()
    later = inside + 1
    counts = context.stats.counts()
    assert [counts[own] for own in ("kernels", "fused_ops", "discarded_ops")] == [1, 2, 1]
    assert counts["eager_ops"] == counts["library_ops"] == 0
    assert_close(later, (x.cpu().sin() * 2).relu() + 1)
    assert context.stats.counts() == counts


@pytest.mark.filterwarnings("ignore:.* runs on this machine's CPU")
def test_a_dump_has_the_shaders_their_lines_and_what_ran_on_the_cpu(wgpu, tmp_path):
    x = torch.rand(8, 8).to(wgpu)
    with ruda_fusion.fuse(lines=True) as context:
        y = (x @ x).tanh()
        z = y.renorm(2, 0, 9) * 3
    document = dumped(context, tmp_path)
    first, eager, last = document["steps"]
    assert [own["kind"] for own in document["steps"]] == ["kernel", "eager", "kernel"]
    assert (first["device"], eager["name"], last["name"]) == ("wgpu:0", "renorm", "fused_mul")
    assert "@compute" in document["kernels"][first["kernel"]]["source"]
    assert "y = (x @ x).tanh()" in document["lines"][first["main_line"]].values()
    assert_close(z, (x.cpu() @ x.cpu()).tanh().renorm(2, 0, 9) * 3)
    for suffix in ("txt", "dot", "html"):
        context.dump(path := tmp_path / f"dump.{suffix}")
        assert "fused_mul" in path.read_text()


@pytest.mark.filterwarnings("ignore:.* runs on this machine's CPU")
def test_an_op_on_the_cpu_is_counted_although_its_copy_back_is_a_kernel(wgpu):
    y = torch.rand(4, 4).to(wgpu)
    with ruda_fusion.fuse() as context:
        y[:, ::2].renorm_(2, 0, 9)
    assert context.stats.eager_ops == 1


def test_a_replay_shows_its_kernels(wgpu, tmp_path):
    step, x = ruda_fusion.capture(lambda x: (x @ x).softmax(1)), torch.randn(8, 8).to(wgpu)
    for _ in range(3):
        step(x)
    with ruda_fusion.fuse() as context:
        assert_close(step(x), (x.cpu() @ x.cpu()).softmax(1))
    assert (context.stats.replays, context.stats.fused_ops) == (1, 2)
    assert any("softmax" in kernel["name"] for kernel in dumped(context, tmp_path)["kernels"])


@pytest.mark.filterwarnings("ignore:.* runs on this machine's CPU")
def test_a_graph_from_the_cpu_runs_on_the_device_at_new_sizes(wgpu, tmp_path):
    model = models.saved_attention(tmp_path / "graph")
    loaded = ruda_fusion.load(tmp_path / "graph", wgpu)
    for rows in (5, 9, 12):
        with ruda_fusion.fuse() as context:
            got = loaded((x := torch.randn(rows, 8)).to(wgpu))
        assert got.device == wgpu and context.stats.kernels > 2
        assert_close(got, model(x))
    assert loaded.stats.replays == 3


def test_a_graph_from_the_device_runs_on_the_cpu(wgpu, tmp_path):
    model, x = models.convolutional().eval().requires_grad_(False), torch.randn(2, 3, 8, 8)
    want, captured = model(x), ruda_fusion.capture(model.to(wgpu))
    for _ in range(3):
        captured(x.to(wgpu))
    captured.save(tmp_path / "graph")
    assert_close(ruda_fusion.load(tmp_path / "graph")(x), want)


def test_a_graph_in_fp64_is_refused_when_it_is_loaded(wgpu, tmp_path):
    captured = ruda_fusion.capture(lambda x: x.double().sum().float())
    for _ in range(3):
        captured(torch.ones(4))
    captured.save(tmp_path / "graph")
    with pytest.raises(ValueError, match=r"wgpu has no torch\.float64"):
        ruda_fusion.load(tmp_path / "graph", wgpu)


@pytest.mark.exhaustive
def test_a_server_lends_an_adapter(client, adapter, tmp_path):
    if adapter not in pytest.importorskip("ruda_fusion.webgpu.adapters").adapters():
        pytest.skip(f"there is no adapter {adapter}")
    ids = torch.randint(50, (2, 6))

    def train(device):
        torch.manual_seed(0)
        model = models.Decoder(layers=1).to(device)
        optimizer, given = torch.optim.SGD(model.parameters(), 0.1), ids.to(device)
        return torch.tensor(models.losses(model, optimizer, lambda *_: model.loss(given), 3))

    def attend(x):
        torch.manual_seed(1)
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return y.cpu(), torch.autograd.grad(y.sum(), x)[0].cpu()

    with Served(tmp_path, device=adapter) as served:
        remote = ruda_fusion.device(served.ticket)
        assert "WebGPU" in torch.remote.get_device_name()
        assert_close(train(remote), train("cpu"))
        assert not torch.remote.stats().cpu_ops and torch.remote.stats().kernels > 0
        x = torch.randn(1, 2, 4, 8).to(remote).requires_grad_()
        assert_close(attend(x), attend(x), rtol=0, atol=0)
        assert x[x > 0].tolist() == x.cpu()[x.cpu() > 0].tolist()
        with pytest.raises(TypeError, match=r"has no torch\.float64"):
            x.double()
        torch.remote.close()
    assert "Traceback" not in served.log.read_text()
