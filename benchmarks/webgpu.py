"""The WebGPU device beside torchvulkan, on the 17 kernels: `python -m benchmarks.webgpu`.

A process has room for one custom device, so each contender has its own, and they take turns. The
kernels have their `cached` sizes, in fp32, which a software adapter can run too. torchvulkan picks
its adapter by itself, so on a machine with several, set `VK_DRIVER_FILES` to leave it only one.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ruda_fusion
from benchmarks.kernels import CACHED

PEER = "torchvulkan"


def _open(contender):
    if contender != PEER:
        return ruda_fusion.device(contender)
    os.environ["TORCHVULKAN_STRICT"] = "1"  # else it would run some ops on the CPU
    import torchvulkan  # noqa: F401

    return torch.device("vulkan")


def milliseconds(contender, name):
    """The time of one warm call, once its results have been checked against the CPU's."""
    device = _open(contender)
    torch.manual_seed(0)
    fn, args = CACHED[name]("cpu")
    moved = tree_map_only(torch.Tensor, lambda own: own.to(device), args)
    got = tree_map_only(torch.Tensor, torch.Tensor.cpu, fn(*moved))
    torch.testing.assert_close(got, fn(*args), rtol=2e-3, atol=1e-4)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        results = tree_leaves(fn(*moved))
        # To read one element waits for all that is queued.
        results[-1][(0,) * results[-1].dim()].item()
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CACHED))
    parser.add_argument("--adapter", default="wgpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := {*options.names} - {*CACHED}:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    if not importlib.util.find_spec(PEER):
        parser.error(f"it needs {PEER}")
    spawn, ratios = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as peer:
        for name in options.names or CACHED:
            times = []
            for _ in range(options.rounds):
                own = ours.submit(milliseconds, options.adapter, name).result()
                try:
                    times.append((own, peer.submit(milliseconds, PEER, name).result()))
                except (RuntimeError, AssertionError) as error:
                    cause = str(error).strip().partition("\n")[0]
                    print(f"{name}: {own:.1f} ms; {PEER} fails: {cause:.100}", flush=True)
                    break
            else:
                own, other = map(statistics.median, zip(*times, strict=True))
                ratios.append(own / other)
                print(f"{name}: {own:.1f} ms, {PEER} {other:.1f} ms: {own / other:.2f}", flush=True)
    if ratios:
        print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
