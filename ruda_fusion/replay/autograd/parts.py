"""Cut a tape into parts. Each becomes one autograd node.

Entries share a part only if the same results lead to them. So a backward pass reaches just the
leaves that it would in eager, and a hook on a result gets what flows in from the other results:

    loss:           cross entropy
    loss, logits:   the rest of the model

A part that holds much memory is cut again. That frees saved tensors as the pass goes on, and gives
DistributedDataParallel its first gradients early.

A hook may look at other gradients, or change a tensor that an earlier op has saved, and may come
after the forward pass. So the parts keep the tape's order. One also ends where a leaf's hook runs.

Most results are never looked at, as with a cache of keys and values. So small parts are *joined*
to the one above them. Its node then computes all their gradients at once, unless a hook waits.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ruda_fusion.replay.autograd.entries import TapeEntry
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.symbolic import hint

# A part has about this share of the bytes that a call saves and that its gradients take, or else
# this many bytes.
PART_SHARE, MIN_PART_BYTES = 1 / 6, 2**22
# A cut is put off by up to so many entries, to get past values that are computed again.
MAX_DELAY = 32


@dataclass(eq=False)
class Part:
    """Some entries in their order, and the edges that lead out of them and into them."""

    entries: list[TapeEntry]
    # The edges to which it passes gradients on.
    sources: list[int]
    # The edges at which gradients arrive, each with its tensor in the forward pass.
    targets: dict[int, TensorRef]
    # The steps that compute saved values again, and the slots that are kept for all of it.
    recomputed: list[RecordedOp]
    slots: list[int]
    # The parts below that are joined to it, in the order in which they run, and all as one part.
    followers: list["Part"] = field(default_factory=list)
    joined: "Part | None" = None


def cut(
    entries: Sequence[TapeEntry],
    results: Collection[int],
    leaf_bytes: Mapping[int, int],
    recomputed: Sequence[RecordedOp],
    exposed: Collection[TapeEntry],
    hooked: Collection[int],
) -> list[Part]:
    """The parts, each after those that it passes gradients to.

    `results` and `hooked` are edges. An `exposed` entry saves a tensor that the program can change.
    """
    unkept = set[int]().union(*(step.writes for step in recomputed))
    weights = _weights(entries, leaf_bytes, unkept)
    limit = max(MIN_PART_BYTES, PART_SHARE * sum(weights.values()))
    masks = _leading_results(entries, results)
    runs = _in_order(entries, masks, exposed, hooked)
    groups = [own for run in runs for own in _split(run, weights, limit, unkept)]
    wanted = {*results}.union(*map(_sources, groups))
    found = [_part_of(group, wanted, recomputed) for group in groups]
    if not hooked:  # else a follower could overtake another part's hook
        _join(found, weights, 1.5 * limit)
    for head in (own for own in found if own.followers):
        members = {entry for own in (head, *head.followers) for entry in own.entries}
        head.joined = _part_of([own for own in entries if own in members], head.targets, recomputed)
    return found


def _part_of(
    entries: list[TapeEntry], wanted: Collection[int], recomputed: Sequence[RecordedOp]
) -> Part:
    targets = {edge: ref for entry in entries for edge, ref in entry.made.items() if edge in wanted}
    return Part(entries, _sources(entries), targets, *_needs(entries, recomputed))


def _sources(entries: Sequence[TapeEntry]) -> list[int]:
    used = {edge for entry in entries for edge in entry.sources if edge is not None}
    return sorted(used.difference(*(entry.made for entry in entries)))


def _join(parts: Sequence[Part], weights: Mapping[TapeEntry, int], limit: float) -> None:
    """A part follows a head if all that passes gradients to it is that head, or follows it too.

    No other part may come between them, since the followers would overtake its hooks.
    """
    # For each edge: the heads of the parts that pass gradients to it.
    heads, totals = defaultdict[int, set[Part]](set), dict[Part, int]()
    latest = None
    for part in reversed(parts):
        weight = sum(map(weights.__getitem__, part.entries))
        head, *others = set[Part]().union(*(heads[edge] for edge in part.targets)) or {part}
        if head is not latest or others or totals[head] + weight > limit:
            head = part
        else:
            head.followers.append(part)
        latest, totals[head] = head, totals.get(head, 0) + weight
        for edge in part.sources:
            heads[edge].add(head)


def _leading_results(
    entries: Sequence[TapeEntry], results: Collection[int]
) -> dict[TapeEntry, int]:
    """For each entry, as a bit mask: the results that lead to it."""
    leading, masks = defaultdict(int, {edge: 1 << at for at, edge in enumerate(results)}), {}
    for entry in reversed(entries):
        mask = 0
        for edge in entry.targets:
            mask |= leading[edge] if edge is not None else 0
        for edge in entry.sources:
            if edge is not None:
                leading[edge] |= mask
        masks[entry] = mask
    return masks


def _in_order(
    entries: Sequence[TapeEntry],
    masks: Mapping[TapeEntry, int],
    exposed: Collection[TapeEntry],
    hooked: Collection[int],
) -> list[list[TapeEntry]]:
    """Runs of adjacent entries, so that none changes places with a hook that could affect it."""
    # A leaf's hook runs after the backward pass of the first entry that uses the leaf.
    completing = {next(own for own in entries if edge in own.sources) for edge in hooked}
    runs, is_exposed = list[list[TapeEntry]](), False
    for entry in entries:
        if not runs or masks[entry] != masks[runs[-1][0]] or (is_exposed and entry in completing):
            runs.append([])
            is_exposed = False
        runs[-1].append(entry)
        is_exposed |= entry in exposed
    return runs


def _weights(
    entries: Sequence[TapeEntry], leaf_bytes: Mapping[int, int], unkept: Collection[int]
) -> dict[TapeEntry, int]:
    """The bytes that each entry is the first to keep, and those of the leaves' gradients."""
    weights, seen = {}, set(unkept)
    for entry in entries:
        saved = {ref.slot: ref for ref in entry.saved.values() if ref.slot not in seen}
        seen.update(saved)
        gradients = (leaf_bytes.get(edge, 0) for edge in entry.sources if edge is not None)
        weights[entry] = sum(gradients) + sum(hint(ref.layout.span) for ref in saved.values())
    return weights


def _split(
    entries: list[TapeEntry],
    weights: Mapping[TapeEntry, int],
    limit: float,
    unkept: Collection[int],
) -> Iterator[list[TapeEntry]]:
    """Of the places where a part has about the limit, the cut is where the fewest edges cross."""
    crossing = _crossing_edges(entries, unkept)
    before = [0, *itertools.accumulate(map(weights.__getitem__, entries))]
    start = 0
    while before[-1] - before[start] > 1.5 * limit:
        later = [
            at for at in range(start + 1, len(entries)) if before[at] - before[start] >= limit / 2
        ]
        near = [at for at in later if before[at] - before[start] <= 1.5 * limit] or later[:1]
        if not near:
            break
        end = min(near, key=lambda at: (crossing[at], abs(before[at] - before[start] - limit)))
        ahead = range(end, min(end + MAX_DELAY, len(crossing)))
        end = next((at for at in ahead if crossing[at] < len(entries)), end)
        if end == len(entries):
            break
        yield entries[start:end]
        start = end
    yield entries[start:]


def _crossing_edges(entries: Sequence[TapeEntry], unkept: Collection[int]) -> list[int]:
    """For the place before each entry: how many edges pass from later entries to earlier ones.

    A value that is computed again counts many times, since its gradient too should never be stored.
    """
    refs = (pair for entry in entries for pair in entry.made.items())
    costly = {edge for edge, ref in refs if ref.slot in unkept}
    made = {edge: at for at, entry in enumerate(entries) for edge in entry.targets}
    last_use = {edge: at for at, entry in enumerate(entries) for edge in entry.sources}
    changes = [0] * (len(entries) + 1)
    for edge in (made.keys() & last_use.keys()) - {None}:
        count = len(entries) if edge in costly else 1
        changes[made[edge] + 1] += count
        changes[last_use[edge] + 1] -= count
    return list(itertools.accumulate(changes))


def _needs(
    entries: Sequence[TapeEntry], recomputed: Sequence[RecordedOp]
) -> tuple[list[RecordedOp], list[int]]:
    slots = {ref.slot for entry in entries for ref in entry.saved.values()}
    steps = []
    for step in reversed(recomputed):
        if step.writes & slots:
            steps.append(step)
            slots = slots - step.writes | step.reads
    return steps[::-1], sorted(slots - {EMPTY})
