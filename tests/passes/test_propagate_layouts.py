"""The pass `propagate_layouts` alone, on printed IR."""

from ruda_fusion.passes import propagate_layouts
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_the_producer_writes_the_layout_that_the_library_reads():
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    y = g.compute("y", [3, 5], lambda c, p: -x[c, p])
    channels_last = g.compute("channels_last", [5, 3], lambda p, c: y[c, p])
    check(
        propagate_layouts,
        g.stages(g.call("z", [5, 3], "conv", channels_last)),
        GPU,
        """\
inputs x
for i0 < 3, i1 < 5:
    t0: float32 = x[5*i0 + i1]
    t1: float32 = neg(t0)
    y[5*i0 + i1] = t1
for i0 < 5, i1 < 3:
    t0: float32 = y[i0 + 5*i1]
    channels_last[3*i0 + i1] = t0
z = conv(channels_last[5, 3] by [3, 1])
outputs z
--- after ---
inputs x
for i0 < 5, i1 < 3:
    t0: float32 = x[i0 + 5*i1]
    t1: float32 = neg(t0)
    channels_last[3*i0 + i1] = t1
for i0 < 3, i1 < 5:
    t0: float32 = channels_last[i0 + 3*i1]
    y[5*i0 + i1] = t0
z = conv(channels_last[5, 3] by [3, 1])
outputs z
""",
    )


def test_an_output_keeps_its_own_layout():
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    y = g.compute("y", [3, 5], lambda c, p: -x[c, p])
    channels_last = g.compute("channels_last", [5, 3], lambda p, c: y[c, p])
    check_unchanged(propagate_layouts, g.stages(y, g.call("z", [5, 3], "conv", channels_last)), GPU)


def test_a_copy_of_only_a_part_cannot_stand_for_the_value():
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    y = g.compute("y", [3, 5], lambda c, p: -x[c, p])
    cropped = g.compute("cropped", [4, 3], lambda p, c: y[c, p])
    check_unchanged(propagate_layouts, g.stages(g.call("z", [4, 3], "conv", cropped)), GPU)
