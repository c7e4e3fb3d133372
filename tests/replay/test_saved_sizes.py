"""A saved graph serves the sizes that its function did, and a file cannot lie about them."""

import dataclasses
import functools
import json
import math
import random
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import ruda_fusion
from ruda_fusion.cli import main
from ruda_fusion.context import engine
from ruda_fusion.engine import barriers, binary
from ruda_fusion.replay.saved import expressions, validation, variants
from tests.compare import compare
from tests.replay.test_saved_graphs import mutate, rewrite

SECOND_VERSION = Path(__file__).parents[1] / "data" / "graph-2.safetensors"


pytestmark = pytest.mark.usefixtures("without_grad")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graph"


def warmed(fn, make, sizes=(4, 6)):
    """The captured function, after three calls on the arguments of each size."""
    step = ruda_fusion.capture(fn, backend="torch")
    for size in sizes:
        for _ in range(3):
            step(*make(size))
    return step


def check(path, fn, make, sizes, backend="numpy"):
    """Load the file, compare it with the function at these sizes, and return it."""
    loaded = ruda_fusion.load(path, backend=backend)
    for size in sizes:
        args = make(size)
        compare(loaded(*args), fn(*args), tolerance=1e-4)
    assert loaded.stats.replays == len(sizes)
    return loaded


def rows(count):
    return (torch.randn(count, 8),)


def version_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["version"]


def second(x, count, scale):
    """The function in `SECOND_VERSION`, which was recorded at `second_arguments` of 4 and 6."""
    y = (x + POSITIONS[: len(x)]).softmax(-1) @ POSITIONS[:8]
    return (y[: len(x) // 2] * (scale / math.sqrt(count))).max(-1)[:2], len(x) + count


POSITIONS = torch.arange(256.0).view(32, 8).cos()


def second_arguments(size):
    return torch.randn(size, 8), 2 * size + 1, size / 7


def test_any_batch_is_served_and_near_ones_share_their_kernels(path):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    warmed(model, rows, (2, 5)).save(path)
    check(path, model, rows, (2, 5, 3, 40))
    loaded = check(path, model, rows, (5, 7, 6))
    variant = loaded._variants[0]
    assert (len(variant._ranges), len(variant._own), version_of(path)) == (1, 0, "2")
    assert loaded.stats.kernels == 3


def test_a_file_without_symbols_keeps_the_first_version(path):
    warmed(torch.sin, rows, [4]).save(path)
    assert version_of(path) == "1"


def test_a_file_of_the_second_version():
    loaded = check(SECOND_VERSION, second, second_arguments, (4, 6, 9, 32, 5))
    args = torch.randn(7, 8), 100, -2.5
    compare(loaded(*args), second(*args))
    assert loaded.stats.fused_ops > 0 and not len(loaded._variants[0]._own)


def test_without_the_engine(monkeypatch):
    # The barriers that this process has put up stay, and need the engine.
    monkeypatch.setattr(barriers, "binary", types.SimpleNamespace(module=binary.module))
    monkeypatch.setattr(binary, "module", None)
    monkeypatch.setattr(engine, "is_available", lambda: False)
    check(SECOND_VERSION, second, second_arguments, (6, 9, 6))


@pytest.mark.parametrize("command", ["bench", "dump"])
def test_the_command_runs_the_recorded_sizes(path, capsys, command):
    common = [command, str(SECOND_VERSION), "--device", "cpu", "--backend", "numpy"]
    if command == "dump":
        assert main([*common, "-o", str(dump := path.with_suffix(".txt"))]) == 0
        assert "[6, 8]" in dump.read_text()
    else:
        assert main([*common, "--json", "--rounds", "1", "--calls", "1"]) == 0
        assert json.loads(capsys.readouterr().out)["check"]["status"] in ("exact", "close")


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    count: int


def _attend(x):
    heads = x.view(1, -1, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


# A function, and its arguments at a size.
CASES = {
    "a length alone": (lambda x: len(x) * 2, rows),
    "a returned shape": (lambda x: (x + 1, tuple(x.shape), 1 / len(x)), rows),
    "a nested integer": (
        lambda own: (own["x"].sum(0) * own["n"][0], own["n"]),
        lambda n: ({"x": torch.randn(3, 8), "n": [n]},),
    ),
    "a dataclass": (lambda own: own.x * own.count, lambda n: (Request(*rows(n), 3 * n),)),
    "a tensor that it never reads": (
        lambda batch: batch["x"].exp(),
        lambda n: ({"labels": torch.zeros(n), "x": torch.randn(n, 8)},),
    ),
    "two parts of one storage": (lambda a, b: a - b, lambda n: torch.randn(2 * n, 8).chunk(2)),
    "a stride": (lambda x: x.sum(0), lambda n: (torch.randn(3, 2 * n)[:, :2],)),
    "a transposed argument": (lambda x: x * 2, lambda n: (torch.randn(3, n).t(),)),
    "an offset into a constant": (lambda x, n: x + POSITIONS[n : n + 3], lambda n: (*rows(3), n)),
    "an expanded constant": (lambda x: torch.cat([x, POSITIONS[5].expand_as(x)]), rows),
    "attention": (_attend, rows),
    "a value guard": (lambda x: x + 1 if x.abs().sum() > 0 else x, rows),
}


@pytest.mark.parametrize("name", CASES)
def test_new_sizes(name, path):
    fn, make = CASES[name]
    warmed(fn, make).save(path)
    check(path, fn, make, (4, 6, 9, 3))


def test_a_written_argument(path):
    warmed(lambda x: x.mul_(2).sum(0), rows).save(path)
    x = torch.randn(9, 8)
    doubled = x * 2
    compare((ruda_fusion.load(path, backend="numpy")(x), x), (doubled.sum(0), doubled))


def test_each_branch_keeps_its_sizes(path):
    def fn(x, scale):
        return (x.sin() if len(x) % 2 else x.cos()) * (scale if scale > 1 else -scale)

    def make(size):
        return *rows(size), size / 10

    warmed(fn, make, (4, 6, 7, 12)).save(path)
    loaded = check(path, fn, make, (2, 8, 9, 14))
    with pytest.raises(ValueError, match=r"\(s0 % 2\) == 0.*gt\(f0, 1\) == True"):
        loaded(*make(13))


def test_arguments_that_fit_no_variant():
    loaded, x = ruda_fusion.load(SECOND_VERSION, backend="numpy"), torch.randn(6, 8)
    taken = re.escape("takes (float32[s0, 8], s1, f0) with ") + r"\d <= s0 <= 32, s1 >= 2"
    wrong = [(*rows(33), 5, 0.5), (*rows(1), 5, 0.5), (x.t(), 5, 0.5), (x, 5, 1), (x, 5.0, 0.5)]
    for args in [*wrong, (x, True, 0.5), (x, -3, 0.5), (x, 2**70, 0.5), (x, x, 0.5)]:
        with pytest.raises(ValueError, match=taken):
            loaded(*args)
    assert loaded.stats.replays == 0


def test_sizes_that_must_be_equal(path):
    warmed(torch.add, lambda n: rows(n) + rows(n)).save(path)
    with pytest.raises(ValueError, match=re.escape("(float32[s0, 8], float32[s0, 8])")):
        ruda_fusion.load(path)(*rows(7), *rows(5))


def test_an_argument_is_never_copied_into_a_layout_that_overlaps(path):
    warmed(lambda x: x * 2, lambda n: (torch.randn(3, 8)[:, :n],)).save(path)
    loaded = ruda_fusion.load(path, backend="numpy")
    compare(loaded(x := torch.randn(3, 7)), x * 2)
    with pytest.raises(ValueError, match="takes"):
        loaded(torch.randn(3, 9))


def test_the_numbers_of_its_state_are_saved_as_they_are_now(path):
    state = {}

    def fn(x):
        return x * state["scale"] + state["table"].sum() / state["count"], state["count"]

    def make(size):
        state.update(table=torch.randn(2 * size), count=size * size, scale=size / 3)
        return rows(size)

    step = warmed(fn, make)
    make(11)
    step.save(path)
    assert check(path, fn, rows, (3, 6, 8)).stats.variants == 1


def test_state_that_follows_a_size_is_refused(path):
    state = {"last": 6}

    def fn(x):
        last, state["last"] = state["last"], len(x)
        return x * last

    step = ruda_fusion.capture(fn, backend="torch")
    for size in (4, 6, 6, 6):
        state["last"] = 6
        step(*rows(size))
    with pytest.raises(ValueError, match="changes Python state that it reads"):
        step.save(path)


def test_what_the_format_cannot_compute_is_saved_at_its_recorded_value(path, monkeypatch):
    def fn(x, angle):
        return x * math.atan(angle / 2)

    warmed(fn, lambda n: (*rows(n), n / 10)).save(path)
    loaded = check(path, fn, lambda n: (*rows(n), 0.6), (6, 9))
    with pytest.raises(ValueError, match=re.escape("(float32[s0, 8], 0.6)")):
        loaded(*rows(6), 0.7)
    monkeypatch.setattr(expressions, "MAX_DEPTH", 1)
    warmed(half := lambda x: x[: len(x) // 2] + 1, rows).save(path)
    check(path, half, rows, (4, 6))
    assert version_of(path) == "1"


def test_a_constant_keeps_what_any_size_can_reach_and_no_more(path):
    table = torch.randn(20, 100)
    table[:, 4] = secret = 12345.678
    warmed(fn := lambda x: x + table[2 : len(x) + 2, 3:4], rows).save(path)
    stored = b"".join(tensor.numpy().tobytes() for tensor in load_file(path).values())
    assert torch.tensor(secret).numpy().tobytes() not in stored
    check(path, fn, rows, (4, 6, 18))


@pytest.mark.parametrize("sizes", [(4,), (4, 6)])
def test_variants_that_overlap_must_agree(path, sizes):
    model = nn.Linear(8, 8)
    step = warmed(model, rows, sizes)
    with torch.inference_mode():
        for _ in range(3):
            step(*rows(7))
    step.save(path)
    check(path, model, rows, (4, 9))
    with torch.autocast("cpu"):
        for _ in range(3):
            step(*rows(8))
    with pytest.raises(ValueError, match="two of its variants take the same arguments"):
        step.save(path)


def test_a_binding_is_validated_once_and_few_are_remembered(monkeypatch):
    monkeypatch.setattr(variants, "MAX_INSTANCES", 2)
    loaded, checked = ruda_fusion.load(SECOND_VERSION, backend="torch"), []
    monkeypatch.setattr(validation, "check_extents", lambda g: checked.append(g.inputs[0].layout))
    for size in (7, 7, 8, 7, 9, 8):
        loaded(*second_arguments(size))
    assert [layout.shape[0] for layout in checked] == [7, 8, 9, 8]


def _changed(path, change):
    def change_first(document):
        del document["graphs"][1:]
        change(document["graphs"][0])

    return rewrite(path, change_first, SECOND_VERSION)


def _size(graph, *terms):
    graph["sizes"].append(list(terms))
    return {"size": len(graph["sizes"]) - 1}


def _call(graph, op):
    return next(step for step in graph["steps"] if step["op"] == op)


def _nested(depth):
    return [1, {"floordiv": [[_nested(depth - 1)], [[2]]]}] if depth else [1, 0]


def _formula(function, *args, **rest):
    return lambda g: g["formulas"].append({"function": function, "args": args, **rest})


def _intricate_shape(graph):
    graph["outputs"][0][2:4] = [_size(graph, [1, 0], [-5])] * 20, [1] * 20


REFUSALS = [
    ("nested too deeply", lambda g: _size(g, _nested(100))),
    ("too high a degree", lambda g: _size(g, [1] + [0] * 50)),
    ("too many terms", lambda g: _size(g, *[[1, 0]] * 1000)),
    ("too long", lambda g: _size(g, *[[1, {"mod": [[[1, 0]] * 60, [[7]]]}]] * 60)),
    ("too intricate", _intricate_shape),
    ("more than 256 symbols", lambda g: g["symbols"].extend([2] * 300)),
    ("in place of a int", lambda g: _size(g, [1, "__import__('os')"])),
    ("in place of a int", lambda g: _size(g, [1, {"size": 0}])),
    ("out of range", lambda g: _size(g, [1, 9])),
    ("out of range", lambda g: _size(g, [2**62, 0], [2**62, 0])),
    ("out of range", lambda g: g.update(symbols=[1, 13])),
    ("depends on no symbol", lambda g: _size(g, [1, 0], [-1, 0])),
    ("divisor is not positive", lambda g: _size(g, [1, {"mod": [[[1, 0]], []]}])),
    ("no argument gives a symbol", lambda g: g["symbols"].append(5)),
    ("fail its own conditions", lambda g: g["conditions"].append([{"size": 0}, "==", -1])),
    ("no known relation", lambda g: g["conditions"].append([{"size": 0}, "or", 0])),
    ("not a function that a formula may call", _formula("eval", 1)),
    ("formula is garbled", _formula("pow", 2**40, 2**40, equals=0)),
    ("formula is garbled", _formula("mul", "text", 2**40)),
    ("formula fails", _formula("truediv", 1.0, 0)),
    ("out of range", _formula("neg", {"formula": 99})),
]


@pytest.mark.parametrize(("complaint", "change"), REFUSALS)
def test_a_bad_expression_is_refused(path, complaint, change):
    with pytest.raises(ValueError, match=f"cannot load.*{complaint}"):
        ruda_fusion.load(_changed(path, change))


def _set_operand(graph, op, position, place, value):
    _call(graph, op)["args"][position]["tensor"][place] = value


# Each is true of the recorded six rows, and not of the given number.
LIES = [
    ("beyond its storage", 33, lambda g: g["conditions"].clear()),
    (
        "beyond its storage",
        7,
        lambda g: _set_operand(g, "mm.default", 0, 4, _size(g, [1, 0], [-6])),
    ),
    ("out of range", 5, lambda g: _set_operand(g, "mm.default", 0, 4, _size(g, [1, 0], [-6]))),
    ("refuses its call of add", 7, lambda g: _set_operand(g, "add.Tensor", 1, 2, [6, 8])),
    ("does not fit its slot", 5, lambda g: g["slots"].__setitem__(1, 6 * 8 * 4)),
    (
        "divisor is not positive",
        5,
        lambda g: g.update(result=_size(g, [1, {"mod": [[[1, 0]], [[1, 0], [-5]]]}])),
    ),
]


@pytest.mark.parametrize(("complaint", "size", "change"), LIES)
def test_a_graph_is_checked_at_each_size(path, complaint, size, change):
    loaded = ruda_fusion.load(_changed(path, change), backend="numpy")
    loaded(*second_arguments(6))
    with pytest.raises(ValueError, match=f"not valid for s0 = {size}.*{complaint}"):
        loaded(*second_arguments(size))
    assert loaded.stats.replays == 1


def test_a_kernel_does_not_serve_a_size_at_which_its_op_is_another(path):
    """The second operand has all the rows at first, and is one row to broadcast at five."""

    def shrink(graph):
        _set_operand(graph, "add.Tensor", 1, 2, [_size(graph, [5, 0], [-24]), 8])

    loaded = ruda_fusion.load(_changed(path, shrink), backend="numpy")
    compare(loaded(*(args := second_arguments(6))), second(*args))
    x, *numbers = second_arguments(5)
    compare(loaded(x, *numbers), second(x + POSITIONS[0] - POSITIONS[:5], *numbers), tolerance=1e-4)


@pytest.mark.parametrize("factor", [2**57, 2**61])
def test_huge_terms_that_cancel(path, factor):
    """They come to nothing for these arguments, whose count is twice their rows and one more."""

    def shift(graph):
        nothing = _size(graph, [factor, 1], [-2 * factor, 0], [-factor])
        _set_operand(graph, "add.Tensor", 1, 4, nothing)

    check(_changed(path, shift), second, second_arguments, (6, 32))


def test_a_changed_graph_is_refused_or_stays_within_its_memory(path):
    """The numpy backend checks every access."""
    pick, outcomes = random.Random(0), []
    for _ in range(24):
        rewrite(path, functools.partial(mutate, pick=pick), SECOND_VERSION)
        try:
            loaded = ruda_fusion.load(path, backend="numpy")
            for size in (6, 5, 9):
                loaded(*second_arguments(size))
            outcomes.append("ran")
        except ValueError as error:
            outcomes.append("refused" if "cannot load" in str(error) else "did not fit")
    assert min(outcomes.count("ran"), outcomes.count("refused")) > 3
