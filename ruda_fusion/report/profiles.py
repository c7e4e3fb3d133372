"""Reads a `torch.profiler.profile`: the host's ranges as a tree, each with its GPU work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.autograd import DeviceType

from ruda_fusion.trace.events import OP_RANGE, PLAN_RANGE, RECORDING_RANGE


class Interval(NamedTuple):
    """Something that took time, on the host or on the GPU, in nanoseconds."""

    name: str
    start: int
    end: int


@dataclass(eq=False)
class HostRange:
    """An op, a generated kernel on the CPU, or one of the ranges of trace/events.py."""

    interval: Interval
    parent: "HostRange | None"
    children: list["HostRange"] = field(default_factory=list)
    # The GPU's work that it began itself, and not through a child.
    launches: list[Interval] = field(default_factory=list)

    def all_launches(self) -> Iterator[Interval]:
        yield from self.launches
        for child in self.children:
            yield from child.all_launches()


class ProfileRanges(NamedTuple):
    """What dumps use of a profile."""

    # The ranges that events have left, by their numbers.
    ranges: dict[int, HostRange]
    # All of the GPU's kernels and copies, in the order that they began.
    gpu_work: list[Interval]


def read_profile(profile: Any) -> ProfileRanges:
    """It takes the raw events, since `profile.events()` needs seconds for a training step."""
    if not hasattr(profile, "profiler"):
        raise TypeError(f"profile must be a torch.profiler.profile, not {type(profile).__name__}")
    if (results := getattr(profile.profiler, "kineto_results", None)) is None:
        raise ValueError("the profile has no results yet; dump after its `with` block")
    events = sorted(results.events(), key=lambda own: (own.start_ns(), -own.duration_ns()))
    measured, by_id = ProfileRanges({}, []), dict[int, HostRange]()
    innermost: dict[int, HostRange | None] = {}
    for event in filter(_is_a_host_range, events):
        interval, parent = _interval(event), innermost.get(event.start_thread_id())
        while parent and parent.interval.end < max(interval.end, interval.start + 1):
            parent = parent.parent
        own = HostRange(interval, parent)
        innermost[event.start_thread_id()] = by_id[event.correlation_id()] = own
        if parent:
            parent.children.append(own)
        if interval.name in (OP_RANGE, PLAN_RANGE, RECORDING_RANGE):
            measured.ranges[event.sequence_nr()] = own
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            measured.gpu_work.append(interval := _interval(event))
            if launcher := by_id.get(event.linked_correlation_id()):
                launcher.launches.append(interval)
    return measured


def _is_a_host_range(event: Any) -> bool:
    """The driver's calls are left out, since their ids are counted apart from those of ops."""
    name = event.name()
    return event.device_type() == DeviceType.CPU and ("::" in name or name.startswith("fused_"))


def _interval(event: Any) -> Interval:
    return Interval(event.name(), event.start_ns(), event.start_ns() + event.duration_ns())
