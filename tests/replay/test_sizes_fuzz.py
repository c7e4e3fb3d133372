"""A short run of the fuzzer of changing sizes."""

import pytest

from tests.replay.fuzz.sizes import check


@pytest.mark.parametrize("wrap", [pytest.param("capture", marks=pytest.mark.exhaustive), "fuse"])
def test_most_programs_replay_at_sizes_that_were_never_recorded(wrap):
    start = 0 if wrap == "capture" else 100
    assert sum(check(seed, wrap=wrap) > 0 for seed in range(start, start + 24)) > 16


def test_kernels_serve_sizes_that_were_never_recorded(backend, device):
    assert sum(check(seed, backend, device=device) for seed in range(2))
