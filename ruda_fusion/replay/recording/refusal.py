"""Why a call that is being recorded will not be replayed, and where in the user's code."""

from types import FrameType

from ruda_fusion.trace.events import Reason
from ruda_fusion.trace.lines import Line, current_line, is_the_users


class Refusal:
    """The first reason that turns up during one call."""

    def __init__(self) -> None:
        self.reason: str | None = None
        # Where the call's own code begins. It stands for the call once that has returned.
        self._start: Line | None = None
        self._caller = current_line()

    def note_frame(self, frame: FrameType) -> None:
        if self._start is None and is_the_users(frame):
            code = frame.f_code
            self._start = Line(code.co_filename, code.co_firstlineno, code.co_name)

    def note(self, cause: str) -> None:
        if self.reason is None:
            line = current_line()
            is_within = line != self._caller
            line = line if is_within else self._start or line
            advice = "Move this out of the call, which can then be replayed." if is_within else ""
            self.reason = Reason(f"{cause}, at {line}" if line else cause, line, advice)
