"""Random programs on the device against the CPU: `python -m tests.webgpu.fuzz COUNT [ADAPTER]`."""

import contextlib
import math
import sys
import warnings

import torch

import ruda_fusion
from tests.differential.fuzz.check import run, sharing
from tests.differential.fuzz.programs import DTYPES, Writer

STEPS = 16
# A 16-bit gradient is a sum that the CPU may round step by step, so gradients are only in fp32.
TYPES = {
    "values": [name for name in DTYPES if name != "float64"],
    "gradients": ["float32"] * 4 + ["int64", "bool", "complex64"],
}


def write_program(seed):
    kind = "values" if seed % 3 else "gradients"
    # Under this name of the CPU, the writer avoids what only the CPU raises for.
    writer = Writer("cpu:0", kind)
    writer.dtypes = TYPES[kind]
    for step in range(STEPS):
        writer.step(f"{seed} {step}")
    for name in [name for name in writer.names if writer.scope[name].requires_grad][-2:]:
        writer.backward(name, writer.scope[name])
    return writer.program


def check_program(seed, device):
    program = write_program(seed)
    (got, got_errors, got_seen), (want, errors, seen) = (
        run(program, own, contextlib.nullcontext()) for own in (device, "cpu")
    )
    try:
        assert [own[:2] for own in got_errors] == [own[:2] for own in errors], (got_errors, errors)
        assert sharing(got) == sharing(want)
        assert got_seen.replace("-0.0", "0.0") == seen.replace("-0.0", "0.0")
        for name, tensor in want.items():
            torch.testing.assert_close(got[name], tensor, equal_nan=True, check_device=False)
            if name.startswith("leaf_") and tensor.grad is not None:
                compare_gradients(got[name].grad.cpu(), tensor.grad)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error}\n{program}") from None


def compare_gradients(got, want):
    """Terms may cancel, so the error is judged beside the largest element."""
    got, want = (own.masked_fill(~own.isfinite(), math.nan) for own in (got, want))
    scale = max(1, want.abs().nan_to_num().max().item())
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * scale, equal_nan=True)


def main(count, adapter="wgpu:cpu", first=0):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "ruda_fusion runs ops unfused")
    device, failures = ruda_fusion.device(adapter), 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            check_program(seed, device)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{failures} of {count} programs differ", torch.wgpu.stats())
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
