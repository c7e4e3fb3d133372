"""Memory-bound chains from six fields, with the builders' protocol of `kernels.py`.

`fn` is written as its field writes it: do not tune one for a compiler, and do not drop one. What a
matmul, a convolution, an FFT or a top-k would give is an input.
"""

import torch
import torch.nn.functional as F

from benchmarks import media
from benchmarks.sizes import randint, randn, sized


def decode_boxes(device):
    def fn(deltas, anchors):
        widths, heights = anchors[:, 2] - anchors[:, 0], anchors[:, 3] - anchors[:, 1]
        x = deltas[..., 0] / 10 * widths + (anchors[:, 0] + 0.5 * widths)
        y = deltas[..., 1] / 10 * heights + (anchors[:, 1] + 0.5 * heights)
        w = torch.exp((deltas[..., 2] / 5).clamp(max=4.135)) * widths
        h = torch.exp((deltas[..., 3] / 5).clamp(max=4.135)) * heights
        boxes = torch.stack((x - 0.5 * w, y - 0.5 * h, x + 0.5 * w, y + 0.5 * h), dim=-1)
        boxes[..., 0::2].clamp_(0, 1333)
        boxes[..., 1::2].clamp_(0, 800)
        return boxes

    batch, count = sized(device, 32, cpu=2), 268569
    return fn, (torch.randn(batch, count, 4, device=device), _boxes(device, count))


def yolo_head(device):
    def fn(x, grid, anchors):
        batch, _, height, width = x.shape
        x = x.view(batch, 3, 85, height, width).permute(0, 1, 3, 4, 2).contiguous()
        xy, wh, confidence = x.sigmoid().split((2, 2, 81), dim=4)
        y = torch.cat(((xy * 2 + grid) * 8, (wh * 2) ** 2 * anchors, confidence), dim=4)
        return y.view(batch, -1, 85)

    x = randn(device, sized(device, 48, cpu=3), 255, 80, 80, dtype=torch.float16)
    cells = torch.arange(80, device=device, dtype=x.dtype) - 0.5
    grid = torch.stack(torch.meshgrid(cells, cells, indexing="xy"), dim=2).expand(1, 3, 80, 80, 2)
    anchors = torch.tensor([[10, 13], [16, 30], [33, 23]], device=device, dtype=x.dtype)
    return fn, (x, grid, anchors.view(1, 3, 1, 1, 2).expand(1, 3, 80, 80, 2))


def detection_loss(device):
    def focal(logits, labels):
        targets = (labels[..., None] == torch.arange(91, device=labels.device)).float()
        p = logits.sigmoid()
        entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        p_t = p * targets + (1 - p) * (1 - targets)
        return (0.25 * targets + 0.75 * (1 - targets)) * entropy * (1 - p_t) ** 2

    def giou(a, b):
        inner = (torch.min(a[..., 2:], b[..., 2:]) - torch.max(a[..., :2], b[..., :2])).clamp(min=0)
        outer = torch.max(a[..., 2:], b[..., 2:]) - torch.min(a[..., :2], b[..., :2])
        area_a, area_b = ((t[..., 2] - t[..., 0]) * (t[..., 3] - t[..., 1]) for t in (a, b))
        overlap, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1]
        union = area_a + area_b - overlap
        return overlap / (union + 1e-7) - (hull - union) / (hull + 1e-7)

    def fn(logits, boxes, labels, true_boxes):
        found = labels >= 0
        count = found.sum(1).clamp(min=1)
        classes = focal(logits.float(), labels).sum((1, 2)) / count
        return classes, ((1 - giou(boxes, true_boxes)) * found).sum(1) / count

    shape = sized(device, (8, 120087), cpu=(2, 12009))
    labels = randint(device, -900, 91, *shape).clamp(min=-1)
    return fn, (randn(device, *shape, 91), _boxes(device, *shape), labels, _boxes(device, *shape))


def guided_step(device):
    def fn(prediction, latents):
        plain, prompted = prediction.chunk(2)
        noise = plain + 7.5 * (prompted - plain)
        axes = list(range(1, noise.ndim))
        rescaled = noise * (prompted.std(axes, keepdim=True) / noise.std(axes, keepdim=True))
        noise = 0.7 * rescaled + 0.3 * noise
        sample = latents.float()
        denoised = sample - 3.2 * noise
        return (sample + (sample - denoised) / 3.2 * -0.4).to(latents.dtype)

    batch, frames = sized(device, (8, 21), cpu=(2, 5))
    shape = (16, frames, 90, 160)
    return fn, (randn(device, 2 * batch, *shape), randn(device, batch, *shape))


def unet_block(device):
    def fn(x, skip, embedding, weight, bias):
        h = F.group_norm(torch.cat((x, skip), dim=1), 32, weight, bias)
        scale, shift = embedding[:, :, None, None].chunk(2, dim=1)
        return F.silu(h * (1 + scale) + shift)

    batch = sized(device, 24, cpu=1)
    shapes = [(batch, 640, 64, 64), (batch, 320, 64, 64), (batch, 2 * 960), (960,), (960,)]
    return fn, tuple(randn(device, *shape, dtype=torch.float16) for shape in shapes)


def joint_rope(device):
    def normed(x, weight):
        x = x.unflatten(-1, (24, 128)).transpose(1, 2)
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight

    def fn(text, image, text_weight, image_weight, cos, sin):
        q = torch.cat((normed(text, text_weight), normed(image, image_weight)), dim=2)
        real, imaginary = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
        turned = torch.stack((-imaginary, real), dim=-1).flatten(3)
        return (q.float() * cos + turned.float() * sin).to(q.dtype)

    batch, patches = sized(device, (6, 4096), cpu=(1, 1024))
    text, image = randn(device, batch, 77, 3072), randn(device, batch, patches, 3072)
    angles = torch.randn(77 + patches, 64, device=device).repeat_interleave(2, dim=1)
    return fn, (text, image, randn(device, 128), randn(device, 128), angles.cos(), angles.sin())


_D2Q9 = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]


def lattice_boltzmann(device):
    def fn(f, cx, cy, weights):
        f = torch.stack([f[..., i].roll(c, dims=(1, 0)) for i, c in enumerate(_D2Q9)], dim=-1)
        rho = f.sum(-1, keepdim=True)
        ux, uy = (f * cx).sum(-1, keepdim=True) / rho, (f * cy).sum(-1, keepdim=True) / rho
        cu = cx * ux + cy * uy
        equilibrium = rho * weights * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (ux**2 + uy**2))
        return f - (f - equilibrium) / 0.6

    weights = torch.tensor([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4, device=device)
    cx, cy = (torch.tensor(c, device=device).float() for c in zip(*_D2Q9, strict=True))
    shape = sized(device, (1500, 3000), cpu=(400, 800))
    return fn, (weights * (1 + 0.1 * torch.rand(*shape, 9, device=device)), cx, cy, weights)


def boris_push(device):
    def fn(position, velocity, electric, magnetic, charge):
        half = 0.005 * charge[:, None]
        before = velocity + half * electric
        t = half * magnetic
        s = 2 * t / (1 + (t * t).sum(-1, keepdim=True))
        between = before + torch.cross(before, t, dim=-1)
        velocity = before + torch.cross(between, s, dim=-1) + half * electric
        return (position + 0.01 * velocity) % 10.0, velocity

    count = sized(device, 5_000_000, cpu=300_000)
    position = 1 + 8 * torch.rand(count, 3, device=device)
    fields = (torch.randn(count, 3, device=device) for _ in range(3))
    return fn, (position, *fields, torch.randn(count, device=device))


def spring_forces(device):
    def fn(position, velocity, edges, rest):
        first, second = edges[:, 0], edges[:, 1]
        delta = position[second] - position[first]
        length = delta.norm(dim=-1, keepdim=True)
        direction = delta / (length + 1e-9)
        closing = ((velocity[second] - velocity[first]) * direction).sum(-1, keepdim=True)
        stretch = length - rest[:, None]
        return (40 * stretch + 0.3 * closing) * direction, 20 * stretch.square().sum()

    side = sized(device, 1400, cpu=350)
    # A cloth: each point is tied to its right, lower and diagonal neighbours.
    first = torch.arange(side**2, device=device).repeat_interleave(3)
    second = (first + torch.tensor([1, side, side + 1], device=device).repeat(side**2)) % side**2
    state = (torch.randn(side**2, 3, device=device) for _ in range(2))
    return fn, (*state, torch.stack((first, second), dim=1), torch.rand(len(first), device=device))


def acoustic_wave(device):
    def fn(u, previous, speed, damping):
        p = F.pad(u, (1, 1, 1, 1, 1, 1))
        laplacian = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1] + p[1:-1, 2:, 1:-1] + p[1:-1, :-2, 1:-1]
        laplacian = laplacian + p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2] - 6 * u
        return (2 * u - (1 - damping) * previous + (0.1 * speed) ** 2 * laplacian) / (1 + damping)

    side = sized(device, 301, cpu=101)
    fields = (torch.rand(side, side, side, device=device) for _ in range(3))
    return fn, (*fields, torch.rand(side, 1, 1, device=device))


def router_losses(device):
    def fn(logits, chosen):
        logits = logits.float()
        probabilities = logits.softmax(-1)
        gates = probabilities.gather(1, chosen)
        gates = gates / gates.sum(-1, keepdim=True)
        picked = chosen[..., None] == torch.arange(60, device=chosen.device)
        load = picked.any(1).float().mean(0)
        balance = 60 * (load * probabilities.mean(0)).sum()
        return gates, balance, logits.logsumexp(-1).square().mean()

    logits = randn(device, sized(device, 2**20, cpu=2**16), 60)
    return fn, (logits, logits.topk(4).indices)


def expert_dispatch(device):
    def fn(x, order):
        blocks = x[order // 4].float().unflatten(1, (-1, 128))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 127
        return (blocks / scales).round().to(torch.int8).flatten(1), scales.squeeze(-1)

    tokens = sized(device, 8192, cpu=256)
    return fn, (randn(device, tokens, 7168), torch.randperm(4 * tokens, device=device))


def expert_combine(device):
    def fn(outputs, places, gates, shared, shared_gate, residual):
        routed = outputs[places].view(*gates.shape, -1)
        mixed = (routed.float() * gates.unsqueeze(-1)).sum(1).to(residual.dtype)
        return residual + mixed + shared_gate.sigmoid() * shared

    tokens = sized(device, 8192, cpu=256)
    outputs, places = randn(device, 6 * tokens, 2880), torch.randperm(6 * tokens, device=device)
    gates = torch.randn(tokens, 6, device=device).softmax(-1)
    shared, residual = randn(device, tokens, 2880), randn(device, tokens, 2880)
    return fn, (outputs, places, gates, shared, randn(device, tokens, 1), residual)


def _boxes(device, *shape):
    corner = 700 * torch.rand(*shape, 2, device=device)
    return torch.cat((corner, corner + 16 + 400 * torch.rand(*shape, 2, device=device)), dim=-1)


_FIELDS = {
    "video": [media.nv12_to_rgb, media.overlay, media.flow_warp, media.color_statistics],
    "audio": [media.stereo_loudness, media.windowed_frames, media.masked_spectrum],
    "detection": [decode_boxes, yolo_head, detection_loss],
    "diffusion": [guided_step, unet_block, joint_rope],
    "simulation": [lattice_boltzmann, boris_push, spring_forces, acoustic_wave],
    "experts": [router_losses, expert_dispatch, expert_combine],
}
CHAINS = {field: {build.__name__: build for build in builds} for field, builds in _FIELDS.items()}
