"""The pass `overwrite_donated_inputs` alone, on printed IR."""

from ruda_fusion.ir.graph import Kernel
from ruda_fusion.passes.donation import overwrite_donated_inputs
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def donate_first_input(graph, target):
    return overwrite_donated_inputs(graph, [0])


def test_a_result_is_written_over_the_input_that_it_reads():
    g = GraphBuilder()
    x = g.input("x", [8])
    check(
        donate_first_input,
        g.kernels(g.compute("y", [8], lambda i: -x[i])),
        GPU,
        """\
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1  (in place of x)
outputs y
""",
    )


def test_only_the_last_reader_overwrites_the_input():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: -x[i])
    z = g.compute("z", [8], lambda i: x[i] * 2)
    check(
        donate_first_input,
        g.kernels(y, z),
        GPU,
        """\
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    z[i0] = t1
outputs y, z
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    z[i0] = t1  (in place of x)
outputs y, z
""",
    )


def test_an_input_that_other_threads_read_is_not_overwritten():
    g = GraphBuilder()
    x = g.input("x", [8])
    check_unchanged(donate_first_input, g.kernels(g.compute("y", [8], lambda i: x[7 - i])), GPU)


def test_an_input_that_a_later_call_reads_is_not_overwritten():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: -x[i])
    check_unchanged(donate_first_input, g.kernels(y, g.call("z", [8], "sort", x)), GPU)


def test_an_input_that_another_part_of_the_launch_reads_is_not_overwritten():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: -x[i])
    z = g.compute("z", [8], lambda i: x[i] * 2)
    graph = g.kernels(y, z)
    check_unchanged(donate_first_input, graph.with_kernels([Kernel.of_parts(graph.kernels)]), GPU)


def test_an_input_of_another_size_is_not_overwritten():
    g = GraphBuilder()
    x = g.input("x", [16])
    check_unchanged(donate_first_input, g.kernels(g.compute("y", [8], lambda i: -x[i])), GPU)


def test_an_input_that_is_not_donatable_is_not_overwritten():
    g = GraphBuilder()
    g.input("donatable", [8])
    x = g.input("x", [8])
    check_unchanged(donate_first_input, g.kernels(g.compute("y", [8], lambda i: -x[i])), GPU)
