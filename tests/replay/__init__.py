"""Tests of `capture`, and what they share."""

import dataclasses

import torch

# Two recordings, a replay, and on a GPU one as a CUDA graph.
CALLS = 5


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    name: str
