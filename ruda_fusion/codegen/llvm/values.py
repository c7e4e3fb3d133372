"""Writes nodes and indices as instructions, each once, in the scope that first needs it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ruda_fusion.codegen.backend import MIN_VARIED_SIZE, KernelArguments
from ruda_fusion.codegen.llvm.function import FunctionBuilder
from ruda_fusion.codegen.llvm.pieces import wrapping
from ruda_fusion.codegen.llvm.primitives import (
    constant,
    convert,
    expansion,
    primitive,
    storage_type_name,
    type_name,
)
from ruda_fusion.ir.dtypes import BOOL, FLOAT64, INT8, INT64, DType
from ruda_fusion.ir.graph import Stage
from ruda_fusion.ir.node import Node, Value, index, logaddexp, where
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import FloorDiv, Int, Lookup, Mask, Var, floordiv, linear, product


class ScratchArray(NamedTuple):
    """A thread's own array, with an element for each point of some axes within a tile."""

    address: str
    # The stride of each axis in elements, outermost axis first.
    steps: Mapping[Var, Int]
    kind: str


class ValueEmitter:
    """Writes the scalar code inside a kernel's loops. Its methods return LLVM operands."""

    def __init__(
        self, code: FunctionBuilder, arguments: KernelArguments, blocks: dict[Var, int]
    ) -> None:
        self._code, self._arguments, self._blocks = code, arguments, blocks
        # The start and stop of the current tile along each axis.
        self.ranges: dict[Var, tuple[str, str]] = {}
        # The reductions and held values that earlier sweeps have left in scratch arrays.
        self.finished: dict[Node, ScratchArray] = {}
        # The running totals of the current sweep's scans.
        self.carries: dict[Node, ScratchArray] = {}

    def assume(self, facts: dict[Int, bool]) -> None:
        """Take each condition as known to be true or false, until the current scope ends."""
        self._code.names.update({("holds", c): str(holds).lower() for c, holds in facts.items()})

    def count_tiles(self, axes: Sequence[Var]) -> str:
        return self._size(product(self._block_counts(axes).values()), least=2)

    def enter_tile(self, axes: Sequence[Var], tile: str) -> None:
        """Set the ranges of these axes to those of the tile with this number."""
        code = self._code
        self.ranges.update({axis: ("0", self.index(axis.size)) for axis in axes})
        for axis, count in self._block_counts(axes).items():
            block, blocks = str(self._blocks[axis]), self._size(count, least=2)
            start = code.assign(f"mul i64 {code.assign(f'urem i64 {tile}, {blocks}')}, {block}")
            tile = code.assign(f"udiv i64 {tile}, {blocks}")
            self.ranges[axis] = start, code.range_end(start, block, self.ranges[axis][1])

    def _block_counts(self, axes: Sequence[Var]) -> dict[Var, Int]:
        """Return the number of blocks along each axis that is cut, innermost first."""
        return {
            axis: floordiv(axis.size + self._blocks[axis] - 1, self._blocks[axis])
            for axis in reversed(axes)
            if self._blocks.get(axis, axis.size) != axis.size
        }

    def array(self, node: Node, axes: list[Var]) -> ScratchArray:
        """Allocate a scratch array for a node's values along these axes."""
        sides = [self._blocks.get(axis, axis.size) for axis in axes]
        kind = storage_type_name(node.dtype)
        steps = {axis: product(sides[at + 1 :]) for at, axis in enumerate(axes)}
        return ScratchArray(self._code.alloca(kind, self._number(product(sides))), steps, kind)

    def hoist(self, nodes: list[Node]) -> None:
        """Compute now the nodes that the open loops determine (loop-invariant code motion).

        LLVM would leave loads inside the loop, since the stores might alias them. A scan is never
        hoisted, since it must run in every iteration.
        """
        names = self._code.names
        for node in nodes:
            ready = node in self.finished or all(source in names for source in node.inputs)
            if ready and node.op != "scan" and all(axis in names for axis in node.axes):
                self.value(node)

    def place(self, array: ScratchArray) -> str:
        """Return the address of the array's element for the current loop counters."""
        code, at = self._code, "0"
        for axis, step in array.steps.items():
            within = code.cse(f"sub nsw i64 {code.names[axis]}, {self.ranges[axis][0]}")
            scaled = code.cse(f"mul nsw i64 {within}, {self.index(step)}")
            at = code.cse(f"add nsw i64 {at}, {scaled}")
        return code.cse(f"getelementptr inbounds {array.kind}, ptr {array.address}, i64 {at}")

    def get(self, dtype: DType, address: str) -> str:
        code = self._code
        value = code.load(storage_type_name(dtype), address)
        return convert(code, value, INT8, BOOL) if dtype is BOOL else value

    def put(self, dtype: DType, value: str, address: str) -> None:
        value = convert(self._code, value, BOOL, INT8) if dtype is BOOL else value
        self._code.store(storage_type_name(dtype), value, address)

    def accumulate(self, node: Node, address: str) -> str:
        """Combine the operand of a reduction or scan into the total at `address`."""
        return self._combine_into(address, node.detail.combine, node.args[0], node.op == "reduce")

    def _combine_into(self, address: str, combine: str, operand: Node, in_any_order: bool) -> str:
        code, dtype = self._code, operand.dtype
        kind, args = type_name(dtype), (self.get(dtype, address), self.value(operand))
        if dtype is BOOL:
            text = "or" if combine in ("add", "max") else "and"
        elif dtype.is_float:
            text = f"f{combine} reassoc" if in_any_order else f"f{combine}"
        else:
            text = combine
        if combine == "logaddexp":
            so_far = Node("register", dtype, (), args[0])
            code.names[so_far] = args[0]
            total = self.value(logaddexp(so_far, operand))
        elif text in ("max", "min"):
            total = code.call(f"llvm.{'s' if dtype.lowest else 'u'}{combine}.{kind}", kind, *args)
        else:
            total = code.assign(f"{text} {kind} {', '.join(args)}")
        self.put(dtype, total, address)
        return total

    def store(self, stage: Stage) -> None:
        dtype = stage.expr.dtype
        value, address = self.value(stage.expr), self.address(stage.value, dtype, stage.at)
        if stage.combine:
            self._combine_into(address, stage.combine, stage.expr, in_any_order=False)
        else:
            self.put(dtype, value, address)

    def address(self, value: Value, dtype: DType, at: Int) -> str:
        buffer = self._arguments.buffer(value, dtype)
        return self._code.offset(storage_type_name(dtype), f"%{buffer}", self.index(at))

    def value(self, root: Node) -> str:
        """Return a node's operand, after writing whatever it needs that is not yet in scope."""
        names = self._code.names
        for node in walk([root], lambda node: node in names or node in self.finished):
            if node not in names:
                names[node] = self._node(node)
        return names[root]

    def _node(self, node: Node) -> str:
        code = self._code
        if node in self.finished:
            return self.get(node.dtype, self.place(self.finished[node]))
        match node.op:
            case "const":
                return constant(node.detail, node.dtype)
            case "scalar":
                passed = FLOAT64 if node.dtype.is_float else INT64
                return convert(code, f"%{self._arguments.scalar(node)}", passed, node.dtype)
            case "index":
                return self.index(node.detail)
            case "inside":
                return self._test_mask(node.detail)
            case "load":
                return self._load(node.dtype, *node.detail)
            case "check":
                # The engine has checked the indices in use. Others need only stay in bounds.
                (position,) = node.args
                valid = (position >= 0) & (position < index(node.detail.size))
                return self.value(where(valid, position, 0))
            case "scan":
                return self.accumulate(node, self.place(self.carries[node]))
        if (simpler := expansion(node)) is not None:
            return self.value(simpler)
        return primitive(code, node, [code.names[arg] for arg in node.args])

    def _load(self, dtype: DType, value: Value, at: Int, mask: Mask) -> str:
        if (holds := self._test_mask(mask)) == "false":
            return constant(0, dtype)
        address = self.address(value, dtype, at)
        if holds == "true":
            return self.get(dtype, address)
        if dtype.itemsize >= 4:
            return self._code.load_if(holds, storage_type_name(dtype), address)
        # Few processors can mask narrow loads, and a branch would keep the loop from being
        # vectorized. So a masked lane loads junk from an address that is always valid.
        anywhere = f"select i1 {holds}, ptr {address}, ptr %threads.at"
        return self.get(dtype, self._code.assign(anywhere))

    def _test_mask(self, mask: Mask) -> str:
        """Return the mask as an `i1`: "true" or "false" if the assumed facts decide it."""
        facts = {part: self._fact(part) for part in mask}
        if "false" in facts.values():
            return "false"
        tests = (f"icmp sge i64 {self.index(part)}, 0" for part in mask if not facts[part])
        return self._chain("and i1", [self._code.cse(test) for test in tests] or ["true"])

    def _fact(self, condition: Int | None) -> str | None:
        return self._code.names.get(("holds", condition))

    def index(self, at: Int) -> str:
        strides, offset = linear(at)
        terms = []
        for monomial, step in strides.items():
            factors = [self._atom(atom) for atom in monomial]
            if step != 1:
                factors.append(self._size(step))
            terms.append(self._chain("mul nsw i64", factors))
        if offset != 0 or not terms:
            terms.append(self._size(offset))
        return self._chain("add nsw i64", terms)

    def _number(self, size: Int) -> str:
        return str(size) if isinstance(size, int) else f"%{self._arguments.number(size)}"

    def _size(self, size: Int, least: int = MIN_VARIED_SIZE) -> str:
        text = self._arguments.size(size, least)
        return f"%{text}" if text.isidentifier() else text

    def _atom(self, atom: Any) -> str:
        if isinstance(atom, Var | Lookup):
            return self._code.names[atom.source if isinstance(atom, Lookup) else atom]
        if fact := self._fact(wrapping(atom)):
            # In this piece of the loop the quotient is known, so nothing need be divided.
            quotient = int(fact == "true")
            rest = atom.numerator - quotient * atom.denominator
            return self.index(quotient if isinstance(atom, FloorDiv) else rest)
        operands = self.index(atom.numerator), self._number(atom.denominator)
        return self._chain("udiv i64" if isinstance(atom, FloorDiv) else "urem i64", operands)

    def _chain(self, instruction: str, operands: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self._code.cse(f"{instruction} {a}, {b}"), operands)
