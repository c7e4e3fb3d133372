"""Every acceptance case of replay equals eager, and most of them replay."""

import warnings

import pytest
import torch

from tests.compare import compare
from tests.replay import Wrap
from tests.replay.cases import pitfalls, state, watching

CASES = {
    name: case
    for file in (pitfalls, state, watching)
    for name, case in vars(file).items()
    if name.startswith("case_")
}
# Each call of these reads a list that has grown, or something that cannot be guarded.
NEVER_REPLAYED = {
    *("kv_list_append", "layer_drop_from_each_generator", "str_format_reads_an_attribute"),
    *("np_default_rng", "py_Random_instance", "numpy_array_global_inplace", "iterator_next"),
    *("c_iterator", "old_generator", "map_of_c", "sorted_key_of_c"),
}


def outcome(case, device, wrap):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return case(device, wrap)


@pytest.mark.parametrize("how", ["capture", "fuse"])
@pytest.mark.parametrize("name", CASES)
def test_case_equals_eager(name, how, backend, device):
    if device != "cpu" and name not in vars(pitfalls):
        pytest.skip("it runs on the CPU, whatever the device")
    wrap = Wrap(how, backend)
    got = outcome(CASES[name], device, wrap)
    compare(got, outcome(CASES[name], device, lambda fn: fn), tolerance=1e-4)
    assert bool(wrap.replays) != (name.removeprefix("case_") in NEVER_REPLAYED)
