"""Adds the kernel times that `torch.profiler` measured to a document."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ruda_fusion.report.document import Document

# Given a device and a number of bytes, returns the seconds that a plain copy takes to move them.
Floor = Callable[[str, int], float]


def add_times(document: Document, profile: Any, floor: Floor) -> None:
    """Set "seconds" and "floor_seconds" on each kernel step.

    Kernels of one name are matched by their order, so the profile must cover exactly one context.
    """
    if not hasattr(profile, "events"):
        raise TypeError(f"profile must be a torch.profiler.profile, not {type(profile).__name__}")
    seen, ran = defaultdict(list), defaultdict(list)
    for event in sorted(profile.events() or (), key=lambda event: event.time_range.start):
        seen[event.name].append(event.time_range.elapsed_us() / 1e6)
    for step in document["steps"]:
        if step["kind"] == "kernel":
            ran[step["name"]].append(step)
    for name, steps in ran.items():
        surplus = len(seen[name]) - len(steps)
        if surplus < 0 or (surplus and not document["forgotten_events"]):
            raise ValueError(
                f"the profile has {len(seen[name])} runs of {name}, and the context {len(steps)}; "
                "profile all of one context, and no other"
            )
        for step, seconds in zip(steps, seen[name][surplus:], strict=True):
            step.update(seconds=seconds, floor_seconds=floor(step["device"], step["moved_bytes"]))
