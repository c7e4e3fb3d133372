"""Gives each step the time that `torch.profiler` measured, and finds the time between steps.

Each event has left a numbered range in the profile. The steps within a range are found by their
names and their order. A step on a GPU has the time of its kernels, and any other the host's.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ruda_fusion.report.profiles import HostRange, Interval, read_profile
from ruda_fusion.report.steps import Record
from ruda_fusion.trace.events import OP_RANGE, RECORDING_RANGE


class PeakRates(Protocol):
    """What a device can do at best."""

    @property
    def fp32_flops(self) -> float: ...
    @property
    def bf16_flops(self) -> float: ...
    def seconds_to_move(self, moved: int) -> float: ...


# One run of a step: the host's time for it, if it has a range, and the GPU's work.
_Run = tuple[Record, Interval | None, list[Interval]]


def add_times(
    ranges: Mapping[int, Sequence[Record]], profile: Any, rates_of: Callable[[str], PeakRates]
) -> Record:
    """Set the times of the steps that ran in the profile, and return the document's "profile"."""
    measured = read_profile(profile)
    found = [(measured.ranges[n], steps) for n, steps in ranges.items() if n in measured.ranges]
    if not found:
        raise ValueError(
            "nothing of this context ran in the profile; profile it, with the CPU's activity too"
        )
    if not measured.gpu_work and any(_is_on_a_gpu(step) for _, steps in found for step in steps):
        raise ValueError("this context ran on a GPU, and the profile lacks the CUDA activity")
    runs = [run for own, steps in found for run in _runs_in(own, steps)]
    launched = [work for own, _ in found for work in own.all_launches()]
    is_gpu = bool(launched) or any(launches for _, _, launches in runs)

    # The step that each interval of the busy device belongs to.
    owners: dict[Interval, Record] = {}
    for step, host, launches in runs:
        intervals = launches if launches or _is_on_a_gpu(step) or not host else [host]
        step["timed_runs"] = count = step.get("timed_runs", 0) + 1
        mean = step.get("seconds", 0.0)
        step["seconds"] = mean + (_seconds(intervals) - mean) / count
        owners.update(dict.fromkeys(launches if is_gpu else intervals, step))
    rates_of = functools.cache(rates_of)
    for step in {id(step): step for step, _, _ in runs}.values():
        if step.get("device") == "cpu" or _is_on_a_gpu(step):
            step["floor_seconds"] = _floor(step, rates_of(step["device"]))

    start = min((own.start for own in (*owners, *launched)), default=0)
    end = max((own.end for own in (*owners, *launched)), default=0)
    work = measured.gpu_work if is_gpu else sorted(owners, key=lambda own: own.start)
    busy = [own for own in work if start <= own.start < end]
    return {
        "device": "gpu" if is_gpu else "cpu",
        "seconds": (end - start) / 1e9,
        "idle_seconds": _share_out_idle_time(busy, owners),
        "other": _by_name([own for own in busy if own not in owners]),
    }


def _runs_in(own: HostRange, steps: Sequence[Record]) -> Iterator[_Run]:
    name, _, after = own.interval
    if name == RECORDING_RANGE:
        yield steps[0], own.interval, list(own.all_launches())
    elif name != OP_RANGE:
        yield from _runs_in_a_plan(own, steps)
    elif steps and (op := own.parent):
        # Before the op's kernel came the flush of its operands, which has a range of its own.
        later = op.children[op.children.index(own) :]
        launches = [*op.launches, *(work for child in later for work in child.all_launches())]
        yield steps[0], op.interval._replace(start=after), launches


def _runs_in_a_plan(plan: HostRange, steps: Sequence[Record]) -> Iterator[_Run]:
    """A library call in a CUDA graph has no range, so its kernels stay without a step."""
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for at, step in enumerate(steps):
        waiting[step["name"]].append(at)
    # A generated kernel is launched by the plan itself, and has its name on the GPU too.
    for work in plan.launches:
        if waiting.get(work.name):
            yield steps[waiting[work.name].popleft()], None, [work]
    latest = -1
    for child in plan.children:
        candidates = waiting.get(child.interval.name.rpartition("::")[2], deque())
        while candidates and candidates[0] < latest:
            candidates.popleft()
        if candidates:
            latest = candidates.popleft()
            yield steps[latest], child.interval, list(child.all_launches())


def _is_on_a_gpu(step: Record) -> bool:
    return step.get("device", "").startswith("cuda")


def _seconds(intervals: Sequence[Interval]) -> float:
    return sum(own.end - own.start for own in intervals) / 1e9


def _floor(step: Record, rates: PeakRates) -> float:
    """The time to copy as many bytes, or to do its arithmetic as a matmul does, if longer."""
    seconds = rates.seconds_to_move(step["moved_bytes"])
    if "flops" not in step:
        return seconds
    is_narrow = step["result"].startswith(("bfloat16", "float16"))
    return max(seconds, step["flops"] / (rates.bf16_flops if is_narrow else rates.fp32_flops))


def _share_out_idle_time(busy: Sequence[Interval], owners: Mapping[Interval, Record]) -> float:
    """Add each gap between the intervals to the step before it, and return the sum of them all."""
    total, last = 0.0, None
    for own in busy:
        if last and (gap := (own.start - last.end) / 1e9) > 0:
            total += gap
            if step := owners.get(last):
                step["idle_seconds"] = step.get("idle_seconds", 0) + gap
        last = own if last is None or own.end > last.end else last
    return total


def _by_name(work: Sequence[Interval]) -> list[Record]:
    named: dict[str, list[Interval]] = defaultdict(list)
    for own in work:
        named[own.name].append(own)
    return [{"name": n, "count": len(own), "seconds": _seconds(own)} for n, own in named.items()]
