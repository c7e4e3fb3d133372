"""What users stored with a release must open, whole, in every later one.

The files named `*-released.*` in `data/` were written by commit 9263085. Never write them again.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ruda_fusion

DATA = Path(__file__).with_name("data")


@pytest.mark.parametrize(("name", "kind"), [("a", "int8"), ("b", "int4")])
def test_quantized_tensors_1(name, kind):
    stored = load_file(DATA / "quantized-1-released.safetensors")
    state = {key[2:]: value for key, value in stored.items() if key.startswith(f"{name}.")}
    weight = ruda_fusion.Quantized.from_state_dict(state)
    assert weight.kind == kind
    assert torch.equal(weight.dequantize(), stored[f"{name}_values"])


def test_saved_graphs_1():
    """The file has two variants, and a total that every call adds to."""
    expected = load_file(DATA / "graph-1-released-results.safetensors")
    step, x = ruda_fusion.load(DATA / "graph-1-released.safetensors"), expected["x"]
    for call, arguments in enumerate([(x, 2), (x[:2], 0.5)]):
        result = step(*arguments)
        wanted = {key: expected[f"{key}{call}"] for key in ("y", "total")}
        torch.testing.assert_close(result, wanted)


def fields(value, path=""):
    """The path and the JSON type of everything in a document that is not null."""
    if isinstance(value, dict):
        return {found for key, part in value.items() for found in fields(part, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for part in value for found in fields(part, f"{path}[]")}
    kind = float if type(value) is int else type(value)
    return set() if value is None else {(path, kind)}


def test_json_dumps_1(document, fresh_plans):
    """Users' own programs read dumps, so the same work must still give every old field."""
    x = torch.ones(4, 4)
    with ruda_fusion.fuse(backend="llvm") as context:
        y = ((x * 2).relu() @ x).renorm(2, 0, 4)
        x.neg()
    torch.testing.assert_close(y, torch.full((4, 4), 2.0))
    old, new = json.loads((DATA / "dump-1-released.json").read_text()), document(context)
    assert old["version"] == new["version"] == 1
    assert fields(old) <= fields(new)


def test_a_pickled_module_that_was_decorated():
    module = torch.load(DATA / "decorated-module-released.pt", weights_only=False)
    assert module(torch.tensor([1.0, 2.0])).tolist() == [3.5, 3.5]
    assert module.forward._context.stats.fused_ops == 1
