"""A saved graph runs without its function, and a bad file is refused."""

import functools
import json
import random
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import ruda_fusion
from ruda_fusion.replay import internals
from ruda_fusion.replay.saved import files
from tests.compare import compare

FIRST_VERSION = Path(__file__).parents[1] / "data" / "graph-1.safetensors"


def make_function(device="cpu"):
    """The one in `FIRST_VERSION`. It has constants, state, a value guard and library calls."""
    table = torch.arange(48.0, device=device).view(6, 8).sin()
    total = torch.zeros(8, device=device)

    def fn(tokens, *, scale):
        x = F.layer_norm(F.embedding(tokens, table), (8,)) * scale
        heads = x.view(1, 2, 3, 4)
        x = F.gelu(F.scaled_dot_product_attention(heads, heads, heads), approximate="tanh")
        logits = x.reshape(3, 8) @ table.t()
        total.add_(x.reshape(3, 8).sum(0))
        if scale.sum() > 0:
            logits = logits.masked_fill(logits < -1, -torch.inf)
        return {"best": logits.topk(2).values.exp(), "rest": [total.half(), None, "text"]}

    return fn


def arguments(sign=1, device="cpu"):
    return torch.randint(6, (3,), device=device), sign * (torch.rand(8, device=device) + 0.5)


def save_function(path, device="cpu", backend="torch"):
    """Both branches, with its state back at zero."""
    step = ruda_fusion.capture(make_function(device), backend=backend)
    for sign in (1, 1, -1, -1):
        tokens, scale = arguments(sign, device)
        step(tokens, scale=scale)
    for cell in step.__wrapped__.__closure__:
        if cell.cell_contents.dim() == 1:
            cell.cell_contents.zero_()
    step.save(path)


def check_loaded(loaded, device="cpu"):
    fn = make_function(device)
    for sign in (1, -1, -1, 1, 1):
        tokens, scale = arguments(sign, device)
        compare(loaded(tokens, scale=scale), fn(tokens, scale=scale), tolerance=2e-3)
    assert loaded.stats.replays == 5 and loaded.stats.fused_ops > loaded.stats.eager_ops


def captured(fn, *args):
    step = ruda_fusion.capture(fn, backend="torch")
    for _ in range(2):
        step(*args)
    return step


def test_a_round_trip(tmp_path, backend, device):
    save_function(tmp_path / "graph", device, backend)
    assert [path.name for path in tmp_path.iterdir()] == ["graph"]
    check_loaded(ruda_fusion.load(tmp_path / "graph", device, backend=backend), device)


@pytest.mark.parametrize(
    "backend", ["numpy", "llvm", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
def test_a_file_of_the_first_version(backend, device):
    check_loaded(ruda_fusion.load(FIRST_VERSION, device, backend=backend), device)


@pytest.mark.gpu
def test_a_file_from_a_gpu_runs_on_a_cpu(tmp_path):
    save_function(tmp_path / "graph", "cuda")
    check_loaded(ruda_fusion.load(tmp_path / "graph", backend="numpy"))


@pytest.mark.exhaustive
def test_another_process_needs_none_of_the_code(tmp_path, python):
    layer = torch.nn.Conv1d(2, 3, 2).requires_grad_(False)
    captured(lambda x: layer(x).relu().sum(), torch.randn(1, 2, 5)).save(tmp_path / "graph")
    printed = python(f"""
        import torch, ruda_fusion
        print(ruda_fusion.load({str(tmp_path / "graph")!r})(torch.ones(1, 2, 5)).item())
    """)
    compare(float(printed), layer(torch.ones(1, 2, 5)).relu().sum().item())


def test_ops_that_the_meta_device_misjudges(tmp_path):
    def fn(x):
        (leaf := x.detach().requires_grad_()).unfold(0, 2, 1).sum().backward()
        return leaf.grad, (x > 0) >> 1

    captured(fn, torch.randn(5)).save(tmp_path / "graph")
    compare(ruda_fusion.load(tmp_path / "graph", backend="numpy")(x := torch.randn(5)), fn(x))


def test_complex_numbers_need_the_second_version(tmp_path):
    def fn(x):
        return (x + (2 - 1j)) * torch.tensor(3j), complex(0, torch.inf)

    captured(fn, torch.randn(5)).save(tmp_path / "graph")
    with safe_open(tmp_path / "graph", "pt") as file:
        assert file.metadata()["version"] == "2"
    got, want = ruda_fusion.load(tmp_path / "graph", backend="numpy")(x := torch.randn(5)), fn(x)
    compare(got[0], want[0])
    assert got[1] == want[1]


def test_arguments_that_do_not_fit():
    loaded, (tokens, scale) = ruda_fusion.load(FIRST_VERSION, backend="numpy"), arguments()
    strided = scale.repeat_interleave(2)[::2]
    compare(loaded(tokens, scale=strided), make_function()(tokens, scale=scale), tolerance=2e-3)
    for args, kwargs in [((tokens, scale), {}), ((tokens.int(),), {"scale": scale}), ((), {})]:
        with pytest.raises(ValueError, match=r"takes \(int64\[3\], scale=float32\[8\]\), on cpu"):
            loaded(*args, **kwargs)
    with pytest.raises(ValueError, match="invalid index"):
        loaded(tokens + 6, scale=scale)
    with pytest.raises(ValueError, match="no backward"):
        loaded(tokens, scale=scale.requires_grad_())


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    path, x = tmp_path / "graph", torch.eye(2)
    path.write_text("old")
    with pytest.raises(RuntimeError, match=r"nothing to save.*depends on the data"):
        captured(torch.nonzero, x).save(path)
    with pytest.raises(ValueError, match="is not one that a saved graph may run"):
        captured(torch.linalg.det, x).save(path)
    assert [own.read_text() for own in tmp_path.iterdir()] == ["old"]


def test_an_op_that_the_device_lacks(monkeypatch):
    monkeypatch.setattr(internals, "has_kernel", lambda func, _: func.__name__ != "topk.default")
    with pytest.raises(ValueError, match="cpu has no kernel for its op topk"):
        ruda_fusion.load(FIRST_VERSION)
    with pytest.raises(ValueError, match="cpu or cuda"):
        ruda_fusion.load(FIRST_VERSION, "meta")


def rewrite(path, change=lambda document: None, source=FIRST_VERSION, **metadata):
    """A changed copy, with a checksum that fits."""
    with safe_open(source, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        old = file.metadata()
    change(document := json.loads(old["document"]))
    text = json.dumps(document)
    new = {"document": text, "checksum": str(zlib.crc32(text.encode()))}
    save_file(tensors, path, old | new | metadata)
    return path


def _step(document, op):
    return next(step for step in document["graphs"][0]["steps"] if step.get("op") == op)


def _operand(document, at, value):
    _step(document, "mm.default")["args"][0]["tensor"][at] = value


REFUSALS = {
    "not one that a saved graph may run": lambda d: _step(d, "mm.default").update(
        op="from_file.default"
    ),
    "beyond its storage": lambda d: _operand(d, 4, 1),
    "out of range": lambda d: _operand(d, 3, [-8, 1]),
    "PyTorch refuses its call of mm": lambda d: _operand(d, 2, [3, 7]),
    "no known word": lambda d: _step(d, "gelu.default").update(kwargs={"approximate": "x = 1"}),
    "-1 for its dtype": lambda d: _step(d, "_to_copy.default").update(kwargs={"dtype": -1}),
    "read before it is made": lambda d: d["graphs"][0]["steps"].pop(0),
    "larger than the memory": lambda d: d["graphs"][0]["slots"].append(2**40 - 1),
    "constant is damaged": lambda d: d["checksums"].clear(),
}


@pytest.mark.parametrize("complaint", REFUSALS)
def test_a_bad_graph_is_refused(tmp_path, complaint):
    with pytest.raises(ValueError, match=complaint):
        ruda_fusion.load(rewrite(tmp_path / "graph", REFUSALS[complaint]))


def test_a_training_step_and_the_operands_that_its_kernels_trust(tmp_path):
    layers = [nn.ReplicationPad2d(1), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.LayerNorm(2, 1.0), nn.Softmax(1))
    optimizer, x = torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(2, 2, 5, 5)

    def fn(x):
        (loss := net(x).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    captured(fn, x).save(source := tmp_path / "training")
    loaded = ruda_fusion.load(source, backend="torch")
    compare([loaded(x) for _ in range(3)], [fn(x) for _ in range(3)])

    def shorten(document, op, at):
        operand = _step(document, f"{op}.default")["args"][at]["tensor"]
        operand[2][0] = 1

    trusted = {"native_batch_norm": 3, "native_batch_norm_backward": 6, "convolution_backward": 0}
    trusted |= {"native_layer_norm_backward": 3, "native_group_norm_backward": 0}
    trusted |= {"_softmax_backward_data": 1, "_adaptive_avg_pool2d_backward": 0}
    for op, at in trusted.items():
        path = rewrite(tmp_path / "graph", functools.partial(shorten, op=op, at=at), source)
        with pytest.raises(ValueError, match=f"its call of {op}"):
            ruda_fusion.load(path)


def test_a_newer_foreign_or_oversized_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"format version '3'.*upgrade"):
        ruda_fusion.load(rewrite(tmp_path / "graph", version="3"))
    with pytest.raises(ValueError, match="no saved graph"):
        ruda_fusion.load(FIRST_VERSION.with_name("quantized-1.safetensors"))
    with pytest.raises(ValueError, match="not a regular file"):
        ruda_fusion.load(tmp_path)
    monkeypatch.setattr(files, "MAX_HEADER_BYTES", 100)
    with pytest.raises(ValueError, match="header is larger"):
        ruda_fusion.load(FIRST_VERSION)


def test_damaged_bytes_are_refused(tmp_path):
    whole, pick, path = FIRST_VERSION.read_bytes(), random.Random(0), tmp_path / "graph"
    for trial in range(300):
        at = pick.choice([pick.randrange(len(whole)), pick.randrange(8), len(whole) - 1 - trial])
        flipped = bytes([whole[at] ^ pick.randrange(0x40, 0x100)])
        path.write_bytes(whole[:at] + (flipped + whole[at + 1 :]) * bool(trial % 4))
        with pytest.raises(ValueError, match="cannot load"):
            ruda_fusion.load(path)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutate(document, pick):
    """One place gets a value from elsewhere in the graph, a nearby number, or an odd value."""
    del document["graphs"][1:]
    places = list(_places(document["graphs"][0]))
    node, key = pick.choice(places)
    old = node[key]
    alike = [other[at] for other, at in places if type(other[at]) is type(old) and at == key]
    odd = [None, True, -1, 0, 2**31, 2**63, 1e300, "", "import os", [], {}, [[]], {"float": "nan"}]
    near = [old - 1, old + 1, old * 2] if type(old) is int else alike
    node[key] = json.loads(json.dumps(pick.choice(pick.choice([alike, alike, near, odd]))))


def test_a_changed_graph_is_refused_or_stays_within_its_memory(tmp_path):
    """The numpy backend checks every access."""
    pick, (tokens, scale), outcomes = random.Random(0), arguments(-1), []
    for _ in range(150):
        path = rewrite(tmp_path / "graph", lambda document: mutate(document, pick))
        try:
            ruda_fusion.load(path, backend="numpy")(tokens.clone(), scale=scale.clone())
            outcomes.append("ran")
        except ValueError as error:
            outcomes.append("refused" if "cannot load" in str(error) else "did not fit")
    assert min(outcomes.count("ran"), outcomes.count("refused")) > 20


@pytest.mark.parametrize("command", ["bench", "dump"])
def test_the_command_takes_a_file(tmp_path, capsys, command):
    from ruda_fusion.cli import main

    common = [command, str(FIRST_VERSION), "--device", "cpu", "--backend", "numpy"]
    if command == "dump":
        assert main([*common, "-o", str(tmp_path / "dump.txt")]) == 0
        assert "layer_norm" in (tmp_path / "dump.txt").read_text()
        return
    assert main([*common, "--capture", "--json", "--rounds", "1", "--calls", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["contenders"]) == ["eager", "fused", "captured"]
    assert report["calls_before_replay"] == 2 and report["check"]["status"] in ("exact", "close")


def test_a_result_with_countless_paths_replays_and_is_not_saved(tmp_path):
    nested = []
    for _ in range(60):
        nested = [nested, nested]
    step, x = ruda_fusion.capture(lambda x: (x * 2, nested), backend="torch"), torch.randn(3)
    for _ in range(3):
        doubled, returned = step(x)
    assert doubled.equal(x * 2) and returned is nested and step.stats.replays
    with pytest.raises((ValueError, RuntimeError), match="containers repeat"):
        step.save(tmp_path / "graph")
