"""A short run of the fuzzer of Python programs."""

import functools

import pytest

import ruda_fusion
from ruda_fusion.replay.watching.containers import Containers
from tests.replay.fuzz.check import check

CAPTURE = functools.partial(ruda_fusion.capture, backend="llvm")


@pytest.mark.parametrize("start", [0, 50])
def test_random_programs_do_what_they_do_in_eager(start):
    replays = [check(seed, CAPTURE) for seed in range(start, start + 50)]
    assert sum(map(bool, replays)) > 25


@pytest.mark.parametrize("method", ["read_length", "_read_index", "append_to", "rewrite"])
def test_the_fuzzer_finds_a_rule_that_is_missing(method, monkeypatch):
    monkeypatch.setattr(Containers, method, lambda *_: None)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(1000):
            check(seed, functools.partial(ruda_fusion.capture, backend="torch"))
