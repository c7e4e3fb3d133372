"""The device's figures, their file and their command. Nothing here judges a time."""

import json

import pytest
import torch

from ruda_fusion.cli import main
from ruda_fusion.devices import CpuDevice, device_for
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.autotune.throughput import Throughput

FIGURES = Throughput(((1000, 2.0), (3000, 4.0), (12000, 6.0)), 5e9, 7e9, 1.0, 3.0)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(throughput, "_CPU_COPIES", (2**10, 2**12, 2**14))
    return tmp_path / "cache"


@pytest.fixture
def measured(monkeypatch):
    """The devices measured so far."""
    devices = []
    monkeypatch.setattr(throughput, "measure", lambda device: devices.append(device) or FIGURES)
    return devices


@pytest.mark.parametrize(
    ("moved", "seconds"), [(0, 1), (500, 1.5), (1000, 2), (2000, 3), (12000, 6), (36000, 18)]
)
def test_time_to_move_follows_the_copies(moved, seconds):
    assert FIGURES.seconds_to_move(moved) == pytest.approx(seconds)


def test_figures_are_measured_once_for_each_torch(measured, monkeypatch):
    assert [throughput.remembered("cpu") for _ in range(2)] == [FIGURES, FIGURES]
    assert len(measured) == 1
    monkeypatch.setattr(torch, "__version__", "1.0")
    throughput.remembered("cpu")
    assert len(measured) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda data: data[:50], id="cut short"),
        pytest.param(lambda data: b"[1]", id="no object"),
        pytest.param(lambda data: data.replace(b"fp32", b"fp64"), id="other fields"),
        pytest.param(lambda data: data.replace(b"6.0", b"NaN"), id="other figures"),
    ],
)
def test_broken_file_is_a_miss(spoil, cache, measured):
    throughput.remember("cpu", FIGURES)
    [path] = cache.glob("store/*/*.throughput")
    path.write_bytes(spoil(path.read_bytes()))
    assert [throughput.remembered("cpu") for _ in range(2)] == [FIGURES, FIGURES]
    assert len(measured) == 1


def test_cache_need_not_be_writable(cache, measured):
    cache.write_text("a file, not a folder")
    assert throughput.remembered("cpu") == FIGURES


def test_short_memory_means_fewer_copies(monkeypatch):
    monkeypatch.setattr(CpuDevice, "spare_bytes", 20_000)
    assert [moved for moved, _ in throughput.measure("cpu").copies] == [2**11, 2**13]


def test_measuring_leaves_random_numbers_alone(device):
    states = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before = states()
    throughput.measure(device)
    assert torch.equal(states(), before)


def test_command_prints_what_it_stores(capsys):
    assert main(["throughput", "--device", "cpu"]) == 0
    assert "GB/s" in capsys.readouterr().out
    assert main(["throughput", "--device", "cpu", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["copies"] == [list(copy) for copy in throughput.remembered("cpu").copies]


@pytest.mark.gpu
def test_clock_ends_even_if_the_call_synchronizes():
    assert device_for(torch.device("cuda")).seconds(torch.cuda.synchronize, rounds=1) >= 0
