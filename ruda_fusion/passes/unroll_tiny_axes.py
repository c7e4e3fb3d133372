"""Loop unrolling of tiny axes, such as three channels or the two halves of a `cat`.

    before:  y[j] = a[j] if j < 32 else b[j - 32] for j < 64
    after:   y[j] = a[j];  y[j + 32] = b[j] for j < 32

Each copy has its own branch of a selection, so no selection is left, and the copies share their
loads. On a GPU, a reduced row of 96 is unrolled as three of 32, since one tile of 128 would leave a
quarter of its lanes idle.
"""

from ruda_fusion.ir.graph import Graph, Kernel, extent, splitting
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import MAX_TINY_AXIS, is_negligible
from ruda_fusion.passes.analysis.memory import accesses_of, is_interleaved, seams
from ruda_fusion.symbolic import Var, elements

# The longest axis that is unrolled in a kernel without reductions.
MAX_COPIES = 4
# The nodes that a kernel may have after unrolling.
MAX_NODES = 400
# The elements in the shortest run that is still long enough for vector loads.
MIN_RUN = 16


def unroll_tiny_axes(graph: Graph, target: Target) -> Graph:
    def unroll(kernel: Kernel) -> Kernel:
        if not kernel.can_unroll or kernel.has_filters or is_negligible(kernel.axes, target):
            return kernel
        return _split_odd_row(kernel, target) if kernel.reductions else _unroll(kernel)

    return graph.each_kernel(unroll)


def _split_odd_row(kernel: Kernel, target: Target) -> Kernel:
    """Unroll a reduced row that is three or five times a power of two into that many pieces."""
    row, *others = kernel.reduced
    size = extent(row)
    if others or not target.is_gpu or not isinstance(size, int) or size > target.longest_row:
        return kernel
    if is_interleaved(kernel.stages):
        return kernel
    run = size & -size  # The largest power of two that divides the size.
    pieces = size // run
    if pieces not in (3, 5) or run < 2 * MIN_RUN or len(kernel.nodes) * pieces > MAX_NODES:
        return kernel
    axis = next(axis for axis in row if elements([axis]) % pieces == 0)
    rewriter, piece, _ = splitting(axis, pieces, elements([axis]) // pieces)
    return kernel if axis.size == pieces else kernel.rewrite(rewriter).unrolled(piece)


def _unroll(kernel: Kernel) -> Kernel:
    split = _split_at_seam(kernel)
    axis = _tiny_axis(split)
    if axis is None or not isinstance(axis.size, int) or len(split.nodes) * axis.size > MAX_NODES:
        return kernel
    return _unroll(split.unrolled(axis))


def _split_at_seam(kernel: Kernel) -> Kernel:
    """Split an axis into a few equal pieces, if all of its seams then fall between pieces."""
    for axis, places in seams(kernel).items():
        for pieces in range(2, MAX_COPIES + 1) if isinstance(axis.size, int) else ():
            run, rest = divmod(axis.size, pieces)  # type: ignore[operator]
            if not rest and run >= MIN_RUN and all(seam % run == 0 for seam in places):
                return kernel.rewrite(splitting(axis, pieces, run)[0])
    return kernel


def _tiny_axis(kernel: Kernel) -> Var | None:
    """An axis to unroll: one that a selection goes by, or the inner axis of a large load."""
    accesses = accesses_of(kernel.stages)
    largest = max(access.nbytes for access in accesses)
    interleaved = [t.inner for t in accesses if not t.is_store and 8 * t.nbytes >= largest]
    # Unrolling the inner axis of a store would scatter it.
    stored = {access.inner for access in accesses if access.is_store}
    # A mere copy may have more, as when it makes the taps of a 3 x 3 filter channels-last.
    most = MAX_TINY_AXIS if all(n.op in ("load", "cast") for n in kernel.nodes) else MAX_COPIES
    for axis in (*seams(kernel), *interleaved):
        if axis and axis not in stored and isinstance(axis.size, int) and axis.size <= most:
            return axis
    return None
