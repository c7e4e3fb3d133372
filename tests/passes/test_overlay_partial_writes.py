"""The pass `overlay_partial_writes` alone, on printed IR."""

from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.passes import overlay_partial_writes
from ruda_fusion.symbolic import Lookup
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def test_a_write_into_part_of_a_new_tensor_becomes_a_selection():
    g = GraphBuilder()
    u = g.input("u", [8])
    clone = g.compute("clone", [8], lambda i: u[i])
    out = g.update("out", clone, [6], lambda i: -u[i], at=lambda i: i + 1)
    check(
        overlay_partial_writes,
        g.stages(out),
        GPU,
        """\
inputs u
for i0 < 8:
    t0: float32 = u[i0]
    clone[i0] = t0
for i0 < 6:
    t0: float32 = u[i0]
    t1: float32 = neg(t0)
    out[i0 + 1] = t1  (in place of clone)
outputs out
--- after ---
inputs u
for i0 < 8:
    t0: float32 = u[i0]
    clone[i0] = t0
for i0 < 8:
    t0: bool = -i0 + 6 >= 0 and i0 - 1 >= 0
    t1: float32 = u[i0 - 1] if -i0 + 6 >= 0 and i0 - 1 >= 0
    t2: float32 = neg(t1)
    t3: float32 = clone[i0]
    t4: float32 = where(t0, t2, t3)
    out[i0] = t4
outputs out
""",
    )


def test_a_write_into_an_input_stays_in_place():
    g = GraphBuilder()
    u, v = g.input("u", [8]), g.input("v", [6])
    out = g.update("out", u, [6], lambda i: v[i], at=lambda i: i + 1)
    check_unchanged(overlay_partial_writes, g.stages(out), GPU)


def test_a_scatter_stays_in_place():
    g = GraphBuilder()
    u, positions = g.input("u", [8]), g.input("positions", [3], INT64)
    clone = g.compute("clone", [8], lambda i: u[i])
    out = g.update("out", clone, [3], lambda i: u[i], at=lambda i: Lookup(positions[i], 8).expr)
    check_unchanged(overlay_partial_writes, g.stages(out), GPU)


def test_a_small_write_into_a_huge_tensor_stays_in_place():
    g = GraphBuilder()
    u = g.input("u", [100 * MANY])
    clone = g.compute("clone", [100 * MANY], lambda i: u[i])
    out = g.update("out", clone, [6], lambda i: -u[i])
    check_unchanged(overlay_partial_writes, g.stages(out), GPU)
