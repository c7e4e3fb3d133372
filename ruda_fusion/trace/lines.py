"""The line of the user's program that is running."""

import sys
from typing import Any, NamedTuple

_NOT_THE_USERS = ("torch", "ruda_fusion", "contextlib")
_EXAMPLES = "ruda_fusion.cli.bench.examples"


class Line(NamedTuple):
    """A place in the source code of the user's program."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def current_line() -> Line | None:
    """The innermost running line outside PyTorch. Autograd's own threads have none."""
    frame: Any = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _NOT_THE_USERS or module == _EXAMPLES:
            return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        frame = frame.f_back
    return None
