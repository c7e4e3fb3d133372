"""Steps that a CUDA graph may run at once give the same results in any order that it allows."""

import random

import pytest
import torch

import ruda_fusion
from ruda_fusion.engine.executor import PlanRunner
from ruda_fusion.engine.memory import flat_tensor
from ruda_fusion.replay.cuda_graphs import lanes
from tests.compare import compare


def block(x, weights):
    for layer in weights:
        q, k, v = ((x @ weight).sin() for weight in layer[:3])
        x = x + (q @ k.t()).softmax(-1) @ v
        x = x.mul_(0.5) + (x @ layer[3]).relu() * (x @ layer[4]).sort().values
    return x.median(0).values + weights[0, 0].add_(0.125).sum(0)


def run_in_some_order(runner, storages, pick):
    """Released memory is spoiled at once, as the next allocation might do."""
    schedule, execution = lanes.schedule(runner.plan, runner.trace), runner.start(storages)
    assert execution.allocate()
    waiting = dict(enumerate(schedule))
    while waiting:
        heads = {step.lane: at for at, step in reversed(waiting.items())}.values()
        position = pick([at for at in heads if waiting.keys().isdisjoint(waiting[at].waits)])
        for buffer in waiting.pop(position).releases:
            flat_tensor(execution.storage(buffer)).fill_(255)
            execution.release(buffer)
        execution.run_step(position)
    runner.collect(execution, storages)
    return schedule


@pytest.mark.parametrize("pick", [max, random.Random(0).choice], ids=["latest", "random"])
def test_any_order_that_the_lanes_allow(monkeypatch, pick):
    step, schedules = ruda_fusion.capture(block, backend="llvm"), []
    monkeypatch.setattr(
        PlanRunner, "run", lambda *args: not schedules.append(run_in_some_order(*args, pick))
    )
    for _ in range(8):
        x, weights = torch.randn(4, 8), torch.randn(3, 5, 8, 8) / 4
        compare(step(x, weights.clone()), block(x, weights), tolerance=1e-5)
    assert {turn.lane for turn in schedules[0]} == set(range(lanes.LANES))
    assert sum(len(turn.releases) for turn in schedules[0]) > 10
