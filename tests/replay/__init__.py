"""Tests of replay, and what they share."""

import dataclasses
import functools

import torch

import ruda_fusion

# Two recordings, a replay, and on a GPU one as a CUDA graph.
CALLS = 5


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    name: str


def compiled_graph(step):
    """The plans of a captured function's latest variant, as they were first compiled."""
    return step._manner._variants[0].replayers._ranges[0].compiled


class Wrap:
    """A decorator that has calls replayed, and counts the replays.

    `how` is "capture", "fuse" to decorate with a context, or "with" to call a module within one.
    """

    def __init__(self, how, backend):
        self._how, self._backend, self._counters = how, backend, []

    def __call__(self, fn):
        if self._how == "capture":
            self._counters.append(ruda_fusion.capture(fn, backend=self._backend))
            return self._counters[-1]
        self._counters.append(context := ruda_fusion.fuse(backend=self._backend))
        return context(fn) if self._how == "fuse" else functools.partial(_within, context, fn)

    @property
    def replays(self):
        return sum(counter.stats.replays for counter in self._counters)


def _within(context, fn, *args):
    with context:
        return fn(*args)
