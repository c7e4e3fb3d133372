"""What the node of one part does in a backward pass."""

import contextlib
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.backward import Backward
from ruda_fusion.replay.autograd.gradients import Differentiation, Gradients, entries_to_run
from ruda_fusion.replay.autograd.kept import Kept
from ruda_fusion.replay.autograd.late_hooks import LateHooks
from ruda_fusion.replay.autograd.linked import LinkedDifferentiation
from ruda_fusion.replay.autograd.parts import Part
from ruda_fusion.replay.base import outside_contexts
from ruda_fusion.replay.sizes.binding import Binding

Run = TypeVar("Run", bound=Differentiation)


@dataclass
class ReplayedCall:
    """What the nodes of one replay share."""

    backward: Backward
    binding: Binding
    # The leaves for whose hooks the parts are cut.
    hooked: Collection[int]
    # The place in the tape at which each edge is first used.
    first_uses: Mapping[int, int]
    # The saved tensors that the program has, each with the place at which it is first saved.
    exposed: list[tuple[int, weakref.ref[Tensor]]]
    # The backward pass that the stats have last counted.
    counted: int = -1
    late_hooks: LateHooks | None = None

    def prepare_for_hooks(self, links: Mapping[int, Tensor]) -> None:
        """Called before a part passes its gradients on to these sources."""
        edges = [own for own in self.backward.note_hooks(links) if links[own].requires_grad]
        if not edges:
            return
        # A hook may look at the gradients of other leaves, so those must arrive in eager's order.
        leaves = [edge for edge, own in links.items() if own.is_leaf and own.requires_grad]
        leaves.sort(key=lambda edge: (-self.first_uses[edge], edge))
        internals.accumulate_in_order([links[edge] for edge in leaves])
        if self.late_hooks is None or self.late_hooks.backward_pass != internals.backward_pass():
            if all(edge in self.hooked for edge in edges):
                return
            self.late_hooks = LateHooks(
                [(place, own) for place, ref in self.exposed if (own := ref()) is not None]
            )
        for edge in edges:
            place = 0 if edge in self.hooked else self.first_uses[edge]
            self.late_hooks.watch(links[edge], place)

    def gradients(
        self, part: Part, kept: Any, arrived: Gradients, wanted: Sequence[int]
    ) -> Gradients:
        before, self.counted = self.counted, internals.backward_pass()
        counts = before != self.counted
        return self.backward.gradients(part, kept, self.binding, arrived, wanted, counts)


@dataclass(eq=False, slots=True)
class PartNode:
    """One part of one replay."""

    part: Part
    call: ReplayedCall
    kept: Kept
    # For each source, a tensor that has its history.
    links: dict[int, Tensor]
    # The call's results among its sources, and those among its targets that its entries have saved.
    fed_results: Sequence[int]
    saved_results: Sequence[int]
    followers: list["PartNode"] = field(default_factory=list)
    # By backward pass: the gradients that its head has computed for it to pass on.
    handed: dict[int, Gradients] = field(default_factory=dict)

    def run(self, context: Any, given: Sequence[Tensor | None]) -> Gradients:
        """The gradients of its sources, from those `given` for its targets."""
        part, needs = self.part, binary.module.needed_gradients()
        wanted, entries = part.sources, part.entries
        if not all(needs):
            wanted = [edge for edge, is_needed in zip(wanted, needs, strict=True) if is_needed]
            entries, _ = entries_to_run(part, wanted)
        self.kept.check(entries)
        self.call.prepare_for_hooks(self.links)
        pairs = zip(part.targets, given, strict=True)
        found = self.handed.pop(internals.backward_pass(), {})
        if arrived := {edge: own for edge, own in pairs if own is not None}:
            for edge, own in self._compute(context, arrived, wanted).items():
                found[edge] = found[edge] + own if edge in found else own
        if not internals.keeps_graph():
            self.kept.spend(entries)
        return found

    def _compute(self, context: Any, arrived: Gradients, wanted: Sequence[int]) -> Gradients:
        if torch.is_grad_enabled():
            return self._with_a_graph(context, arrived, wanted)
        if self.part.joined and self._may_run_for_all():
            return self._for_all(self.part.joined, arrived)
        if self.kept.replaced():
            self.call.backward.note_miss(self.part, "a saved tensor has been given other data")
            with outside_contexts():
                return self._formulas(Differentiation).run(arrived, wanted)
        kept = self.kept.by_slot(self.call.backward.device)
        return self.call.gradients(self.part, kept, arrived, wanted)

    def _formulas(self, kind: type[Run]) -> Run:
        device, kept = self.call.backward.device, self.kept
        return kind(self.part, kept.by_slot(device), self.call.binding, device, kept.replaced())

    def _may_run_for_all(self) -> bool:
        """Whether none of the program's code runs until its last follower has.

        A hook on a leaf could put one on a result, or change what a follower has saved.
        """
        made = {edge for own in self.followers for edge in own.part.targets}
        nodes = self, *self.followers
        results = [own.links[edge] for own in nodes for edge in own.fed_results if edge in made]
        leaves = [link for own in nodes[:-1] for link in own.links.values() if link.is_leaf]
        is_unobserved = binary.module.passes_unobserved(results, leaves)
        return is_unobserved and not any(own.kept.replaced() for own in nodes)

    def _for_all(self, joined: Part, arrived: Gradients) -> Gradients:
        """Compute its followers' gradients too, and hand them over. Returns its own.

        A follower adds to them, if the program has used its results elsewhere.
        """
        device = self.call.backward.device
        kept = self.kept.by_slot(device)
        for own in self.followers:
            own.kept.check(own.part.entries)
            kept |= own.kept.by_slot(device)
        found = self.call.gradients(joined, kept, arrived, joined.sources)
        shares = [
            {edge: found.pop(edge) for edge in own.part.sources if edge in found}
            for own in (self, *self.followers)
        ]
        for own, share in zip(self.followers, shares[1:], strict=True):
            own.handed[internals.backward_pass()] = share
        return shares[0]

    def _with_a_graph(self, context: Any, arrived: Gradients, wanted: Sequence[int]) -> Gradients:
        backward, results = self.call.backward, {}
        backward.note_miss(self.part, "it is differentiated again")
        # If that fails, no entry that is about to run has saved those results.
        with contextlib.suppress(RuntimeError):
            results = dict(zip(self.saved_results, context.saved_tensors, strict=True))
        run = self._formulas(LinkedDifferentiation)
        run.link(self.links, results, self.kept.aliases())
        with outside_contexts():
            return run.run(arrived, wanted)
