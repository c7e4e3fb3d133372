"""Graph in, graph out, one pass a file. The helpers that they share are in `analysis`."""

import logging
from collections.abc import Callable

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.printer import show
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.approximating import approximate
from ruda_fusion.passes.bundling import bundle_small_kernels
from ruda_fusion.passes.constants import fold_constants
from ruda_fusion.passes.conversions import convert_by_bits
from ruda_fusion.passes.copies import remove_self_copies
from ruda_fusion.passes.cse import share_common_stages
from ruda_fusion.passes.dead_code import remove_dead_code
from ruda_fusion.passes.grouping import group_into_kernels
from ruda_fusion.passes.indices import simplify_indices
from ruda_fusion.passes.inlining import inline_producers
from ruda_fusion.passes.loops import order_loops
from ruda_fusion.passes.masks import loosen_masks
from ruda_fusion.passes.matmuls import generate_matmuls
from ruda_fusion.passes.narrowing import narrow_arithmetic
from ruda_fusion.passes.one_hot import sum_one_hot_rows
from ruda_fusion.passes.overlay import overlay_partial_writes
from ruda_fusion.passes.packing import pack_narrow_accesses
from ruda_fusion.passes.pairing import unpack_in_pairs
from ruda_fusion.passes.propagate_layouts import read_library_layouts
from ruda_fusion.passes.scalarize_tiny_axes import split_into_components
from ruda_fusion.passes.split_cat import cut_at_seams
from ruda_fusion.passes.splitting import split_reductions
from ruda_fusion.passes.tiles import choose_tiles
from ruda_fusion.passes.unrolling import unroll_tiny_axes
from ruda_fusion.passes.widening import widen_intermediates

PIPELINE: tuple[Callable[[Graph, Target], Graph], ...] = (
    remove_self_copies,
    remove_dead_code,
    generate_matmuls,
    remove_dead_code,
    share_common_stages,
    overlay_partial_writes,
    read_library_layouts,
    widen_intermediates,
    split_into_components,
    remove_dead_code,
    inline_producers,
    fold_constants,
    sum_one_hot_rows,
    remove_dead_code,
    approximate,
    simplify_indices,
    split_reductions,
    group_into_kernels,
    unroll_tiny_axes,
    fold_constants,
    narrow_arithmetic,
    order_loops,
    loosen_masks,
    pack_narrow_accesses,
    unpack_in_pairs,
    convert_by_bits,
    choose_tiles,
    cut_at_seams,
    bundle_small_kernels,
)

_log = logging.getLogger(__name__)


def optimise(graph: Graph, target: Target) -> Graph:
    """At the DEBUG level, logs the graph as each pass leaves it."""
    _print("lowering", graph)
    for step in PIPELINE:
        graph = step(graph, target)
        _print(step.__name__, graph)
    written = {stage.value for kernel in graph.kernels for stage in kernel.stages}
    written.update(value for call in graph.calls for value in call.written)
    assert written.union(graph.inputs.values()).issuperset(graph.outputs.values()), "a lost output"
    return graph


def _print(after: str, graph: Graph) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("after %s:\n%s", after, show(graph))
