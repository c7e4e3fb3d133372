"""A large result is made after the CUDA graph, and not copied out of it."""

import pytest
import torch

import ruda_fusion
from ruda_fusion.replay.cuda_graphs import workspace
from ruda_fusion.replay.execution import segments
from tests.compare import compare
from tests.replay import CALLS, compiled_graph

ROWS, WIDTH, WORDS = 16, 32, 4096
# Each with the ops of its tail. The last op before an ending is the tanh of a matmul.
ENDINGS = {
    "a matmul": (lambda x, head: x @ head, ["tanh", "mm"]),
    "a fused op": (lambda x, head: (x @ head).relu(), ["tanh", "mm", "relu"]),
    "small results too": (
        lambda x, head: (y := x @ x.t(), x @ head, y.add_(1).sum(1)),
        ["mm", "add_", "sum"],
    ),
    "a write and a draw": (
        lambda x, head: x @ head.mul_(0.5) + torch.rand_like(x[:, :1]),
        ["tanh", "mul_", "mm", "rand_like", "add"],
    ),
    "a small result": (lambda x, head: (x @ head).amax(1), None),
    "too long a tail": (lambda x, head: (x @ head, *(x + n for n in range(20))), None),
}


@pytest.fixture(autouse=True)
def _logits_are_large(monkeypatch):
    monkeypatch.setattr(segments, "LARGE_RESULT_BYTES", 4 * ROWS * WORDS)


def network(ending, randn):
    weight = randn(WIDTH, WIDTH) / WIDTH**0.5

    def fn(x, head):
        x = x if x.abs().sum() > 0 else x + 1
        for _ in range(24):
            x = (x @ weight).tanh()
        return ending(x, head)

    return fn


@pytest.mark.parametrize("name", ENDINGS)
def test_where_the_tail_starts(name):
    ending, want = ENDINGS[name]
    step = ruda_fusion.capture(network(ending, torch.randn), backend="numpy")
    for _ in range(3):
        step(torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WORDS))
    graph, ops = compiled_graph(step).graph, compiled_graph(step).ops
    start = segments.tail_start(graph, graph.calls, ops)
    assert (start and [call.name for call in graph.calls[start:]]) == want


def classifier(randn):
    weight, head = randn(4, 4, 3, 3) / 6, randn(4, 10)

    def fn(x):
        for _ in range(24):
            x = torch.conv2d(x, weight, padding=1).tanh()
        return x.mean((2, 3)) @ head

    return fn


def test_the_only_matmul_is_in_the_tail():
    step = ruda_fusion.capture(classifier(torch.randn), backend="numpy")
    for _ in range(3):
        step(torch.randn(2, 4, 8, 8))
    graph, ops = compiled_graph(step).graph, compiled_graph(step).ops
    start = segments.tail_start(graph, graph.calls, ops)
    assert [call.name for call in graph.calls[start:]] == ["tanh", "mean", "mm"]


@pytest.mark.gpu
def test_a_graph_without_matmuls_holds_no_memory_for_them(monkeypatch):
    monkeypatch.setattr(workspace._PrivateStream, "prepare_cublas", None)
    fn = classifier(lambda *shape: torch.randn(shape, device="cuda"))
    step = ruda_fusion.capture(fn)
    for x in torch.randn(CALLS, 2, 4, 8, 8, device="cuda"):
        compare(step(x), fn(x), tolerance=1e-3)
    assert step.stats.cuda_graphs == CALLS - 3


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ENDINGS)
def test_a_tail_gives_eagers_results_to_keep(check, randn, name):
    fn = network(ENDINGS[name][0], randn)
    stats = check(fn, lambda: (randn(ROWS, WIDTH), randn(WIDTH, WORDS)), tolerance=1e-4)
    # A graph writes an argument where it is, and is made again when that has moved.
    made_again = name == "a write and a draw"
    assert (stats.replays, stats.cuda_graphs) == (CALLS - 2, CALLS - 3 - made_again)


@pytest.mark.gpu
def test_a_result_too_large_to_copy_does_not_cost_the_graph():
    def randn(*shape):
        return torch.randn(shape, device="cuda")

    fn, head = network(torch.matmul, randn), randn(WIDTH, 2**16)
    step, inputs = ruda_fusion.capture(lambda x: fn(x, head)), randn(CALLS, 1024, WIDTH)
    for got, x in zip(list(map(step, inputs)), inputs, strict=True):
        compare(got, fn(x, head), tolerance=1e-4)
    assert step.stats.cuda_graphs == CALLS - 3
