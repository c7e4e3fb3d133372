"""`dry_run=True`: record and compile as a real run would, and run only what the program reads.

The engine records and flushes as usual. But where it would run a plan or an op, it calls the
`DryRun`, which keeps that work as a lazy value. If the program reads a tensor, the steps that its
value depends on are computed in PyTorch, on scratch memory. No older tensor is ever written.
"""

from ruda_fusion.engine import binary
from ruda_fusion.modes.dry_run.calls import refusal
from ruda_fusion.modes.dry_run.run import DryRun
from ruda_fusion.trace.options import Options

__all__ = ["DryRun", "compiling_now", "current", "refusal"]


def current() -> DryRun | None:
    """The dry run of this thread, or of the thread for which autograd is running it."""
    return binary.module and binary.module.current_dry_run()


def compiling_now(options: Options) -> Options:
    """The options for use in a dry run. These two change no kernel, and would only delay it."""
    return options._replace(verify=False, background=False)
