"""A dump tells what was recorded, the kernels that it became, and why each boundary is there."""

import re

import pytest
import torch

import ruda_fusion


@pytest.fixture
def context(backend, device):
    x = torch.ones(4, 4, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        x.neg()
        kept = [((x * 2).relu() @ x).lgamma() + 0.5]
    assert kept[0].shape == (4, 4)
    return context


def test_json(context, document):
    dump = document(context)
    assert (dump["format"], dump["version"]) == ("ruda-fusion dump", 1)
    assert dump["stats"] == context.stats.counts()
    assert dump["eager_reasons"] == [{"op": "lgamma", "reason": "no lowering", "count": 1}]
    assert [(s["kind"], s["name"], s["inputs"], s["reason"]) for s in dump["steps"]] == [
        ("discarded", "neg", [], "nothing reads its result"),
        ("kernel", "fused_mul_relu", [], "ends at: mm"),
        ("library", "mm", [1], "a library call"),
        ("eager", "lgamma", [2], "no lowering"),
        ("kernel", "fused_add", [3], "ends at: the end of the context"),
    ]
    assert dump["steps"][1]["ops"] == [
        "v1: float32[4, 4] = mul(v0: float32[4, 4], 2)",
        "v2: float32[4, 4] = relu(v1: float32[4, 4])",
    ]
    for step in (dump["steps"][1], dump["steps"][4]):
        assert f"def {step['name']}(" in dump["kernels"][step["kernel"]]["source"]


def test_text(context, document, tmp_path):
    context.dump(str(tmp_path / "graph.txt"))
    text, dump = (tmp_path / "graph.txt").read_text(), document(context)
    assert "1 x lgamma ran eagerly: no lowering" in text
    assert "1. kernel fused_mul_relu (source 0): ends at: mm" in text
    assert "2. library mm, after 1" in text
    assert all(op in text for step in dump["steps"] for op in step["ops"])
    assert all(kernel["source"] in text for kernel in dump["kernels"])


def test_dot(context, tmp_path):
    context.dump(tmp_path / "graph.DOT")
    first, _, *statements, last = (tmp_path / "graph.DOT").read_text().splitlines()
    assert (first, last) == ("digraph fused {", "}")
    text = r'"(?:[^"\\]|\\.)*"'
    node = rf"  step\d \[label={text}, fillcolor=\w+(, tooltip={text})?\];"
    nodes = [line for line in statements if re.fullmatch(node, line)]
    edges = [line.strip() for line in statements if line not in nodes]
    assert edges == ["step1 -> step2;", "step2 -> step3;", "step3 -> step4;"]
    assert len(nodes) == 5
    assert "ends at: mm" in nodes[1]
    assert "def fused_mul_relu" in nodes[1]


@pytest.mark.parametrize("name", ["graph.png", "graph"])
def test_a_wrong_suffix_lists_the_right_ones(tmp_path, name):
    with pytest.raises(ValueError, match=r"use one of: \.txt, \.json, \.dot"):
        ruda_fusion.fuse().dump(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_context_that_ran_nothing_can_be_dumped(document):
    dump = document(ruda_fusion.fuse())
    assert (dump["steps"], dump["kernels"]) == ([], [])


@pytest.mark.parametrize(
    ("read", "cause"),
    [(lambda y: y.item(), "item"), (repr, "__repr__"), (ruda_fusion.sync, "sync")],
)
def test_a_read_is_named_as_the_boundary(document, read, cause):
    x = torch.ones(1)
    with ruda_fusion.fuse(backend="numpy") as context:
        y = x + 1
        read(y)
    assert [step["reason"] for step in document(context)["steps"]] == [f"ends at: {cause}"]


def test_a_boundary_between_two_kernels_of_one_flush_has_its_reason(backend, device, document):
    x = torch.ones(20, 20, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        y = x.cumsum(0).cumsum(1)
    first, second = document(context)["steps"]
    assert y[-1, -1].item() == 400
    assert first["reason"] == "ends at: the end of the context"
    assert second["inputs"] == [0]
    assert re.match(r"it follows another kernel, and \w+", second["reason"])


def test_layers_share_one_source(backend, device, document):
    x = y = torch.eye(4, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        for _ in range(3):
            y = (y * 2) @ x
    dump = document(context)
    assert [step["kernel"] for step in dump["steps"] if step["kind"] == "kernel"] == [0, 0, 0]
    assert len(dump["kernels"]) == 1


@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x: x.nonzero(), "nonzero", "no lowering"),
        (lambda x: x[x > 0], "index", "mask index"),
        (lambda x: x * 1j, "mul", "complex"),
        (lambda x: x.index_put_((x.long()[0],), -x, True), "index_put_", "accumulating"),
    ],
)
def test_each_eager_op_has_its_reason(document, fn, op, reason):
    x = torch.eye(3)
    with ruda_fusion.fuse(backend="numpy") as context:
        fn(x)
    dump = document(context)
    (step,) = (step for step in dump["steps"] if step["kind"] == "eager")
    assert step["name"] == op
    assert reason in step["reason"]
    assert dump["eager_reasons"] == [{"op": op, "reason": step["reason"], "count": 1}]
