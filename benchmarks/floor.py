"""The floor of a kernel: its inputs read once and its results written once, as fast as a copy."""

import statistics

import torch

from benchmarks.kernels import ELEMENTWISE, KERNELS, REDUCTIONS
from benchmarks.sizes import sized
from ruda_fusion.bench import timing

_COPIES = 5


def copy_bandwidth(device):
    """Bytes read plus bytes written in a second, by a copy too large for any cache."""
    source = torch.rand(sized(device, 2**28, cpu=2**26), device=device)
    target = source.clone()

    def copy():
        target.copy_(source)

    wall_ms = 1e3 * min(timing.timed(copy, device)[0] for _ in range(_COPIES))
    gpu = timing.gpu_time(copy, device, _COPIES)
    return 2 * source.nbytes / (gpu.total_ms if gpu else wall_ms) * 1e3


def floor_ms(result, bandwidth):
    return 1e3 * result.bytes_moved / bandwidth


def multiples(result, bandwidth):
    """Each contender's time over the floor: GPU time, or wall time where there is none."""
    on_gpu = all(times.gpu_ms for times in result.contenders.values())
    return {
        name: (times.gpu_ms if on_gpu else times.wall_ms) / floor_ms(result, bandwidth)
        for name, times in result.contenders.items()
    }


def geometric_means(multiples_by_kernel):
    """For each group with a result. A contender that lacks one of those results gets no mean."""
    groups = {"elementwise": ELEMENTWISE, "reductions": REDUCTIONS, "all": KERNELS.values()}
    means = {}
    for group, members in groups.items():
        rows = [row for name, row in multiples_by_kernel.items() if KERNELS[name] in members]
        if rows:
            times_floor = {
                contender: statistics.geometric_mean(row[contender] for row in rows)
                for contender in rows[0]
                if all(contender in row for row in rows)
            }
            means[group] = {"measured": len(rows), "of": len(members), "times_floor": times_floor}
    return means
