"""Check a few kernels against eager: `python -m ruda_fusion.trial DEVICE BACKEND`.

`codegen/triton/first_use.py` runs this before it trusts a card. The programs cover what a launch or
a compiler for new hardware is likely to get wrong: the layout of parameters, rounding, NaN,
exchanges between threads, and atomics.
"""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ruda_fusion.codegen.triton import first_use
from ruda_fusion.context import fuse
from ruda_fusion.quantization import quantize

Program = Callable[[Tensor, Tensor], Tensor]
# Each takes a matrix, and indices of its rows. Those of the first table must give eager's bits.
EXACT: dict[str, Program] = {
    "arithmetic": lambda x, rows: (x * 1.7 + x.flip(1)) / (x.abs() + 0.25),
    "fp16": lambda x, rows: x.half() * x.half() + 3,
    "bf16": lambda x, rows: x.bfloat16() * x.bfloat16() + 3,
    "a transpose": lambda x, rows: (x * 100).to(torch.int16).T.contiguous() // 7,
    "NaN": lambda x, rows: x.where(x < 3, math.nan).amax(1),
    "a gather": lambda x, rows: x[rows] - rows[:, None] * 2**33,
}
CLOSE: dict[str, Program] = {
    "softmax": lambda x, rows: x.tanh().softmax(1),
    "column sums": lambda x, rows: x.exp().sqrt().sum(0),
    "a scan": lambda x, rows: x.abs().cumsum(1),
    "a scatter": lambda x, rows: x.abs().index_add(0, rows, x * x),
}
# The environment may have turned these on.
_WITHOUT_MODES = dict.fromkeys(("autotune", "verify", "background", "replay"), False)


def failure(device: str, backend: str) -> str | None:
    """What is wrong with the backend's kernels on this device, if anything is."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(67, 1030, generator=generator).to(device)
    rows = torch.randint(len(x), (len(x),), generator=generator).to(device)
    weight = quantize(x[:, :1024].abs(), "int4")
    packed = {"a packed matmul": lambda x, rows: x[:4, :1024].abs() @ weight.dequantize().T}
    for name, program in (EXACT | CLOSE | packed).items():
        with fuse(backend=backend, numerics="eager", **_WITHOUT_MODES) as context:
            got = program(x, rows)
        if not context.stats.kernels:
            return f"no kernel ran for {name}"
        tolerance = 0 if name in EXACT else 1e-5
        if not torch.allclose(got, program(x, rows), tolerance, 0, equal_nan=True):
            return f"the kernel for {name} differs from eager"
    return None


if __name__ == "__main__":
    first_use.is_trial = True
    sys.exit(failure(*sys.argv[1:]))
