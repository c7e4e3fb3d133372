"""Tell the contexts around the device's ops what those became, for their stats and dumps.

The engine would list each op as an eager one, since all that it sees is the device's kernel. And
the ops may run after their context has ended. So a trace remembers whom it was recorded for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ruda_fusion.engine import binary
from ruda_fusion.report.journal import Journal
from ruda_fusion.tensors.runtime import PlanRun
from ruda_fusion.trace import events
from ruda_fusion.trace.lines import Line


class Audience(NamedTuple):
    """The journals of some contexts, and whether those want the line of each op."""

    journals: list[Journal]
    notes_lines: bool

    @staticmethod
    def of_running_op() -> "Audience":
        """The contexts around this op, which the engine then leaves out of their logs."""
        return Audience(*binary.module.claim_op()) if binary.module else NOBODY

    def tell(
        self, ran: PlanRun, device: torch.device, cause: str, lines: Sequence[Line | None]
    ) -> None:
        """`lines` has one for each step of the run, or is empty."""
        trace, template = ran.trace, ran.template
        trace = trace._replace(lines=tuple(lines[at] for at in ran.positions) if lines else ())
        # A slot is no address, and a temporary needs only to differ from the others.
        count = len(trace.states)
        storages = tuple(map(ran.slots.get, range(count), range(-1, -1 - count, -1)))
        event = events.Flushed(trace, template, cause, storages, device=str(device))
        unused = len(template.unused)
        kernels, fused = len(template.kernel_steps), len(trace.entries) - unused
        for journal in self.journals:
            journal.count(events.Counts(kernels, ran.new_kernels, fused, unused))
            # What the engine has logged came first.
            journal.history.keep(*binary.module.take_events(journal, events))
            journal.history.keep([event])


NOBODY = Audience([], False)
