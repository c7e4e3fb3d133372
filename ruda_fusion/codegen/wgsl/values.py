"""Writes nodes, indices, loads and stores as WGSL statements, each once in the scope that needs it.

A load ignores its mask, since WebGPU makes every access safe. Where the mask fails, it gives junk.
"""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.wgsl.primitives import constant, convert, from_bits, primitive, to_bits
from ruda_fusion.ir.dtypes import FLOAT64, INT32, INT64, DType
from ruda_fusion.ir.graph import Stage, extent
from ruda_fusion.ir.node import Access, Node, Value, apply, logaddexp
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import FloorDiv, Int, Lookup, Mask, Var, unflatten

# The key among the names for whether this lane has a row, if it might have none.
IS_LIVE = "is live"


def needs_atomics(stage: Stage) -> bool:
    """Whether a store may share its word with that of another thread."""
    return stage.combine is not None or stage.expr.dtype.itemsize < 4


def variable(name: str, dtype: DType) -> Node:
    """A node for the present value of one of the shader's own variables."""
    return Node("variable", dtype, (), name)


def combined(combine: str, a: Node, b: Node) -> Node:
    return logaddexp(a, b) if combine == "logaddexp" else apply(combine, a, b)


class Statements:
    """The lines written so far, and the names that are in scope.

    `atomic` has the backing buffers that are declared as atomic words.
    """

    def __init__(self, arguments: KernelArguments, atomic: Container[Value] = ()) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[Hashable, str] = ChainMap()
        self.arguments, self._atomic = arguments, atomic
        self._numbers = itertools.count()

    def add(self, line: str) -> None:
        self.lines.append("    " * (len(self.names.maps) - 1) + line)

    def let(self, text: str, keyword: str = "let") -> str:
        name = f"t{next(self._numbers)}"
        self.add(f"{keyword} {name} = {text};")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header} {{".lstrip())
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.add("}")

    def bind(self, axes: Sequence[Var], flat: str) -> None:
        """Define some loop variables from their row-major position."""
        position = Var(flat, extent(axes))
        self.names[position] = flat
        for axis, digit in zip(axes, unflatten(position.expr, [a.size for a in axes]), strict=True):
            self.names[axis] = self.let(self.index(digit))

    def value(self, root: Node) -> str:
        for node in walk([root], self.names.__contains__):
            if node not in self.names:
                self.names[node] = self.let(self._node(node))
        return self.names[root]

    def update(self, name: str, combine: str, operand: Node) -> None:
        """Combine a value into a variable."""
        total = combined(combine, variable(name, operand.dtype), operand)
        with self.block(""):
            self.add(f"{name} = {self.value(total)};")

    def index(self, at: Int) -> str:
        return f"i32({at})" if isinstance(at, int) else self.arguments.polynomial(at, self._atom)

    def _atom(self, atom: Any) -> str:
        if isinstance(atom, Var):
            return self.names[atom]
        if isinstance(atom, Lookup):
            return convert(self.names[atom.source], atom.source.dtype, INT32)
        # Neither operand is negative, and an unsigned division takes fewer instructions.
        a, b = self.index(atom.numerator), self.arguments.number(atom.denominator)
        return f"i32(u32({a}) {'/' if isinstance(atom, FloorDiv) else '%'} u32({b}))"

    def _holds(self, mask: Mask) -> str:
        return " & ".join(f"({self.index(condition)} >= 0)" for condition in mask) or "true"

    def _node(self, node: Node) -> str:
        match node.op:
            case "const":
                return constant(node.detail, node.dtype)
            case "variable":
                return node.detail
            case "scalar":
                return self.arguments.scalar(node)
            case "index":
                return f"long_of({self.index(node.detail)})"
            case "inside":
                return self._holds(node.detail)
            case "load":
                return self._load(node.detail, node.dtype)
            case "check":
                return self._check(node)
        source = node.args[0]
        is_wide_scalar = source.op == "scalar" and source.dtype is FLOAT64
        if node.op == "cast" and is_wide_scalar and node.dtype.is_integral:
            # The host converts such a float, since fp32 would lose its last digits.
            return self.value(Node("scalar", INT64, (), source.detail).to(node.dtype))
        return primitive(node, [self.names[arg] for arg in node.args])

    def _check(self, node: Node) -> str:
        """A bad index raises the flag that the next read looks at, and is replaced by 0."""
        position, (size, mask) = self.names[node.args[0]], node.detail
        is_valid = self.let(f"({position}.y == 0u) & ({position}.x < u32({self.index(size)}))")
        counts = f"{self._holds(mask)} & {self.names.get(IS_LIVE, 'true')}"
        self.add(f"if (!{is_valid} & {counts}) {{ atomicStore(&failure, 1u); }}")
        return f"select(vec2u(), {position}, {is_valid})"

    def _words(self, value: Value, at: Int, dtype: DType) -> tuple[list[str], str]:
        """The words that hold an element, and how far up in its word a narrow one lies."""
        buffer, element = self.arguments.buffer(value, INT32), self.let(f"u32({self.index(at)})")
        if dtype.itemsize == 8:
            return [f"{buffer}[{element} * 2u + {half}u]" for half in (0, 1)], ""
        if (count := 4 // dtype.itemsize) == 1:
            return [f"{buffer}[{element}]"], ""
        return [f"{buffer}[{element} / {count}u]"], f"({element} % {count}u * {32 // count}u)"

    def _is_atomic(self, value: Value) -> bool:
        return self.arguments.backing_buffer(value) in self._atomic

    def _load(self, access: Access, dtype: DType) -> str:
        words, shift = self._words(access.value, access.at, dtype)
        if self._is_atomic(access.value):
            words = [f"atomicLoad(&{word})" for word in words]
        if len(words) == 2:
            return f"vec2u({', '.join(words)})"
        return from_bits(f"{words[0]} >> {shift}" if shift else words[0], dtype)

    def store(self, stages: Sequence[Stage]) -> None:
        """Compute all of the stages, and then store them. So every load sees the old memory."""
        for root in (root for stage in stages for root in (*stage.lookups, stage.expr)):
            self.value(root)
        for stage in stages:
            dtype, value = stage.expr.dtype, self.names[stage.expr]
            words, shift = self._words(stage.value, stage.at, dtype)
            parts = [f"{value}.x", f"{value}.y"] if len(words) == 2 else [to_bits(value, dtype)]
            if stage.combine:
                self._accumulate(stage.combine, stage.expr, words, parts)
            elif shift:
                # Only this thread changes these bits, so one atomic can flip those that differ.
                flips = f"(atomicLoad(&{words[0]}) >> {shift}) ^ {parts[0]}"
                self.add(
                    f"atomicXor(&{words[0]}, (({flips}) & {256**dtype.itemsize - 1}u) << {shift});"
                )
            else:
                form = "atomicStore(&{}, {});" if self._is_atomic(stage.value) else "{} = {};"
                for pair in zip(words, parts, strict=True):
                    self.add(form.format(*pair))

    def _accumulate(self, combine: str, operand: Node, words: list[str], parts: list[str]) -> None:
        dtype = operand.dtype
        if dtype.is_integral and combine == "add":
            old = self.let(f"atomicAdd(&{words[0]}, {parts[0]})")
            if dtype is INT64:
                self.add(f"atomicAdd(&{words[1]}, {parts[1]} + u32({old} + {parts[0]} < {old}));")
            return
        assert dtype is not INT64, "two words cannot be swapped at once"
        old = self.let(f"atomicLoad(&{words[0]})", "var")
        with self.block("loop"):
            total = self.value(apply(combine, variable(from_bits(old, dtype), dtype), operand))
            swap = self.let(
                f"atomicCompareExchangeWeak(&{words[0]}, {old}, {to_bits(total, dtype)})"
            )
            self.add(f"if ({swap}.exchanged) {{ break; }}")
            self.add(f"{old} = {swap}.old_value;")
