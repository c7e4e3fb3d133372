"""The video and audio chains of `chains.py`."""

import torch
import torch.nn.functional as F

from benchmarks.sizes import randint, randn, sized


def nv12_to_rgb(device):
    def fn(luma, chroma):
        y = 1.164 * (luma.float() - 16)
        chroma = chroma.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2).float() - 128
        u, v = chroma[..., 0], chroma[..., 1]
        rgb = torch.stack((y + 1.793 * v, y - 0.213 * u - 0.533 * v, y + 2.112 * u), dim=-1)
        return rgb.round().clamp(0, 255).to(torch.uint8)

    frames = sized(device, 24, cpu=1)
    return fn, (_pixels(device, frames, 1080, 1920), _pixels(device, frames, 540, 960, 2))


def overlay(device):
    def fn(frames, layer, fade):
        alpha = layer[..., 3:].float() / 255 * fade[:, None, None, None]
        mixed = alpha * layer[..., :3].float() + (1 - alpha) * frames.flip(-1).float()
        return (mixed + 0.5).to(torch.uint8)

    shape = (sized(device, 24, cpu=1), 768, 1366)
    fade = torch.linspace(0.9, 0.1, shape[0], device=device)
    return fn, (_pixels(device, *shape, 3), _pixels(device, *shape, 4), fade)


def flow_warp(device):
    def fn(frames, flow):
        count, height, width, _ = frames.shape
        n = torch.arange(count, device=flow.device)[:, None, None]
        x = (torch.arange(width, device=flow.device) + flow[:, 0]).clamp(0, width - 1)
        y = (torch.arange(height, device=flow.device)[:, None] + flow[:, 1]).clamp(0, height - 1)
        x0, y0 = x.floor().long(), y.floor().long()
        x1, y1 = (x0 + 1).clamp(max=width - 1), (y0 + 1).clamp(max=height - 1)
        right, down = (x - x0)[..., None], (y - y0)[..., None]
        top = frames[n, y0, x0] * (1 - right) + frames[n, y0, x1] * right
        bottom = frames[n, y1, x0] * (1 - right) + frames[n, y1, x1] * right
        return (top * (1 - down) + bottom * down).to(frames.dtype)

    count = sized(device, 16, cpu=1)
    flow = F.interpolate(8 * torch.randn(count, 2, 9, 16, device=device), (720, 1280))
    return fn, (randn(device, count, 720, 1280, 3, dtype=torch.float16), flow)


def color_statistics(device):
    def fn(frames):
        pixels = frames.reshape(-1, 3).float() / 255
        change = (frames[1:].float() - frames[:-1].float()).abs().mean((1, 2, 3))
        return pixels.mean(0), pixels.std(0), pixels.amin(0), pixels.amax(0), change

    return fn, (_pixels(device, sized(device, 64, cpu=3), 720, 1280, 3),)


def stereo_loudness(device):
    def fn(pcm):
        audio = pcm.float() / 32768
        left, right = audio[..., 0], audio[..., 1]
        audio = torch.stack(((left + right) / 2, (left - right) / 2), dim=1)
        audio = audio - audio.mean(-1, keepdim=True)
        rms = audio.square().mean(-1, keepdim=True).sqrt()
        peak = audio.abs().amax(-1, keepdim=True)
        return audio * torch.minimum(0.1 / (rms + 1e-8), 0.99 / (peak + 1e-8))

    clips = sized(device, 64, cpu=4)
    return fn, (randint(device, -20000, 20000, clips, 441000, 2, dtype=torch.int16),)


def windowed_frames(device):
    def fn(pcm, window):
        frames = (pcm.float() / 32768).unfold(-1, 400, 160)
        frames = frames - frames.mean(-1, keepdim=True)
        energy = frames.square().sum(-1).clamp(min=1e-10).log()
        frames = torch.cat((0.03 * frames[..., :1], frames[..., 1:] - 0.97 * frames[..., :-1]), -1)
        return F.pad(frames * window, (0, 112)), energy

    pcm = randint(device, -20000, 20000, sized(device, 48, cpu=3), 480000, dtype=torch.int16)
    return fn, (pcm, torch.hann_window(400, device=device))


def masked_spectrum(device):
    def fn(spectrum, mask):
        real, imaginary = spectrum.unbind(-1)
        a, b = mask.float().tanh().unbind(1)
        clean = torch.stack((real * a - imaginary * b, real * b + imaginary * a), dim=-1)
        level = 10 * torch.log10(clean.square().sum(-1) + 1e-10)
        return clean, (level - level.mean(-1, keepdim=True)) / (level.std(-1, keepdim=True) + 1e-5)

    clips = sized(device, 48, cpu=3)
    spectrum = torch.randn(clips, 257, 1251, 2, device=device)
    return fn, (spectrum, randn(device, clips, 2, 257, 1251, dtype=torch.float16))


def _pixels(device, *shape):
    return randint(device, 0, 256, *shape, dtype=torch.uint8)
