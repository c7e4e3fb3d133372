"""Streams, events and CUDA graphs order pending work as they order eager's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion.engine import threads
from tests.compare import check_against_eager


def test_a_wait_for_a_stream_launches_its_work(python):
    """The CPU's one stream stands in for a GPU's. Its hooks stay, so this needs a process."""
    code = """
        import torch, ruda_fusion
        from ruda_fusion.engine import binary
        with ruda_fusion.fuse(backend="llvm") as context:
            binary.module.hook_streams(torch.device("cpu"))
            stream = torch.Stream("cpu")
            for wait in (stream.synchronize, stream.query):
                y = torch.ones(4) * 2
                print(context.stats.kernels, wait(), context.stats.kernels)
    """
    assert python(code).split() == ["0", "None", "1", "1", "True", "2"]


def by_event(side, current):
    event = torch.Event()
    event.record(current)
    event.wait(side)


ORDERS = {
    "wait_stream": lambda side, current: side.wait_stream(current),
    "event": by_event,
    "synchronize": lambda side, current: current.synchronize(),
    "device": lambda side, current: torch.accelerator.synchronize(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
def test_generic_streams(order):
    x, big = torch.zeros(1024, 1024, device="cuda"), torch.randn(8192, 8192, device="cuda")
    w, side = torch.randn(1024, 8, device="cuda"), torch.Stream("cuda")
    for _ in range(8):  # the first ones compile, which hides a race
        x.add_(1)
        torch.cuda.synchronize()
        with rf.fuse() as context:
            y = x * 2 + 1
            ORDERS[order](side, torch.accelerator.current_stream())
            _behind_a_matmul = big @ big, y @ w
            with side:
                z = y + 1
        torch.cuda.synchronize()
        assert torch.equal(z, x * 2 + 2) and context.stats.fused_ops == 3


@pytest.mark.gpu
def test_a_backward_pass_on_another_stream_than_its_forward_pass():
    weight, side = torch.randn(2**20, device="cuda", requires_grad=True), torch.cuda.Stream()

    def fn():
        with rf.fuse(enabled=False), torch.cuda.stream(side):
            side.wait_stream(torch.cuda.default_stream())
            y = weight * 2 + weight
        return torch.autograd.grad(y, weight, torch.ones_like(weight) * 3)[0] + 1

    check_against_eager(fn, "triton")


def test_other_threads_wait_while_one_runs_alone():
    x, stop, counts = torch.zeros(1), threading.Event(), []

    def count():
        while not stop.is_set():
            x.add_(1)

    def look():
        for _ in range(2):
            counts.append(x.item())
            stop.wait(0.02)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(count)
        try:
            assert threads.run_alone(look)
            while x.item() == counts[0]:
                stop.wait(0.001)
        finally:
            stop.set()
    assert counts[0] == counts[1]


def test_running_alone_gives_up_on_an_op_that_does_not_end(monkeypatch):
    begun, go_on = threading.Event(), threading.Event()

    @torch.library.custom_op("ruda_fusion_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        begun.set()
        go_on.wait(60)
        return x + 1

    monkeypatch.setattr(threads, "PATIENCE_SECONDS", 0.01)
    with rf.fuse(), ThreadPoolExecutor(1) as pool:
        future = pool.submit(waits, torch.ones(1))
        begun.wait(60)
        has_run = threads.run_alone(pytest.fail)
        go_on.set()
    assert not has_run and future.result().item() == 2


@pytest.mark.gpu
def test_making_a_cuda_graph_only_pauses_other_threads(python):
    code = """
        import threading, torch, ruda_fusion
        w, x = torch.randn(2, 64, 64, device="cuda") / 8
        x, stream = x.clone(), torch.cuda.Stream()

        def model(x):
            for _ in range(60):
                x = torch.bernoulli(torch.sigmoid(x @ w))
            return x

        replayed = ruda_fusion.capture(lambda: torch.rand(4, device="cuda") * 2)
        replayed(), replayed()
        others = [
            lambda: w[0, 0].item(),
            lambda: torch.rand(4, device="cuda"),
            stream.synchronize,
            torch.cuda.empty_cache,
            replayed,
            torch.accelerator.synchronize,
            torch.cuda.synchronize,
        ]
        for other in others:
            step, stop, errors = ruda_fusion.capture(model), threading.Event(), []
            step(x), step(x), other()

            def loop():
                with torch.cuda.stream(stream):
                    while not stop.is_set():
                        try:
                            other()
                        except Exception as error:
                            errors.append(error)

            (thread := threading.Thread(target=loop, daemon=True)).start()
            step(x), step(x)
            stop.set()
            thread.join()
            torch.rand(4, device="cuda").sum().item()
            print(step.stats.cuda_graphs, errors[:1])
    """
    assert python(code).splitlines() == ["1 []"] * 7
