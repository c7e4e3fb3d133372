"""Programs that depend on global state: the random generator, autograd and other modes."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.differential.cases.common import raised, real

# Random numbers


def case_random_order_with_reseeding(device):
    """Random ops draw in program order, even when reseeded or when a result is unused."""
    x = real(device, 16)
    a = F.dropout(x * 2, 0.5)
    torch.rand_like(x + 1)
    b = torch.bernoulli(x / 16)
    torch.manual_seed(7)
    c = (x + 1).uniform_() * 2
    torch.manual_seed(7)
    d = torch.randn_like(x - 1) + x
    return d, c, b, a, torch.rand(2, device=device)


# Autograd and global modes


class ScaledSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        doubled = x * 2
        ctx.save_for_backward(doubled)
        ctx.offset = (x + 1).cpu().numpy().copy()
        return doubled * x

    @staticmethod
    def backward(ctx, grad):
        (doubled,) = ctx.saved_tensors
        host = (grad * doubled).cpu().numpy() + ctx.offset
        return torch.from_numpy(host).to(grad.device)


def case_custom_function_using_numpy(device):
    """A custom Function may save intermediates and use numpy in both directions."""
    w = real(device, 4).requires_grad_()
    y = ScaledSquare.apply(w + 1)
    (y * 3).sum().backward()
    return y, w.grad


def case_double_backward(device):
    """A gradient penalty differentiates through the first gradient."""
    w = torch.randn(5, device=device, requires_grad=True)
    loss = (w.tanh() * w.pow(3)).sum()
    (grad,) = torch.autograd.grad(loss, w, create_graph=True)
    (loss + grad.square().sum()).backward()
    return grad, w.grad


def case_version_error_after_in_place(device):
    """Backward refuses a saved tensor that was modified, and each write counts once."""
    w = torch.randn(4, device=device, requires_grad=True)
    bad = w.exp()
    bad.add_(1)
    error = raised(lambda: bad.sum().backward())
    good = (w * 2).sigmoid()
    good.tolist()
    good.sum().backward()
    return error, raised(lambda: w.mul_(2)), bad._version, good._version, w.grad


def case_checkpoint_with_dropout(device):
    """Both kinds of checkpoint replay the same dropout mask when they recompute."""
    results = []
    for reentrant in (False, True):
        w = torch.randn(16, device=device, requires_grad=True)
        y = checkpoint(lambda t: F.dropout(t.sin() * 2, 0.5) * t, w + 1, use_reentrant=reentrant)
        y.sum().backward()
        results.append((y, w.grad))
    return results


def case_inference_mode_in_part_of_the_program(device):
    """Tensors keep the inference status of the region that made them, wherever they are read."""
    x = real(device, 4)
    outside = x + 1
    with torch.inference_mode():
        read_inside = outside.tolist()
        inside = outside * 2
        inside.add_(1)
        x.mul_(3)
    later = inside + x
    flags = [t.is_inference() for t in (outside, inside, later)]
    return read_inside, inside, later, flags, raised(lambda: inside.add_(1))


def case_autocast_switched_on_and_off(device):
    """Each op uses the autocast state of its own line, wherever its result is read."""
    x, w = real(device, 4, 4), real(device, 4, 4)
    before = (x * 1.001).sum(1)
    half = x.bfloat16().sum(1)
    with torch.autocast(torch.device(device).type, dtype=torch.bfloat16):
        product = (x + 1) @ w
        read_inside = half.tolist()
        loss = F.mse_loss(product, x)
        with torch.autocast(torch.device(device).type, enabled=False):
            exact = (x + 1) @ w
        scaled = product * 2
    return before, half, read_inside, loss, exact, scaled, scaled + x


def case_default_dtype_changed_midway(device):
    """Each op uses the default dtype of its own line."""
    n = real(device, 4, dtype=torch.int64)
    previous = torch.get_default_dtype()
    before = n / 3, n * 0.1, torch.ones(2, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        during = n / 3, n * 0.1, torch.ones(2, device=device), (n + 2**40) / 1 - 2**40
        read = (before[2] * 2).tolist()
    finally:
        torch.set_default_dtype(previous)
    return before, during, read, n.sqrt()


def case_per_sample_gradients(device):
    """vmap and func.grad accept computed inputs and close over computed tensors."""
    w = torch.randn(3, device=device) * 2
    batch = torch.randn(5, 3, device=device) + 1
    scale = w.abs() + 1

    def loss(weights, sample):
        return ((weights * sample).tanh() * scale).sum()

    grads = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(w, batch)
    return grads, torch.vmap(lambda c: (c * 2).add_(1) - c.mean(), in_dims=1)(batch)
