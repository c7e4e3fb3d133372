"""What the watcher must know of an instruction for as long as that runs other code."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """How to treat the frames that an instruction starts, and its result."""

    # Whether what Python code returns to it goes straight on, with no C code looking into it.
    hands_on: bool = False
    # Whether the Python code that it runs is none of the program's business.
    is_opaque: bool = False
    # For a call of an op: the ids of the code of its kernels. PyTorch's Python on the way to those
    # is passed over.
    kernels: frozenset[int] | None = None
    # The class whose new instance may turn up as the `self` of `__init__`.
    constructs: type | None = None
    # Whether C code uses a number that Python code returns to it, though it hands all else on.
    reads_numbers: bool = False
    # The frame of a generator whose items it only puts into a new sequence.
    collects: FrameType | None = None
    # This is given the instruction's result.
    on_result: Callable[[Any], None] | None = None


IN_C, HANDS_ON, OPAQUE = Outcome(), Outcome(hands_on=True), Outcome(is_opaque=True)
# That of `len`, which hands on the number that `__len__` returns, as another object.
LENGTH = Outcome(hands_on=True)
