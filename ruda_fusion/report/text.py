"""Numbers, places and ops as the text that dumps show."""

from collections.abc import Sequence
from typing import Any

from ruda_fusion.trace.ops import Layout, ScalarArg, SizeArg, TensorArg
from ruda_fusion.trace.trace import Entry


def location(lines: Sequence[dict[str, Any]], line: int | None) -> str:
    """Return text such as ` at model.py:12` for one of a document's lines, or "" for None."""
    return "" if line is None else " at {file}:{number}".format(**lines[line])


def format_bytes(count: float) -> str:
    """Return text such as `1.5 MB`."""
    return _scaled(count, ("B", "kB", "MB", "GB"))


def format_seconds(seconds: float) -> str:
    """Return text such as `1.5 ms`."""
    return _scaled(seconds * 1e6, ("\u00b5s", "ms", "s"))


def _scaled(number: float, units: Sequence[str]) -> str:
    rounded = float(f"{number:.3g}")
    power = max((p for p in range(len(units)) if abs(rounded) >= 1000**p), default=0)
    return f"{rounded / 1000**power:g} {units[power]}"


def format_call(name: str, operands: Sequence[Layout], results: Sequence[Layout]) -> str:
    """Return text such as `float32[8] = mv(float32[8, 4], float32[4])`, with only the tensors."""
    call = f"{name}({', '.join(map(str, operands))})"
    return f"{', '.join(map(str, results))} = {call}" if results else call


def format_entry(entry: Entry) -> str:
    """Return text such as `v2: float32[8] = add(v0: float32[8], 1)`, numbered by trace slot."""
    op = entry.op

    def tensor(position: int) -> str:
        return f"v{entry.slots[position]}: {op.layouts[position]}"

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        if isinstance(arg, TensorArg):
            return tensor(arg.position)
        return (op.sizes if isinstance(arg, SizeArg) else entry.scalars)[arg.position]

    def text(arg: Any) -> str:
        return f"[{', '.join(map(text, arg))}]" if isinstance(arg, list) else str(arg)

    args, kwargs = op.signature.bind(fill)
    shown = [*map(text, args), *(f"{name}={text(arg)}" for name, arg in kwargs.items())]
    return f"{', '.join(map(tensor, op.outputs))} = {op.name}({', '.join(shown)})"
