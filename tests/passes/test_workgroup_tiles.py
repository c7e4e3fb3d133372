"""The tiles of a target that moves only words, after `pack_narrow_accesses`."""

from dataclasses import replace

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32
from ruda_fusion.ir.printer import show
from ruda_fusion.passes import choose_tiles, order_loops, pack_narrow_accesses
from tests.passes.graphs import GPU, GraphBuilder

WORDS = replace(GPU, moves_words=True)


def tiled(graph):
    """The kernel, and the line of its tile."""
    for run_pass in order_loops, pack_narrow_accesses, choose_tiles:
        graph = run_pass(graph, WORDS)
    return graph.kernels[0], show(graph).splitlines()[1]


def transposed(rows, columns):
    g = GraphBuilder()
    x = g.input("x", [columns, rows], BFLOAT16)
    return tiled(g.kernels(g.compute("y", [rows, columns], lambda i, j: x[j, i])))


def test_a_point_of_a_transpose_is_a_block_of_vectors():
    kernel, tile = transposed(4096, 2048)
    assert tile == "kernel grid i0 < 512 by 16; grid i1 < 256 by 16; 1 per thread:"
    assert not kernel.is_staged


def test_an_odd_transpose_is_staged_with_its_threads_along_the_load():
    kernel, tile = transposed(4095, 2047)
    assert tile == "kernel grid i1 < 2047 by 64; grid i0 < 4095 by 32; 8 per thread:"
    assert kernel.is_staged


def test_few_rows_get_larger_teams_than_many():
    def row_sums(rows):
        g = GraphBuilder()
        x = g.input("x", [rows, 1024], FLOAT32)
        return tiled(g.kernels(g.reduce("y", [rows], [1024], lambda i, k: x[i, k])))[1]

    assert row_sums(2**16) == "kernel grid i0 < 65536 by 8; loop i1 < 256 by 256; 8 per thread:"
    assert row_sums(64) == "kernel grid i0 < 64 by 1; loop i1 < 256 by 256; 1 per thread:"
