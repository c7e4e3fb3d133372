"""Memory-bound workloads. Each builder takes a device and returns `(fn, args)`.

`fn` is ordinary PyTorch code, written as its users write it: do not tune it for the compiler.
"""

import functools
import math

import torch
import torch.nn.functional as F

from benchmarks.sizes import in_cache, randn, sized


def bias_gelu(device):
    def fn(x, bias):
        h = x + bias
        return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h.pow(3.0))))

    rows, width = sized(device, (16384, 8192), cpu=(4096, 4096), cached=(512, 1024))
    return fn, (randn(device, rows, width), randn(device, width))


def swiglu(device):
    def fn(x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return fn, (randn(device, sized(device, 16384, cpu=1024, cached=48), 2 * 8192),)


def transpose_add(device):
    def fn(a, b):
        return (a.t() * 0.5 + b).relu().contiguous()

    rows, width = sized(device, (8192, 12288), cpu=(2048, 3072), cached=(512, 768))
    return fn, (randn(device, width, rows), randn(device, rows, width))


def odd_permute(device):
    def fn(x):
        return (x * 2 + 1).permute(0, 3, 1, 2).contiguous()

    return fn, (randn(device, sized(device, 129, cpu=9, cached=1), 111, 113, 67),)


def image_normalize(device):
    def fn(pixels, mean, std):
        x = pixels.permute(0, 3, 1, 2).float() / 255
        return ((x - mean[:, None, None]) / std[:, None, None]).half().contiguous()

    batch = sized(device, 256, cpu=12, cached=1)
    pixels = torch.randint(0, 256, (batch, 512, 512, 3), device=device, dtype=torch.uint8)
    mean = torch.tensor([0.485, 0.456, 0.406], device=device)
    return fn, (pixels, mean, torch.tensor([0.229, 0.224, 0.225], device=device))


def rope(device):
    def rotate(x, cos, sin):
        x = x.transpose(1, 2)
        half = x.shape[-1] // 2
        turned = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
        return (x * cos + turned * sin).contiguous()

    def fn(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    batch, length = sized(device, (8, 4096), cpu=(2, 1024), cached=(1, 128))
    q, k = randn(device, batch, length, 32, 128), randn(device, batch, length, 8, 128)
    return fn, (q, k, randn(device, length, 128), randn(device, length, 128))


def shifted_windows(device):
    def fn(x):
        b, h, w, c = x.shape
        x = torch.roll(x, shifts=(-3, -3), dims=(1, 2)).view(b, h // 7, 7, w // 7, 7, c)
        return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, 49, c)

    return fn, (randn(device, sized(device, 384, cpu=32, cached=2), 56, 56, 96),)


def pixel_shuffle(device):
    def fn(x, bias):
        return F.leaky_relu(F.pixel_shuffle(x + bias[:, None, None], 2), 0.2)

    batch, side = sized(device, (8, 256), cpu=(2, 128), cached=(2, 32))
    return fn, (randn(device, batch, 256, side, side), randn(device, 256))


def dequantize_int4(device):
    def fn(packed, scales):
        values = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1).to(scales.dtype) - 8
        return (values.unflatten(1, (-1, 128)) * scales[..., None]).flatten(1).t().contiguous()

    rows = sized(device, 16384, cpu=1024, cached=64)
    packed = torch.randint(0, 256, (rows, 4096), device=device, dtype=torch.uint8)
    return fn, (packed, randn(device, rows, 64))


def heat_step(device):
    def fn(u):
        centre = u[1:-1, 1:-1]
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        out = u.clone()
        out[1:-1, 1:-1] = centre + 0.1 * (around - 4 * centre)
        return out

    side = sized(device, 8192, cpu=3072, cached=768)
    return fn, (randn(device, side, side, dtype=torch.float32),)


def box_iou(device):
    def fn(a, b):
        area_a, area_b = ((t[:, 2] - t[:, 0]) * (t[:, 3] - t[:, 1]) for t in (a, b))
        low = torch.max(a[:, None, :2], b[:, :2])
        size = (torch.min(a[:, None, 2:], b[:, 2:]) - low).clamp(min=0)
        overlap = size[..., 0] * size[..., 1]
        return overlap / (area_a[:, None] + area_b - overlap)

    def boxes():
        count = sized(device, 8192, cpu=4096, cached=512)
        corner = torch.rand(count, 2, device=device)
        return torch.cat((corner, corner + 0.1 + torch.rand(count, 2, device=device)), dim=1)

    return fn, (boxes(), boxes())


def add_rmsnorm(device):
    def fn(x, residual, weight):
        total = x + residual
        h = total.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return total, weight * h.to(x.dtype)

    rows = sized(device, 32768, cpu=2048, cached=128)
    return fn, (randn(device, rows, 4096), randn(device, rows, 4096), randn(device, 4096))


def channel_layernorm(device):
    def fn(x, weight, bias):
        h = F.layer_norm(x.permute(0, 2, 3, 1), weight.shape, weight, bias)
        return h.permute(0, 3, 1, 2).contiguous()

    batch = sized(device, 384, cpu=32, cached=2)
    return fn, (randn(device, batch, 96, 56, 56), randn(device, 96), randn(device, 96))


def masked_softmax(device):
    def fn(scores, mask):
        scores = (scores * 0.125).masked_fill(mask, float("-inf"))
        return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)

    mask = torch.ones(1024, 1024, device=device, dtype=torch.bool).triu(1)
    batch, heads = sized(device, (8, 16), cpu=(2, 4), cached=(1, 1))
    return fn, (randn(device, batch, heads, 1024, 1024), mask)


def cross_entropy(device):
    def fn(logits, target):
        return F.cross_entropy(logits.float(), target)

    rows = sized(device, 8192, cpu=256, cached=16)
    return fn, (randn(device, rows, 50257), torch.randint(0, 50257, (rows,), device=device))


def layernorm_backward(device):
    def fn(grad, x, weight, mean, rstd):
        normed, g = (x.float() - mean) * rstd, grad.float() * weight
        centred = g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True)
        return (centred * rstd).to(x.dtype), (grad * normed).sum(0), grad.float().sum(0)

    x = randn(device, sized(device, 65536, cpu=4096, cached=256), 2048)
    var, mean = torch.var_mean(x.float(), -1, keepdim=True)
    return fn, (torch.randn_like(x), x, randn(device, 2048), mean, var.rsqrt())


def adam_loop(device):
    def fn(params, grads, means, variances):
        for p, g, m, v in zip(params, grads, means, variances, strict=True):
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.mul_(1 - 1e-5).addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)
        return params, means, variances

    width = sized(device, 2048, cpu=512, cached=128)
    shapes = [(width, width), (width,), (4 * width, width), (4 * width,)] * 6
    return fn, tuple([torch.rand(s, device=device) for s in shapes] for _ in range(4))


ELEMENTWISE = [
    bias_gelu,
    swiglu,
    transpose_add,
    odd_permute,
    image_normalize,
    rope,
    shifted_windows,
    pixel_shuffle,
    dequantize_int4,
    heat_step,
    box_iou,
]
REDUCTIONS = [add_rmsnorm, channel_layernorm, masked_softmax, cross_entropy, layernorm_backward]
KERNELS = {build.__name__: build for build in (*ELEMENTWISE, *REDUCTIONS, adam_loop)}
CACHED = {name: functools.partial(in_cache, build) for name, build in KERNELS.items()}
