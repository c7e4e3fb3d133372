"""Compare a function on the device with the same on the CPU."""

import torch


def check(device, fn, *inputs, **tolerances):
    """No op may run on the CPU. Returns the number of kernels that ran."""
    moved = [own.detach().to(device).requires_grad_(own.requires_grad) for own in inputs]
    before = torch.wgpu.stats()
    got = fn(*moved)
    torch.testing.assert_close(got, fn(*inputs), check_device=False, equal_nan=True, **tolerances)
    after = torch.wgpu.stats()
    assert after.cpu_ops == before.cpu_ops and after.kernels > before.kernels
    return after.kernels - before.kernels
