"""Compiling in the background, and contexts in tasks, generators, threads and streams."""

import asyncio
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion import compiler
from ruda_fusion.engine.memory import has_memory, storage_of
from ruda_fusion.modes import background
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.usefixtures("fresh_plans")


def test_no_call_waits_for_the_compiler(backend, device, monkeypatch):
    def held_back(*arguments):
        assert go.wait(60)
        return optimise(*arguments)

    def request():
        return check_against_eager(
            lambda: (x * 2 + 1).cumsum(0), backend, background=True, fuses=False
        )

    go, optimise, interval = threading.Event(), compiler.optimise, sys.getswitchinterval()
    monkeypatch.setattr(compiler, "optimise", held_back)
    x = torch.arange(40.0, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        early = [request(), request()]
        go.set()
        background.worker().jobs.join()
        request()
        late = request()
    assert [stats.eager_reasons["mul", background.WAITING] for stats in early] == [1, 1]
    assert (late.fused_ops, late.eager_ops, sys.getswitchinterval()) == (3, 0, interval)


def test_a_failure_in_the_background_only_warns(monkeypatch):
    monkeypatch.setattr(compiler, "optimise", lambda *_: 1 / 0)
    monkeypatch.setattr("ruda_fusion.notices._given", set())
    x = torch.ones(4)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        for _ in range(3):
            stats = check_against_eager(lambda: x + 1, "numpy", background=True, fuses=False)
            background.worker().jobs.join()
    assert stats.eager_reasons == {("add", "compiling failed"): 1}


FORK_WHILE_COMPILING = """
    import os, sys, time, torch, ruda_fusion as rf
    from ruda_fusion.modes import background
    from ruda_fusion import compiler

    optimise, x = compiler.optimise, torch.ones(4)
    compiler.optimise = lambda *arguments: (time.sleep(0.1), optimise(*arguments))[1]
    context = rf.fuse(backend="numpy", background=True)
    for fn in (x.neg, x.abs, x.square):
        context(fn)()
    if os.fork():
        os.wait()
        context(x.exp)()
    else:
        for _ in range(3):
            y = context(x.square)()
            background.worker().jobs.join()
        print(y.tolist(), context.stats.kernels > 0)
"""


@pytest.mark.exhaustive
def test_a_fork_or_an_exit_may_come_while_it_compiles(python):
    assert python(FORK_WHILE_COMPILING, RUDA_FUSION_CACHE_SIZE=0) == "[1.0, 1.0, 1.0, 1.0] True"


def ops_run_at_once(device):
    return has_memory(storage_of(torch.ones(4, device=device) + 1))


def test_tasks_keep_their_order_on_shared_memory(backend, device):
    async def task(x, factor, context, seen):
        with context:
            for _ in range(factor):
                seen.append(x.mul_(factor).add_(1) + 0)
                await asyncio.sleep(0)

    async def program(contexts):
        x, seen = torch.ones(4, device=device), []
        await asyncio.gather(*(task(x, 2 + at, c, seen) for at, c in enumerate(contexts)))
        return x, seen

    contexts = [rf.fuse(backend=backend), rf.fuse(enabled=False), rf.fuse(backend=backend)]
    compare(asyncio.run(program(contexts)), asyncio.run(program([rf.fuse(enabled=False)] * 3)), 0)
    assert contexts[2].stats.fused_ops >= 12 and ops_run_at_once(device)


def test_generators_may_leave_their_contexts_in_any_order(backend, device):
    def steps(x, factor, context):
        with context:
            while True:
                yield x.mul_(factor) + 1

    def program(**options):
        x, context = torch.ones(4, device=device), rf.fuse(**options)
        first, second = steps(x, 2, context), steps(x, -3, rf.fuse(**options))
        seen = [next(first), next(second), x.sub_(1) * 1, next(first)]
        first.close()
        seen.append(next(second))
        second.close()
        return (x, seen), context.stats.fused_ops

    (got, fused), (want, _) = program(backend=backend), program(enabled=False)
    compare(got, want, 0)
    assert fused == 8 and ops_run_at_once(device)


def test_threads_that_take_turns_keep_their_order(backend, device):
    def take_turns(x, mine, context):
        with context:
            for _ in range(4):
                assert turns[mine].acquire(timeout=60)
                x.mul_(2 + mine).add_(1)
                turns[1 - mine].release()

    turns = threading.Semaphore(1), threading.Semaphore(0)
    x, want, context = torch.ones(4, device=device), 1, rf.fuse(backend=backend)
    threads = [threading.Thread(target=take_turns, args=(x, at, context)) for at in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    for factor in (2, 3) * 4:
        want = want * factor + 1
    assert (x.tolist(), context.stats.fused_ops) == ([want] * 4, 16)


@pytest.mark.gpu
def test_streams_keep_their_order():
    def fn():
        x, streams = torch.ones(2**22, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
        last = torch.cuda.current_stream()
        for turn in range(9):
            streams[turn % 3].wait_stream(last)
            with torch.cuda.stream(last := streams[turn % 3]), rf.fuse(enabled=fusing):
                x.mul_(turn + 2).sub_(turn)
        torch.cuda.current_stream().wait_stream(last)
        return x

    fusing = False
    want, fusing = fn(), True
    with rf.fuse() as context:
        got = fn()
    compare(got, want, 0)
    assert context.stats.fused_ops >= 18


def test_a_generator_may_leave_its_context_on_another_thread():
    context = rf.fuse(backend="llvm", numerics="fast")

    def stream():
        with context:
            yield torch.ones(8) * 2

    def unrelated():
        return ((torch.full((8,), 256.0, dtype=torch.bfloat16) + 1) - 256)[0].item()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        steps = stream()
        kept = first.submit(next, steps).result()
        second.submit(next, steps, None).result()
        assert first.submit(unrelated).result() == unrelated()
    assert (kept[0].item(), context.stats.fused_ops) == (2, 2)
