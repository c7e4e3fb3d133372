"""What stays small in an endless loop, and what the package does without."""

import weakref

import pytest
import torch

import ruda_fusion
from ruda_fusion.report import history
from tests.compare import check_against_eager, compare


def test_pending_ops_are_bounded(backend, device, set_limit):
    set_limit("FLUSH_WINDOW", 16)
    y = torch.zeros(8, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        for recorded in range(1, 101):
            y = y + 1
            assert recorded - context.stats.fused_ops <= 16
    compare(y, torch.full_like(y, 100))
    assert context.stats.kernels == 7


def test_memory_held_by_pending_ops_is_bounded(backend, device, set_limit):
    set_limit("MIN_ORPHAN_BYTES", 5 * 4096)
    total, batches = torch.zeros(1024, device=device), []
    with ruda_fusion.fuse(backend=backend) as context:
        for _ in range(40):
            batch = torch.randint(7, 8, (1024,), dtype=torch.float32, device=device)
            batches.append(weakref.ref(torch._C.TensorBase.untyped_storage(batch)))
            total = total + batch
            assert sum(storage() is not None for storage in batches) <= 8
    compare(total, torch.full_like(total, 280))
    assert context.stats.kernels <= 10


def test_a_loop_that_replaces_growing_tensors_is_always_cut_alike(backend, device, set_limit):
    set_limit("MIN_ORPHAN_BYTES", 2**19)
    order, cuts = torch.tensor([1, 0], device=device), set()
    for length in (2048, 3000, 4000, 9000):
        cache = [torch.randn(2, length, device=device) for _ in range(32)]
        want = [layer.flip(0) for layer in cache]
        with ruda_fusion.fuse(backend=backend) as context:
            for at in range(len(cache)):
                cache[at] = cache[at].index_select(0, order)
        compare(cache, want)
        context._describe()
        cuts.add(tuple(len(event.trace.entries) for event in context._journal.history.events))
    assert cuts == {(12, 12, 8)}


def test_the_journal_forgets_old_events_and_keeps_counting(monkeypatch, document):
    monkeypatch.setattr(history, "MAX_EVENTS", 10)
    x = torch.eye(2)
    with ruda_fusion.fuse(backend="numpy") as context:
        for _ in range(25):
            x @ x
    dump = document(context)
    assert (len(dump["steps"]), dump["forgotten_events"]) == (10, 15)
    assert context.stats.library_ops == 25


def test_a_context_keeps_no_tensor_alive(backend, device):
    x = torch.ones(8, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        y = (x + 1) @ x * 2
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
    del x, y
    assert [storage() for storage in storages] == [None, None]
    assert context.stats.kernels == 2


def test_importing_the_package_loads_nothing_heavy(python):
    printed = python(
        """
        import sys, ruda_fusion
        heavy = {"torch", "numpy", "networkx", "triton"}
        print(*heavy & set(sys.modules), "fuse" in dir(ruda_fusion))
        """
    )
    assert printed == "True"


def test_it_works_where_triton_is_missing(python):
    printed = python(
        """
        import sys
        sys.modules["triton"] = sys.modules["llvmlite"] = None
        import torch, ruda_fusion
        with ruda_fusion.fuse(backend="numpy") as context:
            y = torch.ones(2) * 2 + 1
        print(y.tolist(), context.stats.kernels, "torch._dynamo" in sys.modules)
        try:
            ruda_fusion.fuse(backend="triton")
        except ValueError as error:
            print(error)
        """
    )
    assert printed.splitlines() == [
        "[3.0, 3.0] 1 False",
        "backend 'triton' does not work here "
        "(Triton is not installed; a CUDA or ROCm build of torch brings it); "
        "use one of: numpy, torch",
    ]


@pytest.mark.exhaustive
def test_a_growing_cache_leaves_no_holes_in_the_heap(python):
    code = """
        import resource, torch, ruda_fusion
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        k, v, q = torch.randn(3, 4, 1, 32)
        with torch.no_grad(), ruda_fusion.fuse(backend="llvm") as context:
            for step in range(1800):
                k, v = torch.cat([k, q * 0.5], 1), torch.cat([v, q + 1], 1)
                q = ((q @ k.transpose(1, 2) * 0.1).softmax(-1) @ v).tanh()
                q[0, 0, 0].item()
                start = peak() if step <= 500 else start
        print(peak() / start, context.stats.kernels)
    """
    growth, kernels = map(float, python(code).split())
    assert growth < 1.1 and kernels > 3000


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
def test_an_append_begins_no_chain(backend):
    def eager_ops(fn):
        return check_against_eager(fn, None, fuses=False, tolerance=0).eager_ops

    new = torch.randn(64, 4, 64)
    # Some of these lengths are inferred by the engine's own program.
    for length in range(56, 72):
        cache = torch.randn(64, length, 64)
        assert eager_ops(lambda cache=cache: torch.cat([cache, new], 1)) == (length >= 64)
    assert eager_ops(lambda: torch.cat([cache, -new], 1)) == 0


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
def test_repeating_long_blocks_begins_no_chain(backend):
    def eager_ops(x, change=lambda x: x):
        def repeated():
            return change(x)[:, None].expand(-1, 4, -1, -1).flatten(0, 1)

        return check_against_eager(repeated, None, fuses=False, tolerance=0).eager_ops

    for length in range(10, 22):
        assert eager_ops(torch.randn(32, length, 64)) == (length >= 16)
    cache = torch.randn(32, 20, 64)
    assert eager_ops(cache, torch.neg) == eager_ops(cache.mT) == 0
