"""The pass `remove_self_copies` alone, on printed IR."""

from ruda_fusion.passes import remove_self_copies
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_a_copy_onto_itself_is_removed():
    g = GraphBuilder()
    x = g.input("x", [8])
    added = g.update("added", x, [4], lambda i: x[i] + 1)
    copied = g.update("copied", added, [4], lambda i: added[i])
    y = g.compute("y", [8], lambda i: -copied[i])
    check(
        remove_self_copies,
        g.stages(copied, y),
        GPU,
        """\
inputs x
for i0 < 4:
    t0: float32 = x[i0]
    t1: float32 = add(t0, 1.0)
    added[i0] = t1  (in place of x)
for i0 < 4:
    t0: float32 = added[i0]
    copied[i0] = t0  (in place of added)
for i0 < 8:
    t0: float32 = copied[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs copied, y
--- after ---
inputs x
for i0 < 4:
    t0: float32 = x[i0]
    t1: float32 = add(t0, 1.0)
    added[i0] = t1  (in place of x)
for i0 < 8:
    t0: float32 = added[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs added, y
""",
    )


def test_a_copy_to_other_elements_stays():
    g = GraphBuilder()
    x = g.input("x", [8])
    shifted = g.update("shifted", x, [4], lambda i: x[i + 4])
    check_unchanged(remove_self_copies, g.stages(shifted), GPU)


def test_a_copy_from_another_tensor_stays():
    g = GraphBuilder()
    x, y = g.input("x", [8]), g.input("y", [8])
    copied = g.update("copied", x, [8], lambda i: y[i])
    check_unchanged(remove_self_copies, g.stages(copied), GPU)
