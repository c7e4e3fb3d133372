"""`device()`, which opens the one device of our own that a process can have."""

import torch

from ruda_fusion import webgpu
from ruda_fusion.remote import entry


def device(name: str) -> torch.device:
    """A device for `tensor.to()` and `model.to()`.

    The name is `"wgpu"` for this machine's GPU through WebGPU, `"wgpu:1"` for its next one,
    `"wgpu:cpu"` for a software adapter, or else the ticket that `ruda-fusion serve` has printed.
    """
    if not isinstance(name, str) or name.strip().startswith("ruda:"):
        return entry.device(name)
    if name.strip().startswith(webgpu.NAME):
        return webgpu.device(name.strip())
    # The name is not repeated, since it may be the secret part of a ticket.
    raise ValueError(
        "this is no ticket and no WebGPU adapter. Pass 'wgpu', 'wgpu:1' or 'wgpu:cpu', or the "
        "whole first line that `ruda-fusion serve` prints. For PyTorch's own devices, such as "
        "'cuda', use torch.device"
    )
