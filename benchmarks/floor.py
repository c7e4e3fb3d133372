"""Times as multiples of a floor: the inputs read once and the results written once, by a copy."""

import statistics

from benchmarks.kernels import ELEMENTWISE, KERNELS, REDUCTIONS
from ruda_fusion.cli.bench.measure import FUSED

KERNEL_GROUPS = {
    "elementwise": [build.__name__ for build in ELEMENTWISE],
    "reductions": [build.__name__ for build in REDUCTIONS],
    "all": list(KERNELS),
}


def multiples(result, floor_ms):
    """Each contender's time over the floor: GPU time, or wall time where there is none."""
    on_gpu = all(times.gpu_ms for times in result.contenders.values())
    return {
        name: (times.gpu_ms if on_gpu else times.wall_ms) / floor_ms
        for name, times in result.contenders.items()
    }


def geometric_means(multiples_by_kernel, groups=KERNEL_GROUPS):
    """For each group with a result. A contender that lacks one of those results gets no mean."""
    means = {}
    for group, members in groups.items():
        rows = [row for name, row in multiples_by_kernel.items() if name in members]
        if rows:
            times_floor = {
                contender: statistics.geometric_mean(row[contender] for row in rows)
                for contender in rows[0]
                if all(contender in row for row in rows)
            }
            means[group] = {"measured": len(rows), "of": len(members), "times_floor": times_floor}
    return means


def ratios(other, multiples_by_kernel):
    """Fused time over another contender's, for each kernel that both ran, the worst first."""
    found = {n: row[FUSED] / row[other] for n, row in multiples_by_kernel.items() if other in row}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def fused_over(other, multiples_by_kernel, groups):
    """The mean and the worst of those ratios, for each group that has any."""
    summaries = {}
    every = ratios(other, multiples_by_kernel)
    for group, members in groups.items():
        if found := {name: ratio for name, ratio in every.items() if name in members}:
            worst = next(iter(found))
            summaries[group] = {
                "measured": len(found),
                "geometric_mean": statistics.geometric_mean(found.values()),
                "worst": found[worst],
                "worst_name": worst,
            }
    return summaries
