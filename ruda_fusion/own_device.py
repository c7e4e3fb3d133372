"""`device()`, which opens the one device of our own that a process can have."""

import importlib

import torch


def device(name: str) -> torch.device:
    """A device for `tensor.to()` and `model.to()`.

    The name is `"wgpu"` for this machine's GPU through WebGPU, `"wgpu:1"` for its next one,
    `"wgpu:cpu"` for a software adapter, or else the ticket that `ruda-fusion serve` has printed.
    """
    is_local = isinstance(name, str) and name.startswith("wgpu")
    extra, module = ("wgpu", "webgpu.adapters") if is_local else ("remote", "remote.client")
    try:
        opener = importlib.import_module(f"ruda_fusion.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}; install ruda-fusion with its {extra!r} extra"
        ) from None
    return opener.device(name)
