"""Matmuls whose operands are padded, and the kernels around them."""

import itertools

import pytest
import torch

import ruda_fusion
from ruda_fusion.lowering.ops import libraries
from tests.compare import check_against_eager, compare
from tests.lowering.libraries import everywhere


def transposed(t):
    return t.mT.contiguous().mT


@everywhere
@pytest.mark.parametrize("sizes", [(16, 24, 35), (16, 21, 32), (19, 24, 32), (7, 10, 13)], ids=str)
def test_a_product_of_any_layout_equals_eagers(backend, whole, sizes):
    m, k, n = sizes
    for left, right in itertools.product([torch.clone, transposed], repeat=2):
        a, b, bias = left(whole(m, k)), right(whole(k, n)), whole(n)
        stats = check_against_eager(
            lambda a=a, b=b, bias=bias: [a @ b + 0, torch.addmm(bias, a + 1, b) + 0],
            backend,
            tolerance=0,
        )
        assert (stats.library_ops, stats.eager_ops) == (2, 0)


def test_the_library_gets_aligned_rows_and_no_copy_is_left(backend, whole, seen, document):
    x, weight = whole(2, 16, 21), whole(2, 21, 35)
    with ruda_fusion.fuse(backend=backend) as fused:
        got = ((x + 1) @ (weight * 2)).float().sum(-1)
    compare(got, ((x + 1) @ (weight * 2)).float().sum(-1), 0)
    assert seen == [[[16 * 24, 24, 1], [24 * 40, 40, 1]]]
    steps = [step["name"] for step in document(fused)["steps"]]
    assert steps[-2:] == ["bmm", "fused_bmm_to_copy_sum"]
    assert all("add" in name or "mul" in name for name in steps[:-2])


@everywhere
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_a_large_padded_result_is_never_held_twice(backend, whole, layout, monkeypatch, document):
    monkeypatch.setattr(libraries, "MIN_SLABBED_BYTES", 0)
    monkeypatch.setattr(libraries, "SLABS", 4)
    b, bias = whole(24, 35), whole(35)
    for rows in (1025, 2001, 2050, 3071):
        a = layout(whole(rows, 24))
        with ruda_fusion.fuse(backend=backend) as fused:
            got = torch.addmm(bias, a, b)
            top = got.amax(1)
        compare((got, top), (want := torch.addmm(bias, a, b), want.amax(1)), 0)
    kinds = "".join(step["kind"][0] for step in document(fused)["steps"])
    assert "lklklklk" in kinds


def test_one_matrix_for_a_whole_batch_is_padded_once(backend, whole, seen):
    weight, x = whole(16, 21), whole(3, 21, 8)
    for batch in (x, x[:2]):
        check_against_eager(
            lambda b=batch: torch.bmm(weight.expand(len(b), -1, -1), b) + 0, backend, tolerance=0
        )
    assert [left for left, _ in seen] == [[0, 24, 1]] * 2


def test_an_aligned_product_runs_at_once(backend, whole, seen):
    a, b = whole(16, 24), whole(24, 32)
    assert check_against_eager(lambda: (a + 1) @ b + 0, backend, tolerance=0).library_ops == 1
    assert not seen


def test_padding_spreads_no_infinity(backend, whole):
    a, b = whole(9, 13), whole(13, 11)
    a[2, -1] = b[0, 3] = torch.inf
    check_against_eager(lambda: a @ b + 0, backend, tolerance=0)


def test_new_sizes_reuse_the_plan(backend, whole):
    compiled = []
    for rows in (16, 48, 80, 112, 144):
        a, b = whole(rows, 24), whole(24, 35)
        stats = check_against_eager(lambda a=a, b=b: (a @ b).relu() + 0, backend, tolerance=0)
        compiled.append(stats.compiled)
    assert compiled[-2:] == [0, 0]
