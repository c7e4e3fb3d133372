"""Full sizes are for an 80 GB GPU, in bf16. A CPU gets smaller ones, in fp32."""

import contextvars

import torch

_in_cache = contextvars.ContextVar("in_cache", default=False)


def is_small(device):
    # Apple's GPU shares the CPU's memory.
    return device in ("cpu", "mps")


def sized(device, full, *, cpu, cached=None):
    if cached and _in_cache.get():
        return cached
    return cpu if is_small(device) else full


def in_cache(build, device):
    """At its `cached` size: a few MB in all, which the last-level cache holds."""
    token = _in_cache.set(True)
    try:
        return build(device)
    finally:
        _in_cache.reset(token)


def float_type(device):
    return sized(device, torch.bfloat16, cpu=torch.float32)


def randn(device, *shape, dtype=None):
    return torch.randn(*shape, device=device, dtype=dtype or float_type(device))


def randint(device, low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, device=device, dtype=dtype)
