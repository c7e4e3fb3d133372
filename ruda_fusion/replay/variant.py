"""A recording that stands for the function whenever its guards hold."""

from dataclasses import dataclass, field
from typing import Any

from ruda_fusion.replay.budget import Account
from ruda_fusion.replay.execution.ranges import Replayers
from ruda_fusion.replay.recording.call_recorder import Recording
from ruda_fusion.report.journal import VariantTag


@dataclass(eq=False)
class Variant:
    """One way in which a function runs."""

    # PyTorch's switches, as `torch_state.snapshot` gives them.
    switches: list[Any]
    recording: Recording
    likeness: int
    account: Account
    # It is compiled when its guards first hold, which those of a function that counts never do.
    replayers: Replayers
    # Whether the compiler has been shown it ahead of that.
    is_drafted: bool = False
    # How often it has lately been given up halfway, at a value guard or an error.
    failures: int = 0
    tag: VariantTag = field(default_factory=VariantTag)
