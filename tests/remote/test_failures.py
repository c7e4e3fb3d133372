"""Ops that fail on the server, connections that drop, and servers and clients that die."""

import itertools
import random
import re
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from benchmarks.network import Proxy, Served
from ruda_fusion.remote import protocol
from tests.remote.harness import MEMORY_BYTES, RESUME_SECONDS, Counted, wait_until
from tests.remote.raw import RawClient


@pytest.mark.parametrize("earlier_runs", [0, 4], ids=["lazy", "compiled"])
def test_an_op_that_fails_fails_only_its_results(remote, earlier_runs):
    def step(index):
        rows = F.embedding(torch.tensor([index]).to(remote), table) + 1
        total.add_(1)
        return rows, table * 2, total.item()

    table, total = torch.ones(3, 2 + earlier_runs).to(remote), torch.tensor(0).to(remote)
    with Counted() as counted:
        for _ in range(earlier_runs):
            step(1)
        failed, other, count = step(3)
    assert bool(counted.compiled_runs) == bool(earlier_runs)
    assert (count, other.mean().item()) == (earlier_runs + 1, 2)
    for dependent in (failed, failed.sum()):
        with pytest.raises(RuntimeError, match=r"never computed: .*out of range.*\n.*embedding"):
            dependent.cpu()
    assert failed.copy_(table[:1]).mean().item() == 1


def test_an_assertion_that_fails_is_raised_at_the_next_read(remote):
    torch._assert_async((x := torch.zeros(1, device=remote)) > 0)
    with pytest.raises(RuntimeError, match="_assert_async"):
        x.item()
    assert x.item() == 0


def test_running_out_of_memory_spares_the_session(remote):
    small, count = torch.ones(2, device=remote), MEMORY_BYTES // 4 + 1
    for large in (torch.zeros(count, device=remote), small.expand(count // 2 + 1, 2) + 1):
        with pytest.raises(torch.OutOfMemoryError, match="of the 256 MB that it may have"):
            large.sum().item()
    with pytest.raises(torch.OutOfMemoryError, match="at most 274,877,906,943"):
        torch.empty(2**40, device=remote)
    assert small.sum().item() == 2


def test_drops_lose_nothing_and_repeat_nothing(client, server):
    rng, data = random.Random(0), torch.randint(9, (2**18 + 5,))
    with Proxy(server.ticket) as proxy:
        total = torch.zeros(
            (), dtype=torch.int64, device=(remote := ruda_fusion.device(proxy.ticket))
        )
        for step in range(1, 13):
            # Anywhere within the next upload, its ops or the download.
            ends = [proxy.sent + proxy.received + rng.randrange(1, 300 if step % 3 else 2**22)]
            proxy.cuts_at = lambda count, ends=ends: bool(ends) and count >= ends[0] and ends.pop()
            x = (data if step % 3 == 0 else data[:9]).to(remote).add_(total.add_(1))
            assert torch.equal(x.cpu(), data[: len(x)] + step)
        assert torch.remote.stats().reconnections >= 8
        torch.remote.close()


def test_a_session_outlasts_a_silent_line_and_an_idle_drop(client, server):
    with Proxy(server.ticket) as proxy:
        x = torch.ones(2, device=ruda_fusion.device(proxy.ticket))
        proxy.cut()
        wait_until(lambda: proxy._sockets)  # the program does nothing meanwhile
        assert x.sum().item() == 2
        with mock.patch.object(protocol, "SILENCE_SECONDS", 0.3):
            proxy.is_mute = True
            threading.Timer(0.2, setattr, [proxy, "is_mute", False]).start()
            assert x.add_(1).sum().item() == 4
        assert torch.remote.stats().reconnections >= 2
        torch.remote.close()


def test_ctrl_c_spares_the_session_and_does_not_delay_its_end(client, server):
    def interrupt_a_read():
        previous, proxy.is_mute = signal.signal(signal.SIGALRM, signal.default_int_handler), True
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            x.item()
        signal.signal(signal.SIGALRM, previous)
        proxy.is_mute = False

    with Proxy(server.ticket) as proxy:
        x = torch.zeros((), device=ruda_fusion.device(proxy.ticket)).add_(1)
        name = re.findall(r"(client \d+) has come", server.log)[-1]
        interrupt_a_read()
        assert x.add_(1).item() == 2
        interrupt_a_read()
        torch.remote.close()
        wait_until(lambda: f"{name} has ended: the client has left" in server.log)


def _descendants(pid):
    return {own for own in psutil.Process(pid).children(recursive=True) if own.status() != "zombie"}


def test_a_lost_server_is_an_error_and_a_lost_client_is_freed(client, server):
    with Proxy(server.ticket) as proxy:
        old = torch.ones(2**24, device=ruda_fusion.device(proxy.ticket))
        torch.remote.synchronize()
        worker = max(_descendants(server.pid), key=lambda own: own.memory_info().data)
        proxy.is_down, start = True, time.monotonic()
        proxy.cut()
        with pytest.raises(ConnectionError, match=f"not come back in {RESUME_SECONDS} seconds"):
            old.sum().item()
        assert time.monotonic() - start > RESUME_SECONDS
    wait_until(lambda: not worker.is_running())
    torch.manual_seed(1)
    assert torch.ones(2, device=ruda_fusion.device(server.ticket)).sum().item() == 2
    with pytest.raises(RuntimeError, match="a session that has ended"):
        old.sum().item()


def test_a_worker_that_dies_takes_only_its_own_session(client, server):
    with RawClient(server.ticket) as other:
        other.ask(["grow", 1, 4])
        x = torch.ones(2**24, device=ruda_fusion.device(server.ticket))
        torch.remote.synchronize()
        max(_descendants(server.pid), key=lambda own: own.memory_info().data).kill()
        with pytest.raises(ConnectionError, match="its process on the server has died"):
            x.sum().item()
        assert other.ask(["read", 1, 0, 4])[1] == bytes(4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("number", "complaint"), [(signal.SIGTERM, "shutting down"), (signal.SIGKILL, "not come back")]
)
def test_a_server_that_ends_leaves_an_error_and_no_process(client, tmp_path, number, complaint):
    with Served(tmp_path, "--resume-seconds", "1") as served:
        x = torch.ones(2, device=ruda_fusion.device(served.ticket))
        processes = _descendants(served.process.pid)
        served.process.send_signal(number)
        with pytest.raises(ConnectionError, match=complaint):
            for _ in itertools.count():
                x.sum().item()
    wait_until(lambda: not any(own.is_running() and own.status() != "zombie" for own in processes))
    with pytest.raises(ConnectionError, match="cannot be reached"):
        ruda_fusion.device(served.ticket)
