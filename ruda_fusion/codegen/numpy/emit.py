"""Writes a kernel as a Python function that calls numpy.

The function defines `compute(tile)`, with one statement for each node, and passes it to
`tiling.run`. Each loop of the kernel is an axis of the arrays that a tile computes with.
"""

import math
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.ir.dtypes import BFLOAT16, BOOL, DType
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import FloorDiv, Int, Lookup, Mask, Mod, Var, affine, linear

# The primitives whose numpy ufunc has another name.
_UFUNCS = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "quick_div": "divide",
    "quick_exp": "exp",
    "neg": "negative",
    "max": "maximum",
    "min": "minimum",
    "rem": "fmod",
    "pow": "power",
    "shl": "left_shift",
    "shr": "right_shift",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2")},
    **{name: f"arc{name[1:]}" for name in ("asinh", "acosh", "atanh")},
}
_IN_SCALAR_MODULE = ("erf", "fma", "quot", "rsqrt", "where")
_HEADER = """\
import numpy as np

from ruda_fusion.codegen.numpy import scalar, tiling

"""


def emit(name: str, kernel: Kernel, arguments: KernelArguments, tile_elements: int) -> str:
    return _NumpyEmitter(kernel, arguments).source(name, tile_elements)


def _type_name(dtype: DType) -> str:
    """Return the numpy type as source text. numpy has no bfloat16, so a uint16 holds its bits."""
    return {BOOL: "np.bool_", BFLOAT16: "np.uint16"}.get(dtype, f"np.{dtype}")


def _tuple(items: Any) -> str:
    parts = list(map(str, items))
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


class _NumpyEmitter:
    """Writes the source of one kernel."""

    def __init__(self, kernel: Kernel, arguments: KernelArguments) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._names: dict[Node, str] = {}
        self._overwritten = {
            arguments.backing_buffer(s.value) for s in kernel.stages if s.base is not None
        }

    def source(self, name: str, tile_elements: int) -> str:
        kernel, arguments = self._kernel, self._arguments
        body = self._body()
        sizes = _tuple(arguments.number(axis.size) for axis in kernel.axes)
        whole = _tuple(
            at for at, axis in enumerate(kernel.axes) if any(axis in r for r in kernel.reduced)
        )
        dims = _tuple((tuple(map(kernel.axes.index, d.axes)), d.block) for d in kernel.tile)
        # When a scatter writes one place twice, the order matters.
        in_order = ", in_order=True" if kernel.has_scatters else ""
        setup = [
            *(
                f"{buffer} = tiling.memory(storages[{at}], {_type_name(dtype)})"
                for at, ((_, dtype), buffer) in enumerate(arguments.buffers.items())
            ),
            *(f"{number} = numbers[{at}]" for at, number in enumerate(arguments.numbers.values())),
            *(
                f"{text} = scalar.number(scalars[{at}], {_type_name(node.dtype)})"
                for at, (node, text) in enumerate(arguments.scalars.items())
            ),
        ]
        lines = [
            *setup,
            "",
            "def compute(tile):",
            *(f"    {line}" for line in body),
            "",
            f"tiling.run(compute, {sizes}, {whole}, {dims}, {tile_elements}{in_order})",
        ]
        text = "\n".join(f"    {line}".rstrip() for line in lines)
        return f"{_HEADER}\ndef {name}(storages, numbers, scalars):\n{text}\n"

    def _body(self) -> list[str]:
        """Return the lines of `compute`. Dead values' names are reused, to free their arrays."""
        kernel = self._kernel
        last_use = {source: node for node in kernel.nodes for source in node.inputs}
        stored = {root for stage in kernel.stages for root in (stage.expr, *stage.lookups)}
        free: list[str] = []
        lines: list[str] = []
        for node in kernel.nodes:
            text = self._node(node)
            if not self._is_named(node):
                self._names[node] = text
                continue
            for source in dict.fromkeys(node.inputs):
                if last_use[source] is node and source not in stored and self._is_named(source):
                    free.append(self._names[source])
            self._names[node] = free.pop() if free else f"t{len(lines)}"
            lines.append(f"{self._names[node]} = {text}")
        return lines + list(map(self._store, kernel.stages))

    @staticmethod
    def _is_named(node: Node) -> bool:
        return node.op not in ("const", "scalar")

    def _node(self, node: Node) -> str:
        args = [self._names[arg] for arg in node.args]
        match node.op:
            case "const":
                return _constant(node.detail, node.dtype)
            case "scalar":
                return self._arguments.scalar(node)
            case "index":
                return f"np.int64({self._index(node.detail)})"
            case "inside":
                return self._mask(node.detail)
            case "load":
                return self._load(node)
            case "check":
                # The engine has checked the indices in use. Others need only stay in bounds.
                return f"np.clip({args[0]}, 0, {self._index(node.detail.size - 1)})"
            case "reduce" | "scan":
                combine, axes = node.detail
                over = _tuple(sorted(map(self._kernel.axes.index, axes)))
                return f"tile.{node.op}(np.{_UFUNCS.get(combine, combine)}, {args[0]}, {over})"
            case "cast":
                if node.dtype is BFLOAT16:
                    return f"scalar.to_bfloat16({args[0]})"
                if node.args[0].dtype is BFLOAT16:
                    return f"scalar.from_bfloat16({args[0]})"
                return f"{args[0]}.astype({_type_name(node.dtype)})"
            case "bitcast":
                return f"{args[0]}.view({_type_name(node.dtype)})"
        function = (
            f"scalar.{node.op}"
            if node.op in _IN_SCALAR_MODULE
            else f"np.{_UFUNCS.get(node.op, node.op)}"
        )
        return f"{function}({', '.join(args)})"

    def _index(self, index: Int) -> str:
        def name(atom: Any) -> str:
            if isinstance(atom, Var):
                return f"tile[{self._kernel.axes.index(atom)}]"
            if isinstance(atom, Lookup):
                return self._names[atom.source]
            assert isinstance(atom, FloorDiv | Mod)
            operator = "//" if isinstance(atom, FloorDiv) else "%"
            return f"(({self._index(atom.numerator)}) {operator} {self._index(atom.denominator)})"

        return self._arguments.polynomial(index, name)

    def _mask(self, mask: Mask) -> str:
        return " & ".join(f"({self._index(condition)} >= 0)" for condition in mask)

    def _address(self, at: Int) -> str:
        """Return an index as the source of `start, strides`. `start` is all that has no stride."""
        strides = affine(at)
        start = at - sum(axis.expr * stride for axis, stride in strides.items())
        steps = (self._index(strides.get(axis, 0)) for axis in self._kernel.axes)
        return f"{self._index(start)}, {_tuple(steps)}"

    def _load(self, node: Node) -> str:
        value, at, mask = node.detail
        buffer = self._arguments.buffer(value, node.dtype)
        limits = ""
        if bounds := [self._limit(condition) for condition in mask if _is_on_one_axis(condition)]:
            limits = f", {_tuple(bounds)}"
        text = f"tile.load({buffer}, {self._address(at)}{limits})"
        # A load is a view, which one stage's store could change before another stage has used it.
        stale = (
            self._arguments.backing_buffer(value) in self._overwritten
            and len(self._kernel.stages) > 1
        )
        return f"{text}.copy()" if stale else text

    def _limit(self, condition: Int) -> str:
        """Return a condition on one axis as the source of `(axis, start, stop)`."""
        ((axis, sign),) = affine(condition).items()
        offset = linear(condition)[1]
        start, stop = (-offset, axis.size) if sign == 1 else (0, offset + 1)
        return _tuple((self._kernel.axes.index(axis), self._index(start), self._index(stop)))

    def _store(self, stage: Stage) -> str:
        buffer = self._arguments.buffer(stage.value, stage.expr.dtype)
        operands = f"{buffer}, {self._address(stage.at)}, {self._names[stage.expr]}"
        if stage.combine is None:
            return f"tile.store({operands})"
        over = _tuple(map(self._kernel.axes.index, stage.axes))
        return (
            f"tile.accumulate(np.{_UFUNCS.get(stage.combine, stage.combine)}, {operands}, {over})"
        )


def _is_on_one_axis(condition: Int) -> bool:
    """Whether the condition has the form `offset + axis >= 0` or `offset - axis >= 0`."""
    return len(linear(condition)[0]) == 1 and list(affine(condition).values()) in ([1], [-1])


def _constant(value: Any, dtype: DType) -> str:
    text = repr(value) if math.isfinite(value) else f'"{value}"'
    if dtype is BFLOAT16:
        return f"scalar.to_bfloat16(np.float32({text}))"
    return f"{_type_name(dtype)}({text})"
