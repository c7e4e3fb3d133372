"""Generate a matmul of a few rows, or one whose weight is unpacked and so is never stored.

    before:  w[k, n] = bf16(codes[k, n]);  y = mm(x, w)    (a library call)
    after:   sums[m, n] = sum(dot(bf16(codes[k, n]), x[m, k]) for k);  y[m, n] = bf16(sums[m, n])

The unpacking (dequantization) becomes the matmul's prologue, and the bias and the rounding its
epilogue. Each lane takes all the elements of a packed word, or of several words.

A few rows go to the matrix units, as a `dot`, and the depth is split (split-K) while tiles are too
few. A single row is faster as a plain reduction, in which a lane takes 8 or 16 bytes of a row.
Where the backend has vectors that span several loops, nothing is unrolled, and a lane takes one
element.

On a GPU a few rows are generated for an ordinary weight too, as in decoding. They are bound by
memory, and on an H200 cuBLAS takes 1.5 times as long over a layer. Projections of a single row also
share a launch, with the activation after them.
"""

import math
from dataclasses import replace
from functools import reduce

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import Graph, Stage, make_axes, renumbering, splitting
from ruda_fusion.ir.library import LibraryCall, View
from ruda_fusion.ir.node import Node, Reduction, Value, apply, const, load, sides
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import MAX_PACKED_ROWS, Target
from ruda_fusion.ir.vectors import lanes_by_axis
from ruda_fusion.passes.analysis.cost import loaded_bytes
from ruda_fusion.passes.analysis.memory import load_of, recompute
from ruda_fusion.passes.fold_constants import fold
from ruda_fusion.passes.simplify_indices import without_divisions
from ruda_fusion.passes.tiles import matrices
from ruda_fusion.symbolic import (
    Int,
    Var,
    decide,
    elements,
    favours,
    flatten,
    hint,
    is_general,
    product,
    quotient,
)

# The rows of a matmul that does not use matrix units. Each row unpacks the weight again.
MAX_PLAIN_ROWS = 4
# The rows of one whose 16-bit weight is not packed.
MAX_DENSE_ROWS = 16
# Its depth may be this much, and so much more for each row of its weight.
MAX_DEPTH, DEPTH_PER_ROW = 4096, 16
# The elements of such a weight. A larger one may be a formula, such as an outer product, that eager
# has no memory for. Its error should come at once, and not hours of work in its place.
MAX_DENSE_ELEMENTS = 2**32
# The rows of one in vectors, where several rows share each unpacking.
MAX_VECTOR_ROWS = 32
# The nodes in the formula that unpacks one element of the weight.
MAX_NODES = 100
# The adjacent elements of the weight that one lane may take.
MAX_NEIGHBOURS = 32
# The bytes that a lane of a plain reduction loads from each row of the weight, on a GPU.
LANE_BYTES = 8
# A weight of this many rows has tiles to spare, and its lanes load twice as much.
MANY_WEIGHT_ROWS = 8192


def generate_matmuls(graph: Graph, target: Target) -> Graph:
    for call in (call for call in graph.calls if call.is_matmul):
        if new := _as_stages(call, graph, target):
            graph = graph.with_stages_for(call, new)
    return graph


def _as_stages(call: LibraryCall, graph: Graph, target: Target) -> list[Stage]:
    """The two stages that replace a matmul call, or none if the library should keep it."""
    (*bias, a, b), (result,) = call.operands, call.results
    rows, depth, columns = *a.shape, b.shape[1] if b.shape[1:] else 1
    # The weight is the larger factor.
    swapped = hint(rows) > hint(columns)
    few, many = (columns, rows) if swapped else (rows, columns)
    is_thin = target.matrix_units and _is_thin(few, many, a)
    if not is_thin and (a if swapped else b).value in graph.inputs.values():  # nothing unpacks it
        return []
    as_dot = target.matrix_units and a.dtype.is_half and decide(2, few)
    most_rows = MAX_VECTOR_ROWS if target.vector_lanes else MAX_PLAIN_ROWS
    if not (favours(few, MAX_PACKED_ROWS) if as_dot else decide(few, most_rows)):
        return []
    parts = matrices.parts(few, many, depth, target) if as_dot else 1
    part_depth = quotient(depth, parts)
    assert part_depth is not None
    shape = parts, rows, columns, part_depth
    part, m, n, k = (0 if axis.size == 1 else axis.expr for axis in make_axes(shape))
    k += part * shape[-1]
    left, right = a.element(m, k), b.element(k, n)
    packed, other = (left, right) if swapped else (right, left)
    weight, source_ops = _inline_unpacking(packed, graph)
    if not (is_packed := bool(source_ops)):
        if not is_thin:
            return []
        weight = packed

    wide, source_ops = a.dtype.compute, source_ops | {call.origin}
    sums = Value(f"{result.value}.sums", product(shape[:3]) * wide.itemsize)
    *axes, inner = make_axes(shape)
    kept = tuple(axis for axis in axes if axis.size != 1)
    terms = Node("reduce", wide, (Node("dot", wide, (weight, other)),), Reduction("add", (inner,)))
    at = flatten([part, m, n], shape[:3])
    stage = Stage(sums, kept, at, terms, None, source_ops, is_matmul=True)
    stage = without_divisions(stage)
    if is_packed and not _fills_vectors(stage, target):
        if not as_dot and not decide(few, MAX_PLAIN_ROWS):
            return []
        lane_bytes = LANE_BYTES * (2 if favours(MANY_WEIGHT_ROWS, many) else 1)
        stage = _unroll_packed_words(stage, lane_bytes if target.is_gpu and not as_dot else 0)
    if inner.size == 1 or not stage.expr.detail.axes or (as_dot and not matrices.fits(stage)):
        return []

    partial_sums = (load(sums, wide, flatten([p, m, n], shape[:3])) for p in range(parts))
    total = reduce(Node.__add__, [*partial_sums, *(x.element(n).to(wide) for x in bias)])
    own = tuple(axis for axis in axes[1:] if axis.size != 1)
    last = Stage(result.value, own, m * columns + n, total.to(a.dtype), None, source_ops)
    first = stage if as_dot else stage.rewrite(Rewriter(_dot_as_fmas))
    return [new.rewrite(renumbering(new.loops)) for new in (first, last)]


def _is_thin(rows: Int, weight_rows: Int, a: View) -> bool:
    """Whether to generate a matmul whose weight is not packed. A `dot` has few split-K parts."""
    # Rows that change, as a prompt's do, would soon be too many, and a whole model compile again.
    if is_general(rows) or not favours(a.shape[1] * weight_rows, MAX_DENSE_ELEMENTS):
        return False
    is_wide = favours(a.shape[1], MAX_DEPTH + DEPTH_PER_ROW * weight_rows)
    return rows == 1 or (a.dtype.is_half and decide(rows, MAX_DENSE_ROWS) and is_wide)


def _inline_unpacking(element: Node, graph: Graph) -> tuple[Node, frozenset[int]]:
    """A weight's element as a formula of what is in memory, and the source ops of that formula.

    The set of ops is empty unless the formula is small, and reads at most two thirds of the bytes.
    """
    overwritten = {stage.base for stage in graph.stages} | graph.updated_by_calls
    stored = overwritten.union(graph.outputs.values())
    formulas = {
        stage.value: stage
        for stage in graph.stages
        if not (stage.base or stage.reductions or stage.value in stored)
    }
    source_ops: set[int] = set()

    def rule(node: Node) -> Node | None:
        stage = formulas.get(node.detail.value) if node.op == "load" else None
        if stage is None or (new := recompute(stage, node)) is None:
            return fold(node)
        source_ops.update(stage.source_ops)
        return Rewriter(rule).node(new) if len(source_ops) < MAX_NODES else None

    weight = Rewriter(rule).node(element)
    whole = Stage(element.detail.value, tuple(element.axes), 0, weight)
    read = {node.detail.value for node in whole.loads}
    # Less than a bit for each element means no packed weight, but a formula like an outer product.
    nbytes = loaded_bytes(whole.loads)
    packed = elements(whole.axes) <= 8 * nbytes and 3 * nbytes <= 2 * loaded_bytes([element])
    pays = packed and len(whole.nodes) <= MAX_NODES and read.isdisjoint(overwritten)
    return weight, frozenset(source_ops if pays else ())


def _fills_vectors(stage: Stage, target: Target) -> bool:
    """Whether the depth is a whole number of the target's vectors, and each load runs along it."""
    if not target.vector_lanes or stage.expr.dtype is not FLOAT32:
        return False
    spans = lanes_by_axis(stage.expr.detail.axes, target.vector_lanes) or {}

    def is_one_run(node: Node) -> bool:
        access = load_of(node)
        reach = sum((count - 1) * access.strides.get(axis, 0) for axis, count in spans.items())
        return not node.detail.mask and reach < access.itemsize * math.prod(spans.values())

    return bool(spans) and all(map(is_one_run, stage.loads))


def _unroll_packed_words(stage: Stage, min_bytes: int) -> Stage:
    """Unroll the positions within a packed word, and then enough words to load `min_bytes`."""
    packed = max(map(load_of, matrices.loads_of(stage, 0)), key=lambda access: access.nbytes)
    within = [axis for axis in stage.expr.detail.axes if axis not in packed.strides]
    if any(not isinstance(axis.size, int) for axis in within) or elements(within) > MAX_NEIGHBOURS:
        return stage
    count = min(min_bytes // packed.itemsize, MAX_NEIGHBOURS // elements(within))
    inner = packed.inner
    runs = count > 1 and inner in stage.expr.detail.axes
    if runs and inner and (outer := quotient(inner.size, count)):
        if outer != 1:
            rewriter, _, inner = splitting(inner, outer, count)
            stage = stage.rewrite(rewriter)
        within.insert(0, inner)
    return reduce(_unroll_into_dot, reversed(within), stage)


def _unroll_into_dot(stage: Stage, axis: Var) -> Stage:
    """Unroll a reduced axis, so that the `dot` has a pair of factors for each position on it."""
    (dot,) = stage.expr.args
    points = [Rewriter(fold, {axis: at}) for at in range(hint(axis.size))]
    factors = tuple(at.node(factor) for side in sides(dot) for at in points for factor in side)
    rest = Reduction("add", tuple(other for other in stage.expr.detail.axes if other != axis))
    return replace(stage, expr=Node("reduce", dot.dtype, (Node("dot", dot.dtype, factors),), rest))


def _dot_as_fmas(node: Node) -> Node | None:
    if node.op != "dot":
        return None
    total = const(0, node.dtype)
    for weight, other in zip(*sides(node), strict=True):
        total = apply("fma", weight.to(node.dtype), other.to(node.dtype), total)
    return total
