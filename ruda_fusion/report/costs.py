"""Ranks the lines of a program by how much fusion they prevent, with advice for each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ruda_fusion.report.advice import CONVERSIONS, advice_for
from ruda_fusion.report.steps import SCALAR_READ, Record

# The causes of flushes that no line of the program asked for.
ROUTINE_CAUSES = frozenset(
    {
        "the start of a context",
        "the end of the context",
        "many pending ops",
        "much memory held by pending ops",
        # A profile's start and end.
        "_start_trace",
        "__exit__",
        # These end a replay's plans.
        "the end of the function",
        "a large result ahead",
        "an op that may raise, or work on the CPU",
    }
)
# The reason that is shown for any other flush.
_FORCED_FLUSH = "pending ops had to run first"


def ranked_costs(
    steps: Sequence[Record], plans: Sequence[Record], lines: Sequence[Record], is_gpu: bool = False
) -> list[Record]:
    """Return the document's "costs": each op that ran eagerly and each forced flush, by line.

    Those with advice come first. They are ranked by the bytes that the kernels on either side move,
    since those kernels might otherwise have been one, or with a profile by the time around them.
    """
    # The steps for each (line, op, reason, gradient), and the kernels beside each step.
    places: dict[tuple[int | None, str, str, bool], list[int]] = defaultdict(list)
    beside: dict[int, set[int]] = defaultdict(set)
    forced = dict(_forced_kernels(steps))
    for at, step in enumerate(steps):
        if step["kind"] == "eager" and not step.get("recorded"):
            places[step["line"], step["name"], step["reason"], step["gradient"]].append(at)
            beside[at].update(i for i in step["inputs"] if steps[i]["kind"] == "kernel")
        elif step["kind"] == "kernel":
            for source in step["inputs"]:
                if steps[source]["kind"] == "eager":
                    beside[source].add(at)
            if at in forced:
                beside[forced[at]].add(at)
            if forced.get(at) == at:
                places[step["line"], step["cause"], _FORCED_FLUSH, False].append(at)
    costs = []
    for (line, name, reason, gradient), found in places.items():
        kernels = set[int]().union(*map(beside.__getitem__, found))
        # The kernels of one flush count once.
        events = {steps[i]["flush"] if i in forced else i: runs_of(steps[i], plans) for i in found}
        place = None if line is None else lines[line]
        cost = {
            "line": line,
            "op": name,
            "reason": reason,
            "gradient": gradient,
            "advice": advice_for(steps[found[0]], place, cuts_a_chain=bool(kernels)),
            "count": sum(events.values()),
            "steps": found,
            "moved_bytes": sum(steps[i]["moved_bytes"] * runs_of(steps[i], plans) for i in kernels),
        }
        if timed := [steps[i] for i in kernels.union(found) if "seconds" in steps[i]]:
            waits = (steps[i].get("idle_seconds", 0) for i in found if is_gpu)
            cost["seconds"] = sum(own["seconds"] * own["timed_runs"] for own in timed) + sum(waits)
        costs.append(cost)
    return sorted(
        costs, key=lambda c: (not c["advice"], -c.get("seconds", 0), -c["moved_bytes"], -c["count"])
    )


def runs_of(step: Record, plans: Sequence[Record]) -> int:
    """How often a step ran. Only one of a replay's plans can have run more than once."""
    return plans[step["plan"]]["runs"] if "plan" in step else 1


def _forced_kernels(steps: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """Each kernel of a flush that the program forced, with the step that is to blame.

    That is a read that follows, or else the kernel itself. A flush is left out if it is routine, or
    if another op that follows has caused it.
    """
    following = None
    for at in reversed(range(len(steps))):
        step = steps[at]
        if step["kind"] in ("eager", "library") and "flush" not in step:
            following = at
        if step["kind"] != "kernel" or step["cause"] in ROUTINE_CAUSES:
            continue
        if following is None:
            yield at, at
        elif steps[following]["reason"] == SCALAR_READ:
            is_for_it = step["cause"] in (steps[following]["name"], *CONVERSIONS)
            yield at, following if is_for_it else at
        elif steps[following]["name"] != step["cause"]:
            yield at, at
