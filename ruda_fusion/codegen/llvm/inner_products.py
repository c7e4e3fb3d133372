"""Writes the sums of a matmul that unpacks its weight, in explicit vectors along the depth.

LLVM's vectorizer does poorly here: the innermost loop, over one word's fields, is shorter than a
vector. So a vector's lanes span several loops. A few rows of each factor are taken at once (unroll
and jam), which hides the latency of the sums, and unpacks each weight once for several rows.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import NO_UNROLL, FunctionBuilder
from ruda_fusion.codegen.llvm.primitives import expansion, primitive, type_name
from ruda_fusion.codegen.llvm.values import ScratchArray, ValueEmitter
from ruda_fusion.ir.dtypes import BOOL, FLOAT32, INT64
from ruda_fusion.ir.node import COMPARISONS, Node, const
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.vectors import lanes_by_axis
from ruda_fusion.symbolic import Int, Var, affine, hint, variables

# The rows of the weight that are taken at once.
WEIGHT_ROWS = 4
# The rows of the other factor, by the lanes of a vector. Only AVX-512 has registers for 16 sums.
OTHER_ROWS = {4: 2, 8: 2, 16: 4}
# The rows of either factor in a tile.
TILE_ROWS = 32
# A loop of more steps than this is not unrolled.
MAX_UNROLLED_STEPS = 2
# The primitives that have a vector form. Any other is computed lane by lane.
_VECTOR_OPS = {
    *"add sub mul div neg fma and or xor shl shr cast bitcast where".split(),
    *COMPARISONS,
}

# The value of each of some axes, as an LLVM operand.
Point = Mapping[Var, str]


def is_inner_product(node: Node) -> bool:
    """Whether it is a sum of products, as from `generate_matmuls`, that fills whole vectors."""
    if node.op != "reduce" or node.detail.combine != "add" or node.dtype is not FLOAT32:
        return False
    (term,) = node.args
    if term.op != "fma" or term.args[2] is not const(0, FLOAT32):
        return False
    is_plain = not any(part.op in ("reduce", "scan") for part in walk([term]))
    return is_plain and _spans(node) is not None


def rows_of(node: Node, axes: Sequence[Var]) -> tuple[list[Var], list[Var]]:
    """Return which of the axes only the weight depends on, and which only the other factor."""
    weight, other, _ = (factor.axes for factor in node.args[0].args)
    return [a for a in axes if a in weight - other], [a for a in axes if a in other - weight]


def _lanes() -> int:
    return toolchain.vector_bytes() // 4


def _spans(node: Node) -> dict[Var, int] | None:
    return lanes_by_axis(node.detail.axes, _lanes())


def emit_inner_product(
    code: FunctionBuilder, values: ValueEmitter, node: Node, totals: ScratchArray
) -> None:
    """Write one sum for each element of `totals`."""
    kept, spans, vector = list(totals.steps), _spans(node) or {}, type_name(FLOAT32, _lanes())
    counts = zip(rows_of(node, kept), (WEIGHT_ROWS, OTHER_ROWS[_lanes()]), strict=True)
    jammed = {axes[-1]: min(count, hint(axes[-1].size)) for axes, count in counts if axes}
    with _loops(code, values, {axis: jammed.get(axis, 1) for axis in kept}):
        # Rows beyond the tile's edge repeat its last one.
        rows = [_clamped(code, values, axis, count) for axis, count in jammed.items()]
        points = [dict(zip(jammed, at, strict=True)) for at in itertools.product(*rows)]
        sums = [code.alloca(vector) for _ in points]
        for register in sums:
            code.store(vector, "zeroinitializer", register)
        with _loops(code, values, {axis: spans.get(axis, 1) for axis in node.detail.axes}):
            vectors = _VectorEmitter(code, values, spans)
            for point, register in zip(points, sums, strict=True):
                a, b = (vectors.value(factor, point) for factor in node.args[0].args[:2])
                added = primitive(code, node.args[0], [a, b, code.load(vector, register)], _lanes())
                code.store(vector, added, register)
        name = f"@llvm.vector.reduce.fadd.v{_lanes()}f32"
        code.declarations.add(f"declare float {name}(float, {vector})")
        for point, register in zip(points, sums, strict=True):
            operands = f"float -0.0, {vector} {code.load(vector, register)}"
            total = code.assign(f"call reassoc float {name}({operands})")
            with _at(code, point):
                values.put(FLOAT32, total, values.place(totals))


@contextlib.contextmanager
def _loops(code: FunctionBuilder, values: ValueEmitter, steps: Mapping[Var, int]) -> Iterator[None]:
    """Open a nest of loops over the tile, each of which takes so many positions at a time."""
    with contextlib.ExitStack() as nest:
        for axis, step in steps.items():
            start, stop = values.ranges[axis]
            length = code.assign(f"sub nsw i64 {stop}, {start}")
            count = code.assign(
                f"udiv i64 {code.assign(f'add nsw i64 {length}, {step - 1}')}, {step}"
            )
            hints = [NO_UNROLL] if hint(axis.size) > MAX_UNROLLED_STEPS * step else []
            counter = nest.enter_context(code.loop(axis.name, "0", count, *hints))
            offset = code.assign(f"mul nsw i64 {counter}, {step}")
            code.names[axis] = code.assign(f"add nsw i64 {start}, {offset}")
        yield


def _clamped(code: FunctionBuilder, values: ValueEmitter, axis: Var, count: int) -> list[str]:
    """Return the next `count` positions on an axis, none of them beyond the tile's last."""
    last = code.assign(f"sub nsw i64 {values.ranges[axis][1]}, 1")
    wanted = (code.assign(f"add nsw i64 {code.names[axis]}, {at}") for at in range(count))
    return [code.call("llvm.smin.i64", "i64", position, last) for position in wanted]


@contextlib.contextmanager
def _at(code: FunctionBuilder, point: Point) -> Iterator[None]:
    """Open a scope in which some axes have other values."""
    code.names = code.names.new_child({**point})  # type: ignore[dict-item]
    yield
    code.names = code.names.parents


class _VectorEmitter:
    """Writes nodes as vectors. The first lane is at the loop counters, and `spans` has the rest."""

    def __init__(self, code: FunctionBuilder, values: ValueEmitter, spans: dict[Var, int]) -> None:
        self._code, self._values, self._axes = code, values, spans.keys()
        offsets = itertools.product(*map(range, spans.values()))
        self._lanes = [dict(zip(spans, lane, strict=True)) for lane in offsets]
        self._written: dict[tuple[Node, tuple[str, ...]], str] = {}

    def value(self, node: Node, point: Point) -> str:
        """Return the node's vector where the jammed axes are at `point`."""
        key = node, tuple(at for axis, at in point.items() if axis in node.axes)
        if key not in self._written:
            self._written[key] = self._vector(node, point)
        return self._written[key]

    def _vector(self, node: Node, point: Point) -> str:
        code, lanes = self._code, len(self._lanes)
        if self._axes.isdisjoint(node.axes):
            return self._splat(node, point)
        if node.op == "index" and (offsets := self._offsets(node.detail)):
            steps = ", ".join(f"i64 {offset}" for offset in offsets)
            return code.assign(
                f"add {type_name(INT64, lanes)} {self._splat(node, point)}, <{steps}>"
            )
        if node.op == "load" and (loaded := self._load(node, point)):
            return loaded
        if node.args and (simpler := expansion(node)) is not None:
            return self.value(simpler, point)
        if node.op in _VECTOR_OPS:
            return primitive(code, node, [self.value(arg, point) for arg in node.args], lanes)
        found = "poison"
        for at, lane in enumerate(self._lanes):
            moved = {a: code.assign(f"add nsw i64 {code.names[a]}, {by}") for a, by in lane.items()}
            found = self._insert(found, at, node, {**point, **moved})
        return found

    def _insert(self, vector: str, lane: int, node: Node, point: Point) -> str:
        """Compute the node as a scalar, and put it into one lane of a vector."""
        with _at(self._code, point):
            scalar = f"{type_name(node.dtype)} {self._values.value(node)}"
        kind = type_name(node.dtype, len(self._lanes))
        return self._code.assign(f"insertelement {kind} {vector}, {scalar}, i64 {lane}")

    def _splat(self, node: Node, point: Point) -> str:
        """Return the node's value in the first lane, in every lane."""
        first, lanes = self._insert("poison", 0, node, point), len(self._lanes)
        return self._code.shuffle(type_name(node.dtype, lanes), first, "poison", [0] * lanes)

    def _load(self, node: Node, point: Point) -> str | None:
        """Load the run of memory that has all the lanes' elements, if it is no longer than that."""
        value, at, mask = node.detail
        offsets = None if mask or node.dtype is BOOL else self._offsets(at)
        if not offsets or (length := max(offsets) - min(offsets) + 1) > len(offsets):
            return None
        with _at(self._code, point):
            for source in node.inputs:
                self._values.value(source)
            start = self._values.address(value, node.dtype, at + min(offsets))
        kind, picks = f"<{length} x {type_name(node.dtype)}>", [x - min(offsets) for x in offsets]
        return self._code.shuffle(kind, self._code.load(kind, start), "poison", picks)

    def _offsets(self, at: Int) -> list[int] | None:
        """Return how far each lane's index is from the first one's, if that is constant."""
        strides = affine(at)
        steps = {axis: strides.get(axis) for axis in self._axes if axis in variables(at)}
        known = {axis: step for axis, step in steps.items() if isinstance(step, int)}
        if len(known) < len(steps):
            return None
        return [sum(lane[axis] * step for axis, step in known.items()) for lane in self._lanes]
