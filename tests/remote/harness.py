"""Fixtures for the remote device.

A test that asks for `remote` or for `client` runs in a child process. `remote` is the device there.
With `client`, the test has no session, and makes its own.
"""

import contextlib
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import ruda_fusion
from benchmarks.network import Served
from tests.children import InChild

MEMORY_BYTES, STORE_BYTES, MAX_CLIENTS, RESUME_SECONDS = 2**28, 2**24, 3, 2


class Site(NamedTuple):
    """Where the shared server is."""

    ticket: str
    folder: Path
    pid: int

    @property
    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture(scope="session")
def server(built_engine, tmp_path_factory):
    options = [
        *("--memory", f"{MEMORY_BYTES >> 20}M", "--store-size", f"{STORE_BYTES >> 20}M"),
        *("--max-clients", str(MAX_CLIENTS), "--resume-seconds", str(RESUME_SECONDS)),
    ]
    with Served(tmp_path_factory.mktemp("server"), *options) as served:
        yield Site(served.ticket, served.folder, served.process.pid)
    assert served.process.returncode == 0
    assert "Traceback" not in served.log.read_text()


@pytest.fixture
def client(server):
    return InChild("remote", _without_session, None)


@pytest.fixture
def remote(server):
    return InChild("remote", _opened, server.ticket)


@contextlib.contextmanager
def _opened(ticket):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs on this machine's CPU")
        yield ticket and ruda_fusion.device(ticket)


@contextlib.contextmanager
def _without_session(_):
    leave()
    try:
        with _opened(None):
            yield
    finally:
        leave()


def leave():
    if hasattr(torch, "remote"):
        torch.remote.close()


class Counted(SimpleNamespace):
    """A context manager. Afterwards it has the growth of each of `torch.remote.stats()`."""

    def __enter__(self):
        self._before = vars(torch.remote.stats())
        return self

    def __exit__(self, *_):
        after = vars(torch.remote.stats())
        vars(self).update({name: after[name] - own for name, own in self._before.items()})


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_close(got, want, **tolerances):
    """Tensors of the device against the CPU's, in any nesting."""
    torch.testing.assert_close(got, want, check_device=False, equal_nan=True, **tolerances)
