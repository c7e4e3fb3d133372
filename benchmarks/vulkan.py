"""The WebGPU device beside CUDA, on one NVIDIA card: `python -m benchmarks.vulkan [NAME ...]`.

The 17 kernels have their full sizes, and their floor is that of a copy in CUDA. Their times, and
the matmul's, are the GPU's: calls are queued first, and timed from their submission to their end.
`llama_generate` is in fp16, and its times are wall times. Results are checked against CUDA's.
"""

import argparse
import statistics
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ruda_fusion
from benchmarks.kernels import KERNELS
from benchmarks.zoo import llama_generate
from ruda_fusion.cli.bench.traffic import bytes_held

CALLS, ROUNDS = 40, 3
# A round on the WebGPU device has about this many kernels, so that its one wait counts little.
KERNELS_PER_ROUND = 400
MATMUL_SIDE = 4096


def wall_seconds(work, wait):
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def cuda_seconds(fn, *args):
    def work():
        for _ in range(CALLS):
            fn(*args)

    return min(wall_seconds(work, torch.cuda.synchronize) for _ in range(ROUNDS)) / CALLS


def wgpu_seconds(fn, *args):
    def once():
        before, calls = torch.wgpu.stats(), 0
        while torch.wgpu.stats().kernels < before.kernels + KERNELS_PER_ROUND:
            _held, calls = fn(*args), calls + 1
        assert torch.wgpu.stats().submissions == before.submissions, "some work has started early"
        return wall_seconds(torch.wgpu.synchronize, lambda: None) / calls

    return min(once() for _ in range(ROUNDS))


def checked(device, fn, args):
    """The arguments on the device, and the bytes that a call must move."""
    moved = tree_map_only(torch.Tensor, lambda own: own.cpu().to(device), args)
    results = fn(*moved), fn(*args)
    for got, want in zip(*map(tree_leaves, results), strict=True):
        got, want = got.cpu().cuda().float(), want.float()
        assert (got - want).norm() <= 2e-3 * want.norm(), "the result differs from CUDA's"
    return moved, bytes_held(args) + bytes_held(results[1])


def copy_bandwidth():
    source, target = torch.empty(2, 2**28, device="cuda")
    return 2 * source.nbytes / cuda_seconds(target.copy_, source)


def kernel(device, name, bandwidth):
    """Returns the kernel's time as a multiple of its floor."""
    fn, args = KERNELS[name]("cuda")
    moved, nbytes = checked(device, fn, args)
    seconds, floor = wgpu_seconds(fn, *moved), nbytes / bandwidth
    print(f"{name}: {1e3 * seconds:.3f} ms, {seconds / floor:.2f} times the floor", flush=True)
    return seconds / floor


def matmul(device):
    args = tuple(torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, device="cuda"))
    for name, fn in {"a @ b": torch.mm, "a @ b.T": torch.nn.functional.linear}.items():
        seconds = wgpu_seconds(fn, *checked(device, fn, args)[0]), cuda_seconds(fn, *args)
        own, peer = (2e-12 * MATMUL_SIDE**3 / each for each in seconds)
        print(f"{name}: {own:.1f} TFLOP/s, cuBLAS {peer:.1f}: {own / peer:.2f}", flush=True)


def generate(device):
    models = []
    fn, (ids,) = llama_generate("cuda", lambda net: models.append(net) or net)
    (net,) = models
    net.half()
    want = fn(ids).cpu()
    eager = min(wall_seconds(lambda: fn(ids), torch.cuda.synchronize) for _ in range(ROUNDS))
    net.cpu().to(device)
    ids, got = ids.cpu().to(device), []

    def fused():
        with ruda_fusion.fuse():
            got[:] = fn(ids).tolist()

    times = [wall_seconds(fused, torch.wgpu.synchronize) for _ in range(3 + ROUNDS)]
    same = (torch.tensor(got) == want)[0, ids.shape[1] :]
    print(
        f"llama_generate: {1e3 * min(times):.0f} ms, eager CUDA {1e3 * eager:.0f} ms: "
        f"{eager / min(times):.2f} times as fast; the first three calls take {sum(times[:3]):.0f}"
        f" s; {same.sum()} of {len(same)} tokens are CUDA's",
        flush=True,
    )


def main():
    others = {"matmul": matmul, "llama_generate": generate}
    known = [*KERNELS, *others]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := {*names} - {*known}:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("it needs CUDA")
    bandwidth, device = copy_bandwidth(), ruda_fusion.device("wgpu")
    print(f"{torch.wgpu.get_device_name()}; a copy moves {bandwidth / 1e9:.0f} GB/s", flush=True)
    torch.manual_seed(0)
    if multiples := [kernel(device, name, bandwidth) for name in names if name in KERNELS]:
        print(f"geometric mean of {len(multiples)}: {statistics.geometric_mean(multiples):.2f}")
    for name in names:
        if name in others:
            others[name](device)


if __name__ == "__main__":
    main()
