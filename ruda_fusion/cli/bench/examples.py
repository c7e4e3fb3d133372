"""The built-in example workloads. They are small enough for a CPU, and 8 times larger on a GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ruda_fusion.cli.bench.workload import Builder, Built


def default_dtype(device: str) -> torch.dtype:
    on_gpu = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if on_gpu else torch.float32


def _randn(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=default_dtype(device))


def _batch(device: str, on_cpu: int) -> int:
    return on_cpu if device in ("cpu", "wgpu") else 8 * on_cpu


def bias_gelu(device: str) -> Built:
    """A bias and a GELU written out: one elementwise chain."""

    def fn(x: Tensor, bias: Tensor) -> Tensor:
        h = x + bias
        return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h.pow(3.0))))

    return fn, (_randn(device, _batch(device, 2048), 4096), _randn(device, 4096))


def transpose_add(device: str) -> Built:
    """Arithmetic on a transposed operand, made contiguous."""

    def fn(a: Tensor, b: Tensor) -> Tensor:
        return (a.t() * 0.5 + b).relu().contiguous()

    rows = _batch(device, 2048)
    return fn, (_randn(device, 4096, rows), _randn(device, rows, 4096))


def rope(device: str) -> Built:
    """Rotary position embedding: slices, `cat` and a transpose."""

    def fn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat((-second, first), dim=-1) * sin).contiguous()

    x = _randn(device, _batch(device, 2), 1024, 32, 128)
    return fn, (x, _randn(device, 1024, 128), _randn(device, 1024, 128))


def gated_mlp(device: str) -> Built:
    """A SwiGLU block: fused kernels between library calls."""
    widen = nn.Linear(256, 2048).to(device, default_dtype(device))
    narrow = nn.Linear(1024, 256).to(device, default_dtype(device))

    def fn(x: Tensor) -> Tensor:
        with torch.no_grad():
            gate, up = widen(x).chunk(2, dim=-1)
            return x + 0.5 * narrow(F.silu(gate) * up)

    return fn, (_randn(device, _batch(device, 4096), 256),)


EXAMPLES: dict[str, Builder] = {
    build.__name__: build for build in (bias_gelu, transpose_add, rope, gated_mlp)
}
