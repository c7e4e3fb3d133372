"""What both recorders are handed, and what both provide."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from torch import Tensor, UntypedStorage

from ruda_fusion.engine.plans import PlanCache
from ruda_fusion.trace.call import ArgumentRoles, OpCall
from ruda_fusion.trace.events import Listener
from ruda_fusion.trace.trace import Number, Op, Options


class Oracle(NamedTuple):
    """Every decision about single ops is made here. A recorder only remembers the answers."""

    roles_of: Callable[[Any], ArgumentRoles | None]
    judge: Callable[[OpCall, Sequence[Number]], Op | str]
    least_bytes: Callable[[Options], int]
    plans: PlanCache


class Exposure(IntEnum):
    NONE = 0
    # Its address is known, and may be used until the outermost context ends.
    ADDRESSED = 1
    # Another library holds on to it, for as long as it likes.
    SHARED = 2


class Recorder(Protocol):
    sees_all_threads: bool

    def open(self) -> None:
        """The outermost context begins."""

    def close(self) -> None: ...

    def make_mode(self, options: Options | None, listeners: Sequence[Listener]) -> Any:
        """What a thread records under. It has `listeners`; with no options it records nothing."""

    def swap_mode(self, mode: Any) -> Any:
        """Give this thread a mode, or None, and return the one that it had."""

    def set_everywhere(self, mode: Any) -> None:
        """If it sees all threads, this is the mode of those that have none of their own."""

    def compute(
        self, cause: str, tensors: list[Tensor], for_writing: bool, exposure: Exposure
    ) -> None:
        """Bring the tensors' memory up to date. If it is exposed, defer nothing on it again."""

    def everything(self, cause: str) -> None: ...

    def abandon(self) -> None:
        """After a flush has failed: compute what is left in PyTorch."""

    def fail(self, storages: list[UntypedStorage], error: BaseException) -> None:
        """From now on reading one of these raises, until it is overwritten."""

    def look_around(self, unlisted_thread: bool = False) -> None:
        """The program may have started a thread, or defined an op."""

    def before_fork(self) -> None:
        """Compute everything, and keep other threads from recording until `after_fork`."""

    def after_fork(self, in_child: bool) -> None: ...
