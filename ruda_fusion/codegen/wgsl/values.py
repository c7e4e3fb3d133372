"""Writes nodes, indices, loads and stores as WGSL statements, each once in the scope that needs it.

A load ignores its mask, since WebGPU makes every access safe. Where the mask fails, it gives junk.
"""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.wgsl.buffers import BufferForm
from ruda_fusion.codegen.wgsl.primitives import constant, convert, from_bits, primitive, to_bits
from ruda_fusion.ir.dtypes import FLOAT64, INT32, INT64, DType
from ruda_fusion.ir.graph import Stage, extent
from ruda_fusion.ir.node import Access, Node, Value, apply, logaddexp
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import WORD_BYTES
from ruda_fusion.symbolic import FloorDiv, Int, Lookup, Mask, Var, unflatten

# The key among the names for whether the point at hand exists, if it might not.
IS_LIVE = "is live"

# The names that one scope defines.
Names = dict[Hashable, str]


def variable(name: str, dtype: DType) -> Node:
    """A node for the present value of one of the shader's own variables."""
    return Node("variable", dtype, (), name)


def combined(combine: str, a: Node, b: Node) -> Node:
    return logaddexp(a, b) if combine == "logaddexp" else apply(combine, a, b)


class Statements:
    """The lines written so far, and the names that are in scope.

    `forms` has the declaration of each backing buffer.
    """

    def __init__(self, arguments: KernelArguments, forms: Mapping[Value, BufferForm]) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[Hashable, str] = ChainMap()
        self.arguments, self._forms = arguments, forms
        # The length of each array of workgroup memory, by its name and the type of its items.
        self.shared: dict[tuple[str, str], int] = {}
        self._numbers, self._depth = itertools.count(), 0

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def let(self, text: str, keyword: str = "let") -> str:
        name = f"t{next(self._numbers)}"
        self.add(f"{keyword} {name} = {text};")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header} {{".lstrip())
        self._depth += 1
        with self.scope({}):
            yield
        self._depth -= 1
        self.add("}")

    @contextlib.contextmanager
    def scope(self, names: Names) -> Iterator[None]:
        """Use these names too, and add new ones to them. A scope may be entered again."""
        self.names = self.names.new_child(names)
        yield
        self.names = self.names.parents

    def share(self, name: str, item: str, length: int) -> None:
        """Declare an array in workgroup memory, of at least this length."""
        self.shared[name, item] = max(length, self.shared.get((name, item), 0))

    def bind(self, axes: Sequence[Var], flat: str) -> None:
        """Define some loop variables from their row-major position."""
        position = Var(flat, extent(axes))
        self.names[position] = flat
        for axis, digit in zip(axes, unflatten(position.expr, [a.size for a in axes]), strict=True):
            self.names[axis] = self.let(self.index(digit))

    def divmod(self, number: str, size: Int) -> tuple[str, str]:
        """Names for the quotient and the remainder of a number that is not negative."""
        a, b = f"u32({number})", f"u32({self.index(size)})"
        return self.let(f"i32({a} / {b})"), self.let(f"i32({a} % {b})")

    def value(self, root: Node) -> str:
        for node in walk([root], self.names.__contains__):
            if node not in self.names:
                self.names[node] = self.let(self._node(node))
        return self.names[root]

    def update(self, name: str, combine: str, operand: Node) -> None:
        """Combine a value into a variable."""
        with self.scope({}):
            total = self.value(combined(combine, variable(name, operand.dtype), operand))
        self.add(f"{name} = {total};")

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

    def _form(self, value: Value) -> BufferForm:
        return self._forms[self.arguments.backing_buffer(value)]

    def _words(self, value: Value, at: Int, dtype: DType) -> tuple[list[str], str]:
        """The words that hold an element, and how far up in its word a narrow one lies."""
        buffer, element = self.arguments.buffer(value, INT32), self.let(f"u32({self.index(at)})")
        places, shift = [element], ""
        if dtype.itemsize > WORD_BYTES:
            places = [f"({element} * 2u + {half}u)" for half in (0, 1)]
        elif (count := WORD_BYTES // dtype.itemsize) > 1:
            places, shift = [f"{element} / {count}u"], f"({element} % {count}u * {32 // count}u)"
        if (width := self._form(value).width) > 1:
            return [f"{buffer}[{word} / {width}u][{word} % {width}u]" for word in places], shift
        return [f"{buffer}[{word}]" for word in places], shift

    def _load(self, access: Access, dtype: DType) -> str:
        form = self._form(access.value)
        if form.width > 1 and (place := form.place_of(access.at, dtype)):
            (item, byte), buffer = place, self.arguments.buffer(access.value, INT32)
            if (key := (access.value, item)) not in self.names:
                self.names[key] = self.let(f"{buffer}[{self._unsigned(item)}]")
            first, count = byte // WORD_BYTES, max(1, dtype.itemsize // WORD_BYTES)
            words = [f"{self.names[key]}.{part}" for part in "xyzw"[first : first + count]]
            shift = f"{8 * (byte % WORD_BYTES)}u" if byte % WORD_BYTES else ""
        else:
            words, shift = self._words(access.value, access.at, dtype)
        if form.is_atomic:
            words = [f"atomicLoad(&{word})" for word in words]
        if len(words) == 2:
            return f"vec2u({', '.join(words)})"
        return from_bits(f"{words[0]} >> {shift}" if shift else words[0], dtype)

    def _unsigned(self, at: Int) -> str:
        return self.let(f"u32({self.let(self.index(at))})")

    def compute(self, stages: Sequence[Stage]) -> None:
        for root in (root for stage in stages for root in (*stage.lookups, stage.expr)):
            self.value(root)

    def store(self, stages: Sequence[Stage]) -> None:
        """Compute all of the stages, and then store them. So every load sees the old memory."""
        self.compute(stages)
        vectors: dict[tuple[str, Int], dict[int, str]] = {}
        for stage in stages:
            form, dtype, value = self._form(stage.value), stage.expr.dtype, self.names[stage.expr]
            parts = [f"{value}.x", f"{value}.y"] if dtype is INT64 else [to_bits(value, dtype)]
            if form.width == 1:
                self._store_words(stage, parts)
            elif place := form.place_of(stage.at, dtype):
                key = self.arguments.buffer(stage.value, INT32), place[0]
                vectors.setdefault(key, {}).update(enumerate(parts, place[1] // WORD_BYTES))
        for (buffer, item), words in vectors.items():
            listed = ", ".join(words[at] for at in range(len(words)))
            self.add(f"{buffer}[{self._unsigned(item)}] = vec{len(words)}u({listed});")

    def _store_words(self, stage: Stage, parts: list[str]) -> None:
        words, shift = self._words(stage.value, stage.at, stage.expr.dtype)
        if stage.combine:
            self._accumulate(stage.combine, stage.expr, words, parts)
        elif shift:
            # Other lanes own the rest of the word. Neither atomic has a result to wait for.
            ones = f"{256**stage.expr.dtype.itemsize - 1}u"
            self.add(f"atomicAnd(&{words[0]}, ~({ones} << {shift}));")
            self.add(f"atomicOr(&{words[0]}, ({parts[0]} & {ones}) << {shift});")
        else:
            text = "atomicStore(&{}, {});" if self._form(stage.value).is_atomic else "{} = {};"
            for pair in zip(words, parts, strict=True):
                self.add(text.format(*pair))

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
