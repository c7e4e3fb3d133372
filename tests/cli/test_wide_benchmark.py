"""The wide benchmark: its cases, its floor and its report. Nothing here judges a time."""

import json
import math
import pickle

import pytest
import torch

from benchmarks import command, floor, plot
from benchmarks.precompile import jobs_that_fit
from benchmarks.sweeps import HUGE
from benchmarks.tables import WideTable
from benchmarks.wide import GROUPS, WIDE
from benchmarks.worker import forget_sizes
from ruda_fusion.cli.bench import traffic
from ruda_fusion.cli.bench.check import Verdict
from ruda_fusion.cli.bench.measure import Measurement, Settings, Times, measure
from ruda_fusion.cli.bench.workload import Workload
from ruda_fusion.modes.autotune.throughput import Throughput
from tests.cli.test_benchmarks import QUICK, dies

# Inputs plus results at full size, so that no chain is dropped or made easier unnoticed.
MEGABYTES = {
    "nv12_to_rgb": 223,
    "overlay": 251,
    "flow_warp": 294,
    "color_statistics": 176,
    "stereo_loudness": 338,
    "windowed_frames": 341,
    "masked_spectrum": 370,
    "decode_boxes": 279,
    "yolo_head": 313,
    "detection_loss": 213,
    "guided_step": 309,
    "unet_block": 377,
    "joint_rope": 311,
    "lattice_boltzmann": 324,
    "boris_push": 380,
    "spring_forces": 235,
    "acoustic_wave": 436,
    "router_losses": 176,
    "expert_dispatch": 359,
    "expert_combine": 425,
}


def moved(name):
    fn, args = pickle.loads(pickle.dumps(WIDE[name]))("meta")
    return traffic.bytes_held(args) + traffic.bytes_held(fn(*args))


def test_chains_keep_their_full_sizes():
    assert {name: moved(name) // 10**6 for name in GROUPS["chains"]} == MEGABYTES


def test_sweeps_are_too_large_for_a_cache_unless_size_is_their_subject():
    sizes = {name: moved(name) for name in GROUPS["sweeps"]}
    small = {name for name, size in sizes.items() if size < 10**8}
    assert small < set(GROUPS["sizes"])
    assert (sizes["chain_100kb"], sizes["transpose_4gb"]) == (2 * 102400, 2 * 2**32)


def test_selection_by_group_and_name():
    assert len(command.select("wide", [])) == 108
    assert len(command.select("wide", ["permute3", "permute_021", "chains", "sum_8"])) == 26


def test_compile_jobs_leave_room_for_the_largest_cases():
    assert jobs_that_fit(WIDE.values(), 139e9) >= 16
    assert jobs_that_fit(WIDE.values(), 30e9) < len(HUGE)


@pytest.mark.parametrize(
    ("view", "elements"),
    [
        pytest.param(lambda x: x.t(), 600, id="transposed"),
        pytest.param(lambda x: x[0].expand(50, 30), 30, id="expanded"),
        pytest.param(lambda x: x[:, :10].unfold(1, 4, 2), 200, id="overlapping"),
        pytest.param(lambda x: x[::2, 1:], 290, id="sliced"),
        pytest.param(lambda x: (x, x[1:], x), 600, id="shared"),
        pytest.param(lambda x: x[:0], 0, id="empty"),
    ],
)
def test_memory_counts_once(view, elements):
    assert traffic.bytes_held(view(torch.ones(20, 30))) == 4 * elements


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        pytest.param(lambda table, i: table[i] * 2, 17, id="index"),
        pytest.param(lambda table, i: table.t().index_select(1, i), 17, id="through a view"),
        pytest.param(lambda table, i: table[i] + table[i + 1], 14, id="twice"),
        pytest.param(lambda table, i: table[i.repeat(9)], 0, id="more than it has"),
        pytest.param(lambda table, i: table[i] - table.mean(), 0, id="also read whole"),
    ],
)
def test_table_counts_at_most_what_is_read(fn, rows):
    assert traffic.bytes_never_read((fn, (torch.ones(20, 30), torch.arange(3)))) == rows * 30 * 4


def test_timed_calls_do_not_spoil_what_a_brief_run_checks():
    def in_place(device):
        return (lambda x: x.mul_(2).add_(1)), (torch.randn(64),)

    settings = Settings("numpy", rounds=1, calls=1, brief=True)
    result = measure(Workload(in_place, "cpu"), settings, lambda step: None)
    assert (result.check.status, result.contenders["fused"].peak_bytes) == ("exact", None)


def test_sizes_of_an_earlier_case_change_no_kernel(fresh_plans, document):
    def has_symbols(rows):
        x = torch.ones(rows, 37).t()
        with Settings("numpy").context() as context:
            _result = (x * 2).sum(0)
        return "numbers[" in document(context)["kernels"][0]["source"]

    assert [has_symbols(11), has_symbols(13)] == [False, True]
    forget_sizes()
    assert not has_symbols(17)


def seen_nowhere_else(device):
    return (lambda x: (x.abs() - 3).neg()), (torch.randn(61, 43, device=device),)


@pytest.mark.exhaustive
def test_crash_costs_one_case(tmp_path, monkeypatch):
    monkeypatch.setitem(WIDE, "overlay", dies)
    monkeypatch.setitem(WIDE, "sum_8", seen_nowhere_else)
    path = tmp_path / "wide.json"
    assert command.main(["wide", "overlay", "sum_8", *QUICK, "--jobs=2", f"--json={path}"]) == 1
    report = json.loads(path.read_text())
    assert report["failures"] == {"overlay": "its process died"}
    result = report["results"]["sum_8"]
    assert (result["check"]["status"], result["group"]) == ("exact", "rows")
    assert (result["stats"]["kernels"], result["stats"]["compiled"]) == (1, 0)


def timed_at(times):
    contenders = {name: Times(1, None, ms, 0, 1, None) for name, ms in times.items()}
    stats = {"kernels": 1, "eager_ops": 0}
    return Measurement(contenders, Verdict("exact", ""), stats, [], 1, 1000, None, None)


@pytest.fixture
def table():
    """With a floor of 2 ms, which the largest copy's bandwidth would put at 0.5."""
    figures = Throughput(((1000, 0.002), (8000, 0.004)), 1, 1, 0.001, 0.001)
    table = WideTable(Settings(compile=True), figures)
    table.add("overlay", timed_at({"eager": 20, "fused": 2, "torch.compile": 8}))
    table.add("yolo_head", timed_at({"eager": 7.5, "fused": 8, "torch.compile": 4}))
    table.add("sum_8", timed_at({"eager": 2, "fused": 4}))
    return table


def test_summary(table, capsys):
    table.finish()
    assert table.data["geometric_means"]["all"]["times_floor"]["fused"] == pytest.approx(2)
    assert table.data["fused_over"]["torch.compile"]["chains"] == {
        "measured": 2,
        "geometric_mean": pytest.approx(math.sqrt(0.5)),
        "worst": 2,
        "worst_name": "yolo_head",
    }
    assert table.data["slower_than_eager"] == {"sum_8": 2}
    assert "sum_8: 2.00 times eager's" in capsys.readouterr().out
    assert floor.fused_over("max-autotune", {"sum_8": {"fused": 1}}, GROUPS) == {}


def test_plot_of_a_saved_run(table, tmp_path):
    pytest.importorskip("matplotlib")
    report, picture = tmp_path / "wide.json", tmp_path / "wide.svg"
    report.write_text(json.dumps({"hardware": "a GPU", "torch": "2"} | table.data))
    plot.main([str(report), str(picture)])
    assert all(word in picture.read_text() for word in ("yolo_head", "video", "torch.compile"))
    report.write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        plot.main([str(report), str(picture)])
