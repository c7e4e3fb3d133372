"""On a CPU a bad index raises at its own line, and a few good ones are checked without Python."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion as rf
from ruda_fusion.engine import limits
from ruda_fusion.engine.callbacks import CompilerCallbacks
from tests.compare import compare

ROWS = 5
TABLE = torch.arange(ROWS * 3.0).reshape(ROWS, 3)
VIEWS = {
    "dense": lambda t: t,
    "one element": lambda t: t[1, 2, 1],
    "permuted": lambda t: t.permute(2, 0, 1),
    "with gaps": lambda t: t[1:, ::2, 1:],
    "expanded first": lambda t: t[:1].expand(4, 3, 2),
    "expanded last": lambda t: t[..., 1:].expand(2, 3, 4),
    "expanded between": lambda t: t[:, 1:2].expand(2, 4, 2),
}


@pytest.fixture
def asked(monkeypatch):
    """The operands that Python was asked to check."""

    def noting(self, op, check, operand):
        operands.append(operand)
        return original(self, op, check, operand)

    operands, original = [], CompilerCallbacks.passes_check
    monkeypatch.setattr(CompilerCallbacks, "passes_check", noting)
    return operands


def looked_up(indices):
    try:
        return F.embedding(indices, TABLE) * 2
    except IndexError as error:
        return str(error)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_bad_index_is_found_wherever_the_view_has_it(view, dtype, asked):
    for position, bad in itertools.product(range(12), [-1, ROWS]):
        flat = torch.arange(12, dtype=dtype) % ROWS
        flat[position] = bad
        indices = view(flat.reshape(2, 3, 2))
        asked.clear()
        with rf.fuse(backend="numpy") as context:
            got = looked_up(indices)
        compare(got, want := looked_up(indices))
        is_bad = isinstance(want, str)
        assert (len(asked), context.stats.fused_ops) == ((1, 0) if is_bad else (0, 2))


def test_a_pending_index_may_count_from_the_end(asked):
    indices = torch.arange(2 * ROWS).reshape(2, ROWS)
    with rf.fuse(backend="numpy") as context:
        got = TABLE[indices - ROWS]
        assert not asked
        with pytest.raises(IndexError, match="out of bounds"):
            TABLE[indices - ROWS - 1]
    compare(got, TABLE[indices - ROWS])
    assert context.stats.fused_ops == 4


def test_python_checks_many_indices_and_ignored_labels(asked):
    indices = torch.arange(limits.MAX_SCANNED_INDICES + 1) % ROWS
    labels = torch.tensor([0, 2, -100, 1, 1])

    def program():
        return looked_up(indices), F.nll_loss(TABLE, labels)

    with rf.fuse(backend="numpy") as context:
        got = program()
    compare(got, program())
    assert (len(asked), context.stats.eager_ops) == (2, 0)
