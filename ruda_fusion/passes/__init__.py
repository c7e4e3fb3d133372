"""The optimisation pipeline. A pass is a function from a graph and a target to a new graph.

Each pass has a file of its own name, and a test of that name in tests/passes/. The analyses that
passes share are in `analysis`. Sizes may be symbolic. Each question that a pass asks of one, with
`equal`, `at_most` or `decide`, leaves a guard. `hint` leaves none, so only speed may depend on it.
"""

import logging
from collections.abc import Callable

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.printer import show
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.bundle_small_kernels import bundle_small_kernels
from ruda_fusion.passes.convert_by_bits import convert_by_bits
from ruda_fusion.passes.cse import cse
from ruda_fusion.passes.fold_constants import fold_constants
from ruda_fusion.passes.fold_norms_into_matmuls import fold_norms_into_matmuls
from ruda_fusion.passes.fold_one_hot_sums import fold_one_hot_sums
from ruda_fusion.passes.generate_attention import generate_attention
from ruda_fusion.passes.generate_large_matmuls import generate_large_matmuls
from ruda_fusion.passes.generate_matmuls import generate_matmuls
from ruda_fusion.passes.group_into_kernels import group_into_kernels
from ruda_fusion.passes.inline_producers import inline_producers
from ruda_fusion.passes.lay_out_column_sums import lay_out_column_sums
from ruda_fusion.passes.loosen_masks import loosen_masks
from ruda_fusion.passes.narrow_arithmetic import narrow_arithmetic
from ruda_fusion.passes.order_loops import order_loops
from ruda_fusion.passes.overlay_partial_writes import overlay_partial_writes
from ruda_fusion.passes.pack_narrow_accesses import pack_narrow_accesses
from ruda_fusion.passes.propagate_layouts import propagate_layouts
from ruda_fusion.passes.remove_dead_code import remove_dead_code
from ruda_fusion.passes.remove_self_copies import remove_self_copies
from ruda_fusion.passes.scalarize_tiny_axes import scalarize_tiny_axes
from ruda_fusion.passes.simplify_indices import simplify_indices
from ruda_fusion.passes.split_cat import split_cat
from ruda_fusion.passes.split_reductions import split_reductions
from ruda_fusion.passes.sweep_scores import sweep_scores
from ruda_fusion.passes.tiles import choose_tiles
from ruda_fusion.passes.unpack_in_pairs import unpack_in_pairs
from ruda_fusion.passes.unroll_and_jam import unroll_and_jam
from ruda_fusion.passes.unroll_tiny_axes import unroll_tiny_axes
from ruda_fusion.passes.use_fast_math import use_fast_math
from ruda_fusion.passes.widen_intermediates import widen_intermediates

PIPELINE: tuple[Callable[[Graph, Target], Graph], ...] = (
    # Clean up the lowered stages, and bring them into forms that fuse.
    remove_self_copies,
    remove_dead_code,
    generate_matmuls,
    fold_norms_into_matmuls,
    generate_large_matmuls,
    generate_attention,
    sweep_scores,
    remove_dead_code,
    cse,
    overlay_partial_writes,
    propagate_layouts,
    widen_intermediates,
    scalarize_tiny_axes,
    remove_dead_code,
    # Fuse producers into their readers, and simplify what that exposes.
    inline_producers,
    fold_constants,
    fold_one_hot_sums,
    remove_dead_code,
    use_fast_math,
    simplify_indices,
    lay_out_column_sums,
    # Form kernels. The later passes see kernels, not stages.
    split_reductions,
    group_into_kernels,
    # Optimise each kernel's loops, accesses and instructions.
    unroll_and_jam,
    unroll_tiny_axes,
    fold_constants,
    narrow_arithmetic,
    order_loops,
    loosen_masks,
    pack_narrow_accesses,
    unpack_in_pairs,
    convert_by_bits,
    # Schedule: tiles, then launches.
    choose_tiles,
    split_cat,
    bundle_small_kernels,
)

_log = logging.getLogger(__name__)


def optimise(graph: Graph, target: Target) -> Graph:
    """Run the pipeline. At the DEBUG level, log the graph as each pass leaves it."""
    _log_graph("lowering", graph)
    for step in PIPELINE:
        graph = step(graph, target)
        _log_graph(step.__name__, graph)
    assert not _lost_values(graph), "a pass has dropped a value that is still needed"
    return graph


def _lost_values(graph: Graph) -> set[Value]:
    """What is read or returned, but is no input, and is written nowhere."""
    stages = [stage for kernel in graph.kernels for stage in kernel.stages]
    needed = graph.observed.union(node.detail.value for stage in stages for node in stage.loads)
    written = (value for call in graph.calls for value in call.written)
    return needed.difference(graph.inputs.values(), (stage.value for stage in stages), written)


def logs_graphs() -> bool:
    """Whether the user wants to see the graphs. A plan from the disk cache has none."""
    return _log.isEnabledFor(logging.DEBUG)


def _log_graph(after: str, graph: Graph) -> None:
    if logs_graphs():
        _log.debug("after %s:\n%s", after, show(graph))
