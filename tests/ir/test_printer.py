"""The printer shows what the tests of passes would not reach: lookups, checks and updates."""

from dataclasses import replace

from expecttest import assert_expected_inline

from ruda_fusion.ir.dtypes import FLOAT32, INT64
from ruda_fusion.ir.node import Node, Parameter, Value, check
from ruda_fusion.ir.printer import show
from ruda_fusion.symbolic import Lookup
from tests.passes.graphs import GraphBuilder


def test_a_lookup_is_shown_by_the_name_of_its_node():
    g = GraphBuilder()
    table, rows = g.input("table", [50]), g.input("rows", [8], INT64)
    y = g.compute("y", [8], lambda i: table[Lookup(check(rows[i], 50, [i - 1]), 50).expr])
    assert_expected_inline(
        show(g.stages(y)),
        """\
inputs table, rows
for i0 < 8:
    t0: int64 = rows[i0]
    t1: int64 = check(t0 < 50) if i0 - 1 >= 0
    t2: float32 = table[t1]
    y[i0] = t2
outputs y""",
    )


def test_scalars_and_their_reciprocals():
    g = GraphBuilder()
    plain, inverted = (Node("scalar", FLOAT32, (), Parameter(0, form)) for form in (0, 1))
    assert_expected_inline(
        show(g.stages(g.compute("y", [], lambda: plain + inverted))),
        """\
inputs
for one element:
    t0: float32 = scalars[0]
    t1: float32 = 1 / scalars[0]
    t2: float32 = add(t0, t1)
    y[0] = t2
outputs y""",
    )


def test_a_call_names_the_operand_that_it_overwrites():
    g = GraphBuilder()
    x = g.input("x", [8])
    graph = g.stages(g.call("y", [8], "update", x))
    call = replace(graph.calls[0], updates={Value("new_x", 32): x.value})
    assert_expected_inline(
        show(replace(graph, calls=[call])),
        """\
inputs x
y, new_x = update(x[8] by [1])  (in place of x)
outputs y""",
    )
