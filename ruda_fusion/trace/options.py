"""What a context asks of the compiler."""

from typing import NamedTuple

# The backend that records ops, and then runs them in PyTorch.
EAGER = "torch"


class Options(NamedTuple):
    """The settled options of `fuse()`. Every op carries those that it was recorded under."""

    backend: str | None = None
    numerics: str = "eager"
    autotune: bool = False
    verify: bool = False
    background: bool = False
    lines: bool = False
    replay: bool = True
