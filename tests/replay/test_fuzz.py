"""A short run of the fuzzer of Python programs."""

import pytest

from ruda_fusion.replay.watching.containers import Containers
from tests.replay.fuzz.check import check


@pytest.mark.parametrize("start", [0, 50])
def test_random_programs_do_what_they_do_in_eager(start):
    replays = [check(seed, "capture", "llvm") for seed in range(start, start + 50)]
    assert sum(map(bool, replays)) > 25


@pytest.mark.parametrize(("how", "start"), [("fuse", 0), ("with", 50)])
def test_so_they_do_when_a_context_replays_them(how, start):
    replays = [check(seed, how, "torch") for seed in range(start, start + 20)]
    assert sum(map(bool, replays)) > 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["read_length", "_read_index", "append_to", "rewrite"])
def test_the_fuzzer_finds_a_rule_that_is_missing(method, monkeypatch):
    monkeypatch.setattr(Containers, method, lambda *_: None)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(1000):
            check(seed, "capture", "torch")
