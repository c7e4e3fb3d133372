"""The pass `group_into_kernels` alone, on printed IR."""

import pytest

from ruda_fusion.ir.node import apply
from ruda_fusion.passes import group_into_kernels
from tests.passes.graphs import GPU, GraphBuilder, check


def test_two_outputs_of_one_input_share_a_kernel():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: -x[i])
    b = g.compute("b", [8], lambda i: x[i] * 2)
    check(
        group_into_kernels,
        g.stages(a, b),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    b[i0] = t1
outputs a, b
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
    t3: float32 = mul(t0, 2.0)
    b[i0] = t3
outputs a, b
""",
    )


def test_a_norm_reads_its_input_once_and_stores_no_sum():
    g = GraphBuilder()
    x = g.input("x", [4, 8])
    sums = g.reduce("sums", [4], [8], lambda i, j: x[i, j])
    y = g.compute("y", [4, 8], lambda i, j: x[i, j] / sums[i])
    check(
        group_into_kernels,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 4:
    t0: float32 = x[8*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 8)
    sums[i0] = t1
for i0 < 4, i1 < 8:
    t0: float32 = x[8*i0 + i1]
    t1: float32 = sums[i0]
    t2: float32 = div(t0, t1)
    y[8*i0 + i1] = t2
outputs y
--- after ---
inputs x
kernel i0 < 4, i1 < 8:
    t0: float32 = x[8*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 8)
    t2: float32 = div(t0, t1)
    y[8*i0 + i1] = t2
outputs y
""",
    )


def test_a_reader_of_other_threads_results_gets_its_own_kernel():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: -x[i])
    flipped = g.compute("flipped", [8], lambda i: a[7 - i])
    check(
        group_into_kernels,
        g.stages(flipped),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
for i0 < 8:
    t0: float32 = a[-i0 + 7]
    flipped[i0] = t0
outputs flipped
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
# it follows another kernel, and it needs elements that other threads of that kernel read or write
kernel i0 < 8:
    t0: float32 = a[-i0 + 7]
    flipped[i0] = t0
outputs flipped
""",
    )


def test_a_write_over_what_other_threads_read_gets_its_own_kernel():
    g = GraphBuilder()
    x = g.input("x", [8])
    flipped = g.compute("flipped", [8], lambda i: x[7 - i])
    new_x = g.update("new_x", x, [8], lambda i: -x[i])
    check(
        group_into_kernels,
        g.stages(flipped, new_x),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[-i0 + 7]
    flipped[i0] = t0
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    new_x[i0] = t1  (in place of x)
outputs flipped, new_x
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[-i0 + 7]
    flipped[i0] = t0
# it follows another kernel, and it needs elements that other threads of that kernel read or write
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    new_x[i0] = t1  (in place of x)
outputs flipped, new_x
""",
    )


def test_long_work_does_not_join_a_reduction_of_a_few_columns():
    def kernels(columns):
        g = GraphBuilder()
        x = g.input("x", [4096, columns])
        y = g.compute("y", [4096, columns], lambda i, j: apply("pow", x[i, j], x[i, j]))
        sums = g.reduce("sums", [columns], [4096], lambda j, i: y[i, j])
        return len(group_into_kernels(g.stages(y, sums), GPU).kernels)

    assert (kernels(24), kernels(1024)) == (2, 1)


def test_stages_do_not_merge_around_a_call_that_must_run_between_them():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: -x[i])
    b = g.call("b", [8], "sort", a)
    y = g.compute("y", [8], lambda i: a[i] + b[i])
    check(
        group_into_kernels,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = b[i0]
    t2: float32 = add(t0, t1)
    y[i0] = t2
b = sort(a[8] by [1])
outputs y
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    a[i0] = t1
b = sort(a[8] by [1])
# it follows another kernel, and another kernel must run between them
kernel i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = b[i0]
    t2: float32 = add(t0, t1)
    y[i0] = t2
outputs y
""",
    )


def share_a_kernel(graph, *tensors):
    values = {tensor.value for tensor in tensors}
    kernels = group_into_kernels(graph, GPU).kernels
    return any(values <= {stage.value for stage in kernel.stages} for kernel in kernels)


@pytest.mark.parametrize(("side", "is_shared"), [(64, True), (2048, False)])
def test_a_large_transpose_stays_out_of_a_long_reduction(side, is_shared):
    g = GraphBuilder()
    x = g.input("x", [side, 2 * side])
    total = g.reduce("total", [side], [2 * side], lambda i, j: x[i, j])
    flipped = g.compute("flipped", [2 * side, side], lambda j, i: x[i, j])
    assert share_a_kernel(g.stages(total, flipped), total, flipped) == is_shared


@pytest.mark.parametrize(("rows", "is_shared"), [(4, True), (2**20, False)])
def test_small_work_crosses_a_call_only_if_no_large_work_waits_for_it(rows, is_shared):
    g = GraphBuilder()
    x, scale = g.input("x", [rows, 8]), g.input("scale", [8])
    early = g.compute("early", [8], lambda i: -scale[i])
    scaled = g.compute("scaled", [rows, 8], lambda i, j: x[i, j] * early[j])
    called = g.call("called", [8], "other", scale)
    late = g.compute("late", [8], lambda i: called[i] * scale[i])
    assert share_a_kernel(g.stages(scaled, early, late), early, late) == is_shared
