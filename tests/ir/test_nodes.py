"""What every pass relies on: equal expressions are one object, and any chain can be rewritten."""

import math
import sys

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import make_axes
from ruda_fusion.ir.node import Node, Reduction, Value, const, load
from ruda_fusion.ir.rewrite import Rewriter, masked, walk

X = Value("x", 4 * 64)
ROW, COLUMN = make_axes([8, 8])


def x(at, conditions=()):
    return load(X, FLOAT32, at, conditions)


def test_equal_expressions_are_one_object():
    assert x(ROW.expr) * 2 is x(ROW.expr) * 2


def test_constants_are_told_apart_by_their_text():
    assert const(0.0, FLOAT32) is not const(-0.0, FLOAT32)
    assert const(math.nan, FLOAT32) is const(math.nan, FLOAT32)


def test_a_reduction_does_not_depend_on_the_axis_that_it_reduces():
    element = x(8 * ROW.expr + COLUMN.expr)
    assert Node("reduce", FLOAT32, (element,), Reduction("add", (COLUMN,))).axes == {ROW}
    assert Node("scan", FLOAT32, (element,), Reduction("add", (COLUMN,))).axes == {ROW, COLUMN}


def test_a_walk_gives_each_node_once_after_its_inputs():
    element = x(ROW.expr)
    assert walk([element * -element]) == [element, -element, element * -element]


def test_a_rewriter_substitutes_loop_variables():
    assert Rewriter(axes={ROW: 7 - COLUMN.expr}).node(-x(ROW.expr + 1)) is -x(8 - COLUMN.expr)


def test_a_mask_reaches_the_loads_unless_the_loop_decides_it():
    element = x(ROW.expr)
    assert masked([ROW.expr - 1], -element) is -x(ROW.expr, [ROW.expr - 1])
    assert masked([ROW.expr], element) is element
    assert masked([ROW.expr - 8], element) is const(0, FLOAT32)


def test_a_chain_may_be_longer_than_the_recursion_limit():
    chain = x(ROW.expr)
    for _ in range(2 * sys.getrecursionlimit()):
        chain = -chain
    assert Rewriter(axes={ROW: COLUMN.expr}).node(chain).axes == {COLUMN}
