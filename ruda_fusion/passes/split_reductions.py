"""Split a reduction in two stages where one would leave the machine idle, or overflow a tile.

    before:  y = sum(x[k] for k < 2**20)
    after:   part[c] = sum(x[4096*c + k] for k < 4096);  y = sum(part[c] for c < 256)

This serves few outputs from much data. The chunks are fixed when the kernel is compiled, so every
run adds in the same order.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage, extent, make_axes, renumbering, splitting
from ruda_fusion.ir.node import Node, Reduction, Value, identity, load
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.ir.target import VECTOR_BYTES, Target
from ruda_fusion.passes.analysis.cost import operations
from ruda_fusion.passes.analysis.memory import column_axis, largest_load, most_tiles
from ruda_fusion.symbolic import (
    Int,
    Var,
    decide,
    elements,
    even_chunk,
    favours,
    flatten,
    floordiv,
    hint,
    power_below,
    quotient,
)

# The cost of one element of an unsplit reduction. A reduction that costs less than a launch in all
# is done before a second kernel could start.
COST_OF_A_SERIAL_ELEMENT = 256
# If its formula is long, each operation costs this much, since a lone tile has one multiprocessor.
COST_OF_A_SERIAL_OPERATION = 32


def split_reductions(graph: Graph, target: Target) -> Graph:
    return graph.with_stages(new for stage in graph.stages for new in _split(stage, target))


def _split(stage: Stage, target: Target) -> list[Stage]:
    is_plain = len(stage.reductions) == 1 and not (stage.has_dots or stage.is_filter)
    if stage.expr.op != "reduce" or not is_plain:
        return [stage]
    largest = largest_load(stage)
    columns = largest is not None and column_axis(largest, stage.axes) is not None
    chunk = _chunk_length(stage, columns, target)
    if chunk is None:
        return [stage]
    strides = largest.strides if largest else {}
    inner_first = sorted(stage.expr.detail.axes, key=lambda axis: strides.get(axis, 0))
    return _in_two_stages(stage, inner_first, chunk, columns)


def _chunk_length(stage: Stage, columns: bool, target: Target) -> int | None:
    """The elements that the first stage reduces at a time, or None if one stage is better."""
    outputs, length = extent(stage.axes), extent(stage.expr.detail.axes)
    # The outputs that one tile works on side by side.
    lanes = min(512, target.stream_tile // 2) if columns else 1
    if not target.loops:
        longest = max(2, target.longest_row // min(lanes, hint(outputs)))
        return None if decide(length, 2 * longest) else power_below(longest)
    shortest = max(2, target.stream_tile // 16 if columns else target.longest_row // 4)
    work = COST_OF_A_SERIAL_OPERATION * sum(map(operations, stage.nodes)) // most_tiles(stage)
    cost = max(COST_OF_A_SERIAL_ELEMENT, work if target.is_gpu else 0)
    if (
        favours(outputs * length, int(target.launch_cost) // cost)
        or favours(length, 4 * shortest)
        or favours(max(2, target.parallel_tiles * lanes // (8 if columns else 2)), outputs)
    ):
        return None
    chunks = max(2, 4 * target.parallel_tiles * lanes // max(hint(outputs), lanes))
    return max(shortest, power_below(hint(length) // chunks))


def _in_two_stages(stage: Stage, inner_first: list[Var], chunk: int, columns: bool) -> list[Stage]:
    """The stage that reduces each chunk, and the stage that reduces the partial results."""
    node, combine = stage.expr, stage.expr.detail.combine
    (element,) = node.args
    # The reduced axes that lie within a chunk, and those that run across the chunks.
    within: list[Var] = []
    across = list(inner_first)
    while len(across) > 1 and elements([*within, across[0]]) <= chunk:
        within.append(across.pop(0))
    step = chunk // elements(within)
    even = even_chunk(across[0].size, step, 1 if columns or within else VECTOR_BYTES)
    step = even if even and (within or even > 1) else step
    if step > 1:
        size = across[0].size
        count = quotient(size, step)
        rewriter, high, low = splitting(across[0], count or floordiv(size + step - 1, step), step)
        element = rewriter.node(element)
        if count is None:
            # The last chunk is short, and is padded with the identity.
            before_end = size - 1 - high.expr * step - low.expr
            element = choose([before_end], element, identity(combine, node.dtype))
        within.append(low)
        across[0] = high
    across.reverse()

    # Partial results lie as their source did, so that the second stage reads them in order too.
    outputs, chunks = extent(stage.axes), extent(across)
    value = Value(f"{stage.value}.part", stage.value.nbytes * chunks)

    def place(part: Int) -> Int:
        return part * outputs + stage.at if columns else stage.at * chunks + part

    at = place(flatten([axis.expr for axis in across], [axis.size for axis in across]))
    partial = Node("reduce", node.dtype, (element,), Reduction(combine, tuple(within[::-1])))
    first = Stage(value, (*stage.axes, *across), at, partial, None, stage.source_ops)
    last = make_axes([chunks] * (len(stage.loops) + 1))[-1]
    parts = load(value, node.dtype, place(last.expr))
    second = replace(stage, expr=Node("reduce", node.dtype, (parts,), Reduction(combine, (last,))))
    return [new.rewrite(renumbering(new.loops)) for new in (first, second)]
