"""What can happen beside a flush: a fork, another thread's flush, an import."""

import gc
import sys
import threading

import pytest

from ruda_fusion.engine.imports import ImportWatcher
from ruda_fusion.engine.interrupts import uninterrupted

FLUSH_AT_A_FORK = """
    import gc, os, threading, warnings

    forking, flushing, forked = (threading.Event() for _ in range(3))
    # This runs after the hook that the engine adds.
    os.register_at_fork(before=lambda: (forking.set(), flushing.wait(0.5)))

    import torch, ruda_fusion as rf
    from ruda_fusion import compiler

    warnings.simplefilter("ignore")
    x, run = torch.ones(4), compiler.optimise

    def other_thread():
        with rf.fuse(backend="numpy"):
            inside.set()
            forking.wait()
            x.mul_(3)

    inside = threading.Event()
    compiler.optimise = lambda *arguments: (flushing.set(), forked.wait(), run(*arguments))[2]
    threading.Thread(target=other_thread).start()
    inside.wait()
    if not os.fork():
        try:
            print(flushing.is_set(), x.tolist(), gc.isenabled(), flush=True)
        finally:
            os._exit(0)
    forked.set()
    os.wait()
"""


def test_no_thread_begins_a_flush_during_a_fork(python):
    assert python(FLUSH_AT_A_FORK, RUDA_FUSION_CACHE_SIZE=0) == "False [1.0, 1.0, 1.0, 1.0] True"


def test_the_collector_rests_until_the_last_thread_is_done():
    begun, first_is_done, seen = threading.Event(), threading.Event(), []

    def second():
        begun.set()
        first_is_done.wait(60)
        seen.append(gc.isenabled())

    thread = threading.Thread(target=uninterrupted, args=[second])
    uninterrupted(lambda: (thread.start(), begun.wait(60)))
    first_is_done.set()
    thread.join()
    assert (seen, gc.isenabled()) == ([False], True)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    names = ["watched_early", "watched_late", "watched_never"]
    for name in names:
        (tmp_path / f"{name}.py").write_text("finished = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield names
    for name in names:
        sys.modules.pop(name, None)


def test_a_module_is_guarded_as_soon_as_its_code_has_run(modules):
    early, late, never = modules
    told = []
    __import__(early)
    ImportWatcher(modules, lambda module, name: told.append((name, module.finished)))
    assert told == [(early, True)]
    __import__(late)
    assert told == [(early, True), (late, True)]
    assert never not in sys.modules


def test_ctrl_c_never_leaves_a_context_open(python):
    code = """
        import random, signal, torch, ruda_fusion

        def interrupt(*_):
            global was_raised
            was_raised = True
            raise KeyboardInterrupt

        # In Python 3.13.0, a `try` around this loop would miss an interrupt at its backward jump.
        def work(context, x):
            while not was_raised:
                with context:
                    for _ in range(5):
                        x += 1
                        y = x * 2

        signal.signal(signal.SIGALRM, interrupt)
        draw, x = random.Random(0), torch.zeros(64, 512)
        with ruda_fusion.fuse(backend="llvm"):
            y = x * 2
        for _ in range(1000):
            context, was_raised = ruda_fusion.fuse(backend="llvm"), False
            try:
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.0005, 0.005))
                work(context, x)
            except KeyboardInterrupt:
                pass
            ruda_fusion.sync()
            before = context.stats.fused_ops
            (x * 3 + 1).sum().item()
            assert context.stats.fused_ops == before
        print(x.min().item() > 1000)
    """
    assert python(code) == "True"
