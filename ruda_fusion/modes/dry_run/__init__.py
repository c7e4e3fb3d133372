"""`dry_run=True`: record and compile as a real run would, and run only what the program reads.

The engine records and flushes as usual. But where it would run a plan or an op, it calls the
`DryRun`, which keeps that work as a lazy value. If the program reads a tensor, the steps that its
value depends on are computed in PyTorch, on scratch memory. No older tensor is ever written.
"""

from torch import Tensor

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.modes.dry_run.calls import refusal
from ruda_fusion.modes.dry_run.run import DryRun
from ruda_fusion.trace.options import Options

__all__ = ["DryRun", "compiling_now", "current", "in_memory", "refusal"]


def current() -> DryRun | None:
    """The dry run of this thread, or of the thread for which autograd is running it."""
    return binary.module and binary.module.current_dry_run()


def in_memory(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds this one's value. Outside a dry run, that is the tensor."""
    if (run := current()) is None:
        return tensor
    with dispatcher.BelowDispatch():
        return run.value_of(tensor)


def compiling_now(options: Options) -> Options:
    """The options for use in a dry run. These two change no kernel, and would only delay it."""
    return options._replace(verify=False, background=False)
