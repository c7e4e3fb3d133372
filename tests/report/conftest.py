"""Two dumps that several test files share, and a device's rates that need no measuring."""

import json
import runpy
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import ruda_fusion
from ruda_fusion.modes.autotune import throughput

# It moves a byte in a microsecond, and does a million operations in a second.
RATES = throughput.Throughput(((1, 1e-6),), 1e6, 4e6, 0, 0)

MARKUP = "<img src=x>&amp;'\"${digest}"
READS = "".join(f"    (x + {number}).sum().item()\n" for number in range(22))
PROGRAM = f"""
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, width + 1, bias=False)

    def forward(self, x):
        return self.project(x).tanh() * 2  # </script><!-- {MARKUP}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(8 + at) for at in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        noise = torch.rand_like(x)
        return torch.polygamma(171, (x * noise + 3).frexp()[0].neg()).neg()

def train(net, x):
    loss = net(x).sum()
    loss.backward()
{READS}
class Chatty(nn.Module):
    def forward(self, x):
        print("called")
        return x + 1

def serve(quiet, chatty):
    return [chatty(quiet(torch.ones(rows, 8))) for rows in range(3, 9)]
"""


class Dump(NamedTuple):
    context: object
    # Its HTML file.
    path: Path
    document: dict


@pytest.fixture
def rates(monkeypatch):
    monkeypatch.setattr(throughput, "remembered", lambda device: RATES)


def dumped(context, path, profile=None, suffixes=(".html", ".json")):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(throughput, "remembered", lambda device: RATES)
        for suffix in suffixes:
            context.dump(path.with_suffix(suffix), profile)
    document = json.loads(path.with_suffix(".json").read_text())
    return Dump(context, path.with_suffix(".html"), document)


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    pytest.importorskip("fast_sugiyama")
    path = tmp_path_factory.mktemp("program") / f"{MARKUP}\x01.py"
    path.write_text(PROGRAM)
    return runpy.run_path(str(path), run_name="program")


@pytest.fixture(scope="session")
def training(program, tmp_path_factory):
    """A profiled training step, through twelve layers that each have another width."""
    net, x = program["Net"](), torch.ones(4, 8)
    context = ruda_fusion.fuse(backend="numpy", lines=True, replay=False)
    with torch.profiler.profile() as profile, context:
        program["train"](net, x)
    path = tmp_path_factory.mktemp("dumps") / "training"
    return dumped(context, path, profile, (".html", ".json", ".svg"))


@pytest.fixture(scope="session")
def serving(program, tmp_path_factory):
    """Six calls, at growing sizes, of a module that replays and of one that cannot. No profile."""
    quiet, chatty = program["Block"](8), program["Chatty"]()
    with torch.no_grad(), ruda_fusion.fuse(backend="numpy", lines=True) as context:
        _results = program["serve"](quiet, chatty)  # a dropped result would never be computed
    return dumped(context, tmp_path_factory.mktemp("dumps") / "serving")
