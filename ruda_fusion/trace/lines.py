"""The line of the user's program that is running."""

import sys
from typing import Any, NamedTuple

_NOT_THE_USERS = frozenset(("torch", "numpy", "ruda_fusion", *sys.stdlib_module_names))
_EXAMPLES = "ruda_fusion.cli.bench.examples"


class ModulePath(NamedTuple):
    """A running module's name, as in `Net.layers.3.norm`, which begins with the outermost class."""

    path: str
    # The class of each module on that path that is running, outermost first.
    classes: tuple[str, ...]


class Line(NamedTuple):
    """A place in the source code of the user's program. `origins.py` fills in the defaults."""

    file: str
    number: int
    function: str
    module: ModulePath | None = None
    # Whether the op computes the gradient of an op on this line.
    is_gradient: bool = False
    # The Python module of PyTorch's that the line has called, and that made the op.
    within: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def is_the_users(frame: Any) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in _NOT_THE_USERS or module == _EXAMPLES


def current_line() -> Line | None:
    """The innermost running line of the user's. Autograd's own threads have none."""
    frame: Any = sys._getframe(1)
    while frame:
        if is_the_users(frame):
            return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        frame = frame.f_back
    return None
