"""Full sizes are for an 80 GB GPU, in bf16. A CPU gets smaller ones, in fp32."""

import torch


def is_small(device):
    # Apple's GPU shares the CPU's memory.
    return device in ("cpu", "mps")


def sized(device, full, *, cpu):
    return cpu if is_small(device) else full


def float_type(device):
    return sized(device, torch.bfloat16, cpu=torch.float32)


def randn(device, *shape, dtype=None):
    return torch.randn(*shape, device=device, dtype=dtype or float_type(device))


def randint(device, low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, device=device, dtype=dtype)
