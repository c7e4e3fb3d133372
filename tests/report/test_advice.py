"""Advice fits its cause or is left out, and the stats end with the changes that would gain most."""

import copy
import dataclasses
import pickle
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import ruda_fusion
from ruda_fusion.report import advice, costs

PACKAGE = Path(ruda_fusion.__file__).parent


def test_each_reason_in_a_table_is_one_that_is_given():
    """A reason that is reworded where it is given would otherwise lose its advice unnoticed."""
    paths = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    source = "".join(path.read_text() for path in paths if "report" not in path.parts[-2:])
    keys = [*advice.FOR_SETTINGS, *advice.FOR_REASONS, *advice.FOR_CAUSES, *costs.ROUTINE_CAUSES]
    spelled = (f'"{key}"' if " " in key else key for key in [*keys, advice.NO_LOWERING])
    assert [key for key in spelled if key not in source] == []


def add_overlapping(x):
    x[:, :2].add_(x[:, 1:3])


def stepped(x):
    weight = torch.nn.Parameter(x)
    weight.grad = x * 2
    torch.optim.Adam([weight]).step()


@pytest.mark.parametrize(
    ("fn", "op", "words"),
    [
        (lambda x: x[x > 0], "index", "Keep shapes fixed"),
        (lambda x: x.nonzero(), "nonzero", "Keep shapes fixed"),
        (lambda x: (x * 1j).sin(), "sin", "imaginary parts"),
        (add_overlapping, "add_", "clone the operand"),
        (lambda x: x.frexp()[0], "frexp", "ops that fuse"),
        (lambda x: bool(x.sum()), "item", "Keep the value in a tensor"),
        (lambda x: x.tolist(), "tolist", "convert them once"),
        (lambda x: str(x), "__repr__", "Print less often"),
        (lambda x: x.data_ptr(), "data_ptr", "after the context"),
        (
            lambda x: torch.from_numpy(np.ones((4, 4), "f")).mul_(x),
            "memory that others can see",
            "Clone the tensor",
        ),
        # Nothing can be done about these.
        (lambda x: x.median(0), "median", None),
        (lambda x: x.put_(torch.tensor([0]), x[0, :1] * 2), "put_", None),
        (lambda x: torch.nn.functional.dropout(x), "bernoulli_", None),
        (lambda x: x.multinomial(1), "multinomial", None),
        (ruda_fusion.sync, "sync", None),
        (stepped, "item", None),
    ],
)
def test_advice_fits_the_cause(document, fn, op, words):
    x = torch.ones(4, 4)
    with ruda_fusion.fuse(backend="numpy", lines=True) as context:
        fn(x + 1)
    (given,) = {cost["advice"] for cost in document(context)["costs"] if cost["op"] == op}
    assert words in given if words else given == ""


def test_a_line_in_an_installed_package_gets_advice_only_about_settings(document, tmp_path):
    (path := tmp_path / "site-packages" / "theirs" / "code.py").parent.mkdir(parents=True)
    path.write_text("def run(x):\n    return (x + 1)[0].item(), x.exp()\n")
    with ruda_fusion.fuse(backend="numpy", numerics="exact", lines=True) as context:
        runpy.run_path(str(path))["run"](torch.ones(4))
    dump = document(context)
    assert [line["package"] for line in dump["lines"]] == [None, "theirs"]
    assert [(c["op"], "exact" in c["advice"], bool(c["advice"])) for c in dump["costs"]] == [
        ("exp", True, True),
        ("item", False, False),
    ]


def test_a_read_within_a_replay_has_its_line(document):
    @ruda_fusion.fuse(backend="numpy", lines=True)
    def branch(x):
        return x + 1 if x.sum() > 0 else x

    with ruda_fusion.fuse() as context:
        for sign in 1, 1, 1, -1:
            branch(sign * torch.ones(4))
    dump = document(context)
    (guard,) = (cost for cost in dump["costs"] if cost["op"] == "a value guard")
    (miss,) = (miss for miss in dump["callees"][0]["misses"] if "a value" in miss["reason"])
    assert guard["line"] == miss["line"] and "outside the call" in guard["advice"]
    assert "if x.sum() > 0" in dump["lines"][miss["line"]]["text"]


def wasteful(x):
    (x[:10] + 1).nonzero()
    (x[:400_000] + 1).sum().item()
    (x + 1).median(0)
    (x[:100_000] + 1).frexp()
    (x[:800_000] + 1).data_ptr()


@pytest.mark.parametrize("lines", [False, True])
def test_the_stats_end_with_the_three_changes_that_gain_most(lines):
    x = torch.ones(10**6)
    with ruda_fusion.fuse(backend="numpy", lines=lines) as context:
        wasteful(x)
    heading, *changes = str(context.stats).splitlines()[-4:]
    assert heading.startswith("The changes that would gain most")
    assert ("lines=True" in heading) != lines
    first = wasteful.__code__.co_firstlineno
    places = [f" at {__file__}:{first + at}" if lines else "" for at in (5, 2, 4)]
    assert [change.split(". ")[1] for change in changes] == [
        f"1 x {op} cuts a chain{place}"
        for op, place in zip(("data_ptr", "item", "frexp"), places, strict=True)
    ]


def test_a_call_that_could_replay_is_among_the_changes(serving):
    last = str(serving.context.stats).splitlines()[-1]
    assert "5 x Chatty is kept from replaying at" in last and "Move this out" in last


def test_stats_stay_plain_data_and_outlive_their_context(without_gc):
    with ruda_fusion.fuse(backend="numpy") as context:
        (torch.ones(1) + 1).item()
    stats, history = context.stats, weakref.ref(context._journal.history)
    del context
    assert "item cuts a chain" in str(stats)
    assert pickle.loads(pickle.dumps(stats)) == copy.deepcopy(stats) == stats
    assert dataclasses.asdict(stats)["kernels"] == 1
    del stats
    assert history() is None
