"""Simple programs over many shapes, types and sizes, so that no rule can fit a few shapes alone."""

import itertools
import math
from functools import partial

import torch

from benchmarks.sizes import float_type, randint, randn, sized

_RANK_3, _RANK_4 = (320, 448, 512), (48, 96, 112, 128)
_ROW_LENGTHS = (8, 64, 512, 4096, 2**15, 2**17, 2**20)
_TYPES = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}
_BYTES = {"100kb": 100 * 2**10, "2mb": 2**21, "32mb": 2**25, "512mb": 2**29, "4gb": 2**32}


def _copy_of_transpose(x):
    return x.transpose(-1, -2).contiguous()


def _rms_norm(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _shrunk(device, shape):
    """On a CPU the longest axis is a sixteenth as long, and odd if it was."""
    longest = shape.index(max(shape))
    small = [n // 16 | n % 2 if axis == longest else n for axis, n in enumerate(shape)]
    return sized(device, shape, cpu=small)


def _permute(order, device):
    shape = _shrunk(device, _RANK_3 if len(order) == 3 else _RANK_4)
    return (lambda x: x.permute(order).contiguous()), (randn(device, *shape),)


# A shape, a program, and from the tensor its arguments if they are not just that tensor.
_ODD = {
    "transpose_primes": ((8191, 8209), _copy_of_transpose),
    "transpose_tall": ((9_999_991, 7), _copy_of_transpose),
    "transpose_wide": ((13, 4_999_999), _copy_of_transpose),
    "transpose_batched": ((17989, 61, 67), _copy_of_transpose),
    "broadcast_row": ((65521, 1021), torch.add, lambda x: (x, x[0].clone())),
    "broadcast_column": ((65521, 1021), torch.mul, lambda x: (x, x[:, :1].clone())),
    "broadcast_middle": ((13331, 101, 49), torch.sub, lambda x: (x, x[0, :, :1].clone())),
    "slice_inner": ((8191, 8209), lambda x: x * 2 + 1, lambda x: (x[1:-2, 3:-1],)),
    "slice_shifted": ((67_108_859,), lambda x: (x[1:] - x[:-1]).abs()),
    "slice_windows": ((16_777_259,), lambda x: x * 2 + 1, lambda x: (x.unfold(0, 31, 7),)),
    "sum_short_rows": ((1_999_993, 37), lambda x: x.sum(1)),
    "sum_long_rows": ((1009, 65537), lambda x: x.sum(1)),
    "sum_columns": ((8191, 8209), lambda x: x.sum(0)),
    "sum_thin_columns": ((9_999_991, 7), lambda x: x.sum(0)),
    "max_middle": ((4099, 127, 131), lambda x: x.amax(1)),
    "gather_rows": ((262_139, 1021), lambda x, rows: x[rows] * 2, lambda x: (x, _some_rows(x))),
}


def _some_rows(table):
    return torch.randperm(len(table), device=table.device)[: len(table) // 5].clone()


def _odd(name, device):
    shape, fn, *arguments = _ODD[name]
    x = randn(device, *_shrunk(device, shape))
    return fn, arguments[0](x) if arguments else (x,)


def _typed(program, element_bytes, device):
    dtype = _TYPES[element_bytes]
    shape = _shrunk(device, (2**14 // element_bytes, 2**13))
    if dtype.is_floating_point:
        x = randn(device, *shape, dtype=dtype)
    else:
        x = randint(device, 0, 256, *shape, dtype=dtype)
    return (_copy_of_transpose if program == "transpose" else lambda x: x * 3 + 1), (x,)


def _rows(program, length, device):
    x = randn(device, sized(device, 2**26, cpu=2**22) // length, length)
    if program == "rmsnorm":
        return _rms_norm, (x, randn(device, length))
    return (lambda x: x.softmax(-1)) if program == "softmax" else (lambda x: x.sum(-1)), (x,)


def _scaled(program, size, device):
    size = sized(device, size, cpu=min(size, 2**25 + size // 64))
    if program == "total":
        # Positive terms in fp32, since the error of one number is judged relative to that number.
        return (lambda x: x.sum()), (torch.rand(size // 4, device=device),)
    count = size // float_type(device).itemsize
    rows = 2 ** int(math.log2(count) / 2)
    x = randn(device, rows, count // rows)
    return (_copy_of_transpose if program == "transpose" else lambda x: (x * 2 + 1).relu()), (x,)


def _permutes(rank):
    orders = list(itertools.permutations(range(rank)))[1:]
    return {f"permute_{''.join(map(str, order))}": partial(_permute, order) for order in orders}


# Partials of functions with names, since each is sent to another process.
SWEEPS = {
    "permute3": _permutes(3),
    "permute4": _permutes(4),
    "odd": {f"odd_{name}": partial(_odd, name) for name in _ODD},
    "types": {
        f"{program}_{size}_byte": partial(_typed, program, size)
        for program in ("stream", "transpose")
        for size in _TYPES
    },
    "rows": {
        f"{program}_{length}": partial(_rows, program, length)
        for program in ("softmax", "rmsnorm", "sum")
        for length in _ROW_LENGTHS
    },
    "sizes": {
        f"{program}_{label}": partial(_scaled, program, size)
        for program in ("chain", "transpose", "total")
        for label, size in _BYTES.items()
    },
}
HUGE = [build for name, build in SWEEPS["sizes"].items() if name.endswith("_4gb")]
