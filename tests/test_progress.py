"""A long wait for the compiler is shown on a terminal, and nowhere else."""

import io
import sys
import threading

import pytest
import torch

from ruda_fusion import compiler, progress
from tests.compare import check_against_eager

pytestmark = pytest.mark.usefixtures("fresh_plans")


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.has_text = lambda: is_terminal, threading.Event()

    def flush(self):
        self.has_text.set()


@pytest.fixture
def shown(monkeypatch):
    """A function that compiles, for as long as is given or until that is shown."""

    def run(seconds, is_terminal=True, terminal="xterm"):
        def slowly(*arguments):
            stream.has_text.wait(seconds)
            return optimise(*arguments)

        stream, optimise, x = Stream(is_terminal), compiler.optimise, torch.ones(3)
        monkeypatch.setenv("TERM", terminal)
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(compiler, "optimise", slowly)
        check_against_eager(lambda: x * 2 + 1, "numpy")
        return stream.getvalue()

    monkeypatch.setattr(progress, "_wait", progress._Wait())
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.01)
    return run


def test_a_long_wait_is_shown_and_wiped(shown):
    text = shown(60)
    assert "ruda_fusion is compiling" in text and text.endswith("\x1b8\x1b[K")
    assert "\n" not in text and "\r" not in text


def test_a_short_wait_is_not(shown, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 600)
    assert shown(0.03) == ""


@pytest.mark.parametrize("place", [{"is_terminal": False}, {"terminal": "dumb"}], ids=str)
def test_a_log_gets_nothing(shown, place):
    assert shown(0.05, **place) == ""


def test_spells_with_short_gaps_are_one_wait(shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Stream(True))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    texts = []
    for gap in (600, 600, -1):
        monkeypatch.setattr(progress, "MAX_GAP_SECONDS", gap)
        with progress.compiling():
            progress.count(kernels=3, compiled=2)
            texts.append(progress._wait.text().split(": ")[1].split(" kernels")[0])
    assert texts == ["2 of 3", "4 of 6", "2 of 3"]
