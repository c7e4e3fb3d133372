"""Importing this starts the engine and the compiler, so that forked processes need not."""

import contextlib

import torch

import ruda_fusion

with contextlib.suppress(ImportError):
    import llvmlite.binding  # noqa: F401

# Neither CUDA nor a thread pool would survive a fork.
if torch.version.cuda is None:
    torch.set_num_threads(1)
    with ruda_fusion.fuse(backend="numpy"):
        _total = (torch.ones(8) + 1).sum()
