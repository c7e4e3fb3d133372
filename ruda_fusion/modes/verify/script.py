"""A case as a script that stands alone, with its inputs in a file beside it."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ruda_fusion.engine.memory import flat_tensor
from ruda_fusion.modes.verify.parts import Case
from ruda_fusion.trace.ops import Layout, ScalarArg, SizeArg, TensorArg
from ruda_fusion.trace.trace import Entry

_SCRIPT = '''\
"""These ops gave other results fused than in PyTorch."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

import ruda_fusion

aten = torch.ops.aten
torch.set_default_dtype({default_dtype})


def ops({inputs}):
{body}
    return {results}


inputs = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)
with ruda_fusion.fuse(backend={backend!r}, numerics={numerics!r}, verify=True):
    results = ops(*inputs)
print("No difference this time.")
'''


class _SourceText(str):
    """Source text, which `repr` does not quote inside a list."""

    __repr__ = str.__str__


def write_script(case: Case) -> Path:
    """Write the script, in a private folder, since its inputs are the program's data."""
    entries, signature = case.trace.entries, case.trace.signature
    # How each slot's variable sees its storage. An input is flat.
    held: dict[int, Layout] = {}
    for entry in entries:
        for slot, layout in zip(entry.slots, entry.op.layouts, strict=True):
            if slot in case.inputs:
                layout = Layout(
                    (case.inputs[slot].nbytes() // layout.dtype.itemsize,), (1,), layout.dtype
                )
            held.setdefault(slot, layout)
    body = [
        f"    {_statement(entry, held)}  # {str(case.trace.line(at))!a}"
        for at, entry in enumerate(entries)
    ]
    text = _SCRIPT.format(
        default_dtype=signature.default_dtype,
        inputs=", ".join(f"v{slot}" for slot in case.inputs),
        body="\n".join(body),
        results=", ".join(f"v{entries[-1].slots[at]}" for at in entries[-1].op.outputs),
        backend=signature.options.backend,
        numerics=signature.options.numerics,
    )
    path = Path(tempfile.mkdtemp(prefix="ruda-fusion-"), "reproduce.py")
    path.write_text(text)
    inputs = [flat_tensor(storage, held[slot].dtype) for slot, storage in case.inputs.items()]
    with path.with_name("inputs.pt").open("wb") as file:
        torch.save(inputs, file)
    return path


def _statement(entry: Entry, held: dict[int, Layout]) -> str:
    op = entry.op

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        at = arg.position
        if isinstance(arg, TensorArg):
            slot = entry.slots[at]
            return _view(f"v{slot}", held[slot], op.operands[at], entry.offsets[at])
        if isinstance(arg, SizeArg):
            return op.sizes[at]
        value = entry.scalars[at]
        return _SourceText(f"torch.tensor({value!r}, dtype={arg.dtype})") if arg.dtype else value

    args, kwargs = op.signature.bind(fill)
    shown = [*map(repr, args), *(f"{name}={arg!r}" for name, arg in kwargs.items())]
    call = f"{op.signature.func}({', '.join(shown)})"
    names = [f"v{slot}" for slot in entry.slots[len(op.operands) :]]
    if not names:
        return call
    for at in op.undefined:
        names.insert(at, "_")
    comma = "," if op.name.startswith("_foreach_") else ""
    return f"{', '.join(names)}{comma} = {call}"


def _view(name: str, held: Layout, wanted: Layout, offset: int) -> _SourceText:
    if (held, 0) == (wanted, offset):
        return _SourceText(name)
    if held.dtype != wanted.dtype:
        name += f".as_strided([{held.span // held.dtype.itemsize}], [1]).view({wanted.dtype})"
    return _SourceText(f"{name}.as_strided({list(wanted.shape)}, {list(wanted.strides)}, {offset})")
