"""The engine's own copies for a key-value cache give eager's tensors and errors."""

import random

import pytest
import torch

import ruda_fusion
from tests.compare import compare

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64


def made(chance, shape, dtype):
    """A tensor that is mostly contiguous, and else a slice, a permutation or a broadcast."""
    kind, rank = chance.choice(["plain"] * 3 + ["sliced", "permuted", "broadcast"]), len(shape)
    stored, axis, order = list(shape), chance.randrange(rank), list(range(rank))
    if kind == "permuted":
        chance.shuffle(order)
    stored[axis] = {"sliced": shape[axis] + 2, "broadcast": 1}.get(kind, shape[axis])
    x = torch.randint(-99, 99, [stored[d] for d in order]).clamp_min(0).to(dtype)
    x = x.permute(sorted(range(rank), key=order.__getitem__))
    return x.narrow(axis, 1, shape[axis]) if kind == "sliced" else x.expand(shape)


def test_appends_equal_eager():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.choice([1, 2, 3, 16]) for _ in range(chance.randint(1, 4))]
        axis, dtype = chance.randrange(-len(shape), len(shape)), chance.choice(DTYPES)
        new, shape[axis] = list(shape), chance.choice([64, 700])
        new[axis] = chance.randint(0, 3)
        pieces = [
            made(chance, shape, dtype),
            made(chance, new, chance.choice([dtype, *DTYPES[:1]])),
        ]
        chance.shuffle(pieces)
        with ruda_fusion.fuse():
            got = torch.cat(pieces, axis)
        compare(got, want := torch.cat(pieces, axis), tolerance=0)
        assert got.stride() == want.stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.preserve_format])
def test_repeats_equal_eager(layout):
    chance = random.Random(1)
    for _ in range(100):
        outer = [chance.randint(1, 3) for _ in range(chance.randint(0, 2))]
        x = made(chance, [*outer, 1, chance.choice([1, 9, 70]), 64], chance.choice(DTYPES))
        x = x.expand(*outer, chance.randint(1, 4), -1, -1)
        with ruda_fusion.fuse():
            got = x.clone(memory_format=layout)
        compare(got, want := x.clone(memory_format=layout), tolerance=0)
        assert got.stride() == want.stride()


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize(("length", "by_pytorch"), [(32, False), (2048, True)])
def test_only_a_large_repeat_reaches_pytorchs_kernel(backend, length, by_pytorch):
    x = torch.randn(2, 1, length, 64).expand(-1, 4, -1, -1)
    with ruda_fusion.fuse(), torch.profiler.profile() as profile:
        x.contiguous()
    assert any(event.name == "aten::copy_" for event in profile.events()) == by_pytorch


def test_an_append_keeps_its_history():
    def gradients():
        pieces = [torch.ones(2, n, 64, requires_grad=True) for n in (64, 1)]
        return torch.autograd.grad(torch.cat(pieces, 1).cumsum(1).sum(), pieces)

    with ruda_fusion.fuse():
        got = gradients()
    compare(got, gradients(), tolerance=0)


@pytest.mark.parametrize(("new", "axis"), [((3, 1, 64), 1), ((2, 64), 1), ((2, 1, 64), 3)])
def test_a_bad_append_raises_eagers_error(new, axis):
    pieces = torch.ones(2, 64, 64), torch.ones(new)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        torch.cat(pieces, axis)
    with ruda_fusion.fuse(), pytest.raises(eager.type) as fused:
        torch.cat(pieces, axis)
    assert str(fused.value) == str(eager.value)


def test_bytes_are_copied_only_where_eager_keeps_them():
    raw = torch.arange(2 * 64 * 256).to(torch.uint8).view(2, 1, 64, 256)

    def repeated(dtype):
        return raw.view(dtype).expand(-1, 3, -1, -1).contiguous().view(torch.uint8)

    with ruda_fusion.fuse():
        got = repeated(torch.bool)
        with pytest.raises((NotImplementedError, RuntimeError), match="not implemented"):
            repeated(torch.uint4)
    compare(got, repeated(torch.bool), tolerance=0)
