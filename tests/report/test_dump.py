"""A dump tells what was recorded, the kernels that it became, and why each boundary is there."""

import json
import re
import sys

import pytest
import torch

import ruda_fusion
from ruda_fusion.report import steps


@pytest.fixture
def context(backend, device):
    x = torch.ones(4, 4, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        x.neg()
        kept = [((x * 2).relu() @ x).frexp()[0] + 0.5]
    assert kept[0].shape == (4, 4)
    return context


def test_json(context, document):
    dump = document(context)
    assert (dump["format"], dump["version"]) == ("ruda-fusion dump", 1)
    assert dump["stats"] == context.stats.counts()
    assert dump["eager_reasons"] == [{"op": "frexp", "reason": "no lowering", "count": 1}]
    assert [(s["kind"], s["name"], s["inputs"], s["reason"]) for s in dump["steps"]] == [
        ("discarded", "neg", [], "nothing reads its result"),
        ("kernel", "fused_mul_relu", [], "ends at: mm"),
        ("library", "mm", [1], "a library call"),
        ("eager", "frexp", [2], "no lowering"),
        ("kernel", "fused_add", [3], "ends at: the end of the context"),
    ]
    assert dump["steps"][1]["ops"] == [
        "v1: float32[4, 4] = mul(v0: float32[4, 4], 2)",
        "v2: float32[4, 4] = relu(v1: float32[4, 4])",
    ]
    for step in (dump["steps"][1], dump["steps"][4]):
        assert f"{step['name']}(" in dump["kernels"][step["kernel"]]["source"]


def test_text(context, document, tmp_path):
    context.dump(str(tmp_path / "graph.txt"))
    text, dump = (tmp_path / "graph.txt").read_text(), document(context)
    assert "1 x frexp ran eagerly: no lowering" in text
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
    assert "fused_mul_relu(" in nodes[1]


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
        (lambda x: (x * 1j).sin(), "sin", "complex"),
        (lambda x: x.polygamma(171), "polygamma", "a high order"),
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


def costly(x):
    y = (x * 2).frexp()[0] + 1
    for _ in range(2):
        (x[0, :2] + 1).sum().item()
    return y


def test_lines_are_noted_only_on_request(document):
    x, first = torch.ones(64, 64), costly.__code__.co_firstlineno
    plain, traced = (ruda_fusion.fuse(backend="numpy", lines=lines) for lines in (False, True))
    assert torch.equal(plain(costly)(x), traced(costly)(x))
    assert document(plain)["lines"] == []
    dump = document(traced)
    lines = [dump["lines"][call["line"]] for call in dump["calls"]]
    assert {(line["file"], line["function"]) for line in lines} == {(__file__, "costly")}
    assert [line["number"] - first for line in lines] == [1, 1, 3, 3, 3, 3, 3, 3, 1]
    assert [(c["op"], c["count"], dump["lines"][c["line"]]["text"]) for c in dump["costs"]] == [
        ("frexp", 1, "y = (x * 2).frexp()[0] + 1"),
        ("item", 2, "(x[0, :2] + 1).sum().item()"),
    ]
    assert "Keep the value in a tensor" in dump["costs"][1]["advice"]


def test_bytes_follow_the_sizes(backend, device, document):
    inputs = [torch.randn(length, device=device) for length in (100, 200, 300)]
    with ruda_fusion.fuse(backend=backend) as context:
        for x in inputs:
            ruda_fusion.sync((x * 2 + 1).relu())
    figures = [(step["moved_bytes"], step["saved_bytes"]) for step in document(context)["steps"]]
    assert figures == [(800, 1600), (1600, 3200), (2400, 4800)]


def test_a_replay_shows_its_eager_ops_and_its_draws_as_such(document):
    step = ruda_fusion.capture(lambda x: (x @ x).frexp()[0] * torch.rand_like(x), backend="numpy")
    for _ in range(3):
        step(torch.ones(4, 4))
    dump = document(step)
    assert [(s["kind"], s["name"], s["reason"]) for s in dump["steps"]] == [
        ("library", "mm", "a library call"),
        ("eager", "frexp", "no lowering"),
        ("eager", "rand_like", "a random draw"),
        ("kernel", "fused_mul", "ends at: the end of the function"),
    ]
    assert {cost["op"] for cost in dump["costs"]} == {"frexp", "rand_like"}


def test_no_edge_joins_two_replays_by_their_own_numbers(document):
    def second(x):
        return (x + 1) @ x

    captured = [ruda_fusion.capture(f, backend="numpy") for f in (lambda x: x.neg_(), second)]
    with ruda_fusion.fuse(backend="numpy") as context:
        for step in captured * 4:
            step(torch.ones(4, 4))
    replayed = [step for step in document(context)["steps"] if "plan" in step]
    assert [(step["plan"], len(step["inputs"])) for step in replayed] == [(0, 0), (1, 0), (1, 1)]
    assert [plan["runs"] for plan in document(context)["plans"]] == [2, 2]


@pytest.mark.parametrize(("lines", "room", "runs"), [(False, 99, [4]), (True, 2, [1, 3])])
def test_a_plan_says_when_it_is_not_shown_at_each_size(document, monkeypatch, lines, room, runs):
    monkeypatch.setattr(steps, "MAX_REPLAYED_STEPS", room)
    net = torch.nn.Softsign()
    for sizes in (3, 4, 5, 6), (7, 8, 9, 10):
        with ruda_fusion.fuse(backend="numpy", lines=lines) as context:
            for size in sizes:
                net(torch.ones(size))
    plans = document(context)["plans"]
    assert [plan["runs"] for plan in plans] == runs
    assert [plan["other_sizes"] for plan in plans] == [count > 1 for count in runs]


def test_calls_that_the_engine_lets_pass_are_counted_for_their_module(document):
    small = torch.nn.ReLU()
    with ruda_fusion.fuse() as context:
        for _ in range(40):
            small(torch.ones(2))
    (callee,) = document(context)["callees"]
    assert (callee["name"], callee["replays"], callee["line"]) == ("ReLU", 0, None)
    assert {miss["reason"]: miss["count"] for miss in callee["misses"]} == context.stats.reasons
    assert context.stats.reasons.total() == 40


def test_without_lines_no_source_is_quoted(document):
    @ruda_fusion.fuse(backend="numpy")
    def chatty(x):
        print("a secret")
        return x + 1

    with ruda_fusion.fuse() as context:
        for _ in range(3):
            chatty(torch.ones(2))
    dump = document(context)
    assert [line["function"] for line in dump["lines"]] == ["chatty"]
    assert "a secret" not in json.dumps(dump)


def test_networkx(context):
    fused, ops = context.to_networkx(), context.to_networkx(fused=False)
    assert list(fused.edges) == [(1, 2), (2, 3), (3, 4)]
    assert "fused_mul_relu(" in fused.nodes[1]["source"]
    assert [name for _, name in ops.nodes(data="name")] == ["mul", "relu", "mm", "frexp", "add"]
    assert list(ops.edges) == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_pictures_say_what_they_need(context, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_sugiyama", None)
    with pytest.raises(ImportError, match="pip install fast-sugiyama"):
        context.dump(tmp_path / "graph.html")
