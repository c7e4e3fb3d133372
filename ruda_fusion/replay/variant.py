"""A recording that has repeated, and that stands for the function whenever its guards hold."""

from dataclasses import dataclass
from typing import Any

from ruda_fusion.replay.budget import Account
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.recording.call_recorder import Recording


@dataclass(eq=False)
class Variant:
    """One way in which a function runs."""

    # PyTorch's switches, as `torch_state.snapshot` gives them.
    switches: list[Any]
    recording: Recording
    likeness: int
    account: Account
    # It is compiled when its guards first hold, which those of a function that counts never do.
    replayer: Replayer | None = None
