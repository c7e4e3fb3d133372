"""Which calls are split, and by how much they advance the generator."""

import pytest
import torch

from ruda_fusion.draws.calls import draw_for, suits_operand
from ruda_fusion.symbolic import Guards
from ruda_fusion.trace.ops import Layout

aten, THREADS = torch.ops.aten, 132 * 2048


def dense(*shape, dtype=torch.float32):
    return Layout(shape, torch.empty(shape, device="meta").stride(), dtype)


@pytest.mark.parametrize(("count", "increment"), [(1, 4), (4 * THREADS, 4), (3_000_001, 12)])
def test_the_increment_is_that_of_an_h200(count, increment):
    assert draw_for(aten.randn.default, {}, dense(count), 0, THREADS).increment == increment


@pytest.mark.parametrize(
    ("func", "named", "layout", "offset"),
    [
        (aten.rand.default, {}, dense(8, dtype=torch.float64), 0),
        (aten.rand.default, {}, dense(0), 0),
        (aten.rand.default, {}, dense(2**29), 0),
        (aten.uniform_.default, {"from": 2, "to": 1}, dense(8), 0),
        (aten.uniform_.default, {"from": 0, "to": 1}, Layout((4, 2), (3, 1), torch.float32), 0),
        (aten.normal_.default, {"mean": 0, "std": float("nan")}, dense(8), 0),
        (aten.normal_.default, {"mean": 0, "std": 1, "generator": torch.Generator()}, dense(8), 0),
        (aten.native_dropout.default, {"p": 1.0}, dense(8), 0),
        (aten.native_dropout.default, {"p": 0.5, "train": False}, dense(8), 0),
        (aten.native_dropout.default, {"p": 0.5}, dense(12, dtype=torch.float16), 0),
        (aten.native_dropout.default, {"p": 0.5}, dense(8), 2),
    ],
)
def test_an_unusual_call_is_not_split(func, named, layout, offset):
    assert draw_for(func, named, layout, offset, THREADS) is None


@pytest.mark.parametrize(("width", "is_split"), [(8, True), (6, False)])
def test_dropout_at_changing_sizes_must_fill_its_vectors_at_all_of_them(width, is_split):
    layout = Layout((Guards().symbol(0, 16, 2), width), (width, 1), torch.float32)
    assert bool(draw_for(aten.native_dropout.default, {"p": 0.5}, layout, 0, THREADS)) == is_split


def test_dropout_takes_rows_or_channels_last():
    draw = draw_for(aten.native_dropout.default, {"p": 0.5}, dense(2, 4, 3, 5), 0, THREADS)
    strides = (60, 15, 5, 1), (60, 1, 20, 4), (60, 15, 1, 3)
    layouts = (Layout((2, 4, 3, 5), own, torch.float32) for own in strides)
    assert [suits_operand(draw, own) for own in layouts] == [True, True, False]
