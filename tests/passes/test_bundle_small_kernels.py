"""The pass `bundle_small_kernels` alone, on printed IR."""

from ruda_fusion.passes import bundle_small_kernels
from tests.passes.graphs import CPU, GPU, MANY, GraphBuilder, check, check_unchanged


def independent_kernels(length):
    g = GraphBuilder()
    a, b = g.input("a", [5]), g.input("b", [length])
    return g.kernels(
        g.compute("x", [5], lambda i: -a[i]), g.compute("y", [length], lambda i: -b[i])
    )


def test_independent_small_kernels_share_a_launch():
    check(
        bundle_small_kernels,
        independent_kernels(7),
        GPU,
        """\
inputs a, b
kernel i0 < 5:
    t0: float32 = a[i0]
    t1: float32 = neg(t0)
    x[i0] = t1
kernel i0 < 7:
    t0: float32 = b[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs x, y
--- after ---
inputs a, b
in one launch:
  kernel i0 < 5:
      t0: float32 = a[i0]
      t1: float32 = neg(t0)
      x[i0] = t1
  kernel i0 < 7:
      t0: float32 = b[i0]
      t1: float32 = neg(t0)
      y[i0] = t1
outputs x, y
""",
    )


def test_a_large_kernel_keeps_its_own_launch():
    check_unchanged(bundle_small_kernels, independent_kernels(10 * MANY), GPU)


def test_only_a_gpu_shares_launches():
    check_unchanged(bundle_small_kernels, independent_kernels(7), CPU)


def test_a_reader_does_not_share_a_launch_with_its_writer():
    g = GraphBuilder()
    a = g.input("a", [5])
    x = g.compute("x", [5], lambda i: -a[i])
    check_unchanged(bundle_small_kernels, g.kernels(g.compute("y", [5], lambda i: x[4 - i])), GPU)


def test_a_writer_does_not_share_a_launch_with_an_earlier_reader():
    g = GraphBuilder()
    a = g.input("a", [5])
    x = g.compute("x", [5], lambda i: a[4 - i])
    check_unchanged(
        bundle_small_kernels, g.kernels(x, g.update("new_a", a, [5], lambda i: -a[i])), GPU
    )


def test_a_kernel_does_not_move_past_a_library_call():
    g = GraphBuilder()
    a = g.input("a", [5])
    x = g.compute("x", [5], lambda i: -a[i])
    ordered = g.call("ordered", [5], "sort", a)
    check_unchanged(
        bundle_small_kernels, g.kernels(x, g.compute("y", [5], lambda i: -ordered[i])), GPU
    )
