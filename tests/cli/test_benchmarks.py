"""The benchmark suite, and the check and the timing code beneath it. Nothing here judges a time."""

import json
import os

import pytest
import torch

from benchmarks import command, floor
from benchmarks.kernels import CACHED, ELEMENTWISE, KERNELS, REDUCTIONS, bias_gelu
from benchmarks.models import INFERENCE, MODELS, TRAINING
from benchmarks.precompile import jobs_that_fit
from ruda_fusion.cli.bench import timing
from ruda_fusion.cli.bench.check import Checker, observe
from ruda_fusion.cli.bench.workload import Workload, tensors

QUICK = ["--device", "cpu", "--backend", "numpy", "--rounds", "1", "--calls", "1"]

# Inputs plus results at full size, so that no edit makes a workload easier unnoticed.
MEGABYTES = {
    "bias_gelu": 536,
    "swiglu": 805,
    "transpose_add": 603,
    "odd_permute": 433,
    "image_normalize": 603,
    "rope": 673,
    "shifted_windows": 462,
    "pixel_shuffle": 536,
    "dequantize_int4": 337,
    "heat_step": 536,
    "box_iou": 268,
    "add_rmsnorm": 1073,
    "channel_layernorm": 462,
    "masked_softmax": 537,
    "cross_entropy": 823,
    "layernorm_backward": 805,
    "adam_loop": 3524,
}


def tiny(device):
    return (lambda x: (x * 2 + 1).relu()), (torch.randn(64, 32, device=device),)


def raises(device):
    raise RuntimeError("no such luck\nand a long story")


def dies(device):
    os._exit(1)


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_keeps_its_full_size(name):
    fn, args = KERNELS[name]("meta")
    assert sum(tensor.nbytes for tensor in tensors((args, fn(*args)))) // 10**6 == MEGABYTES[name]


@pytest.mark.parametrize("name", CACHED)
def test_kernel_has_a_size_that_fits_the_cache(name):
    fn, args = CACHED[name]("cpu")
    assert 2**20 <= sum(tensor.nbytes for tensor in tensors((args, fn(*args)))) < 2**24


def test_bias_gelu_on_a_cpu_is_16m_elements_of_fp32():
    _, (x, _) = bias_gelu("cpu")
    assert (x.numel(), x.dtype) == (2**24, torch.float32)


def test_default_selection():
    assert (len(ELEMENTWISE), len(REDUCTIONS), len(command.select("kernels", []))) == (11, 5, 17)
    assert len(command.select("models", [])) == 8
    assert list(command.select("models", ["gpt2_train"])) == ["gpt2_train"]


@pytest.mark.parametrize("name", MODELS)
def test_model_builds_at_full_size(name):
    pytest.importorskip("transformers")
    fn, (inputs,) = MODELS[name]("meta")
    assert inputs.dtype in (torch.int64, torch.bfloat16)
    assert hasattr(fn, "observe") == name.endswith("_train")


@pytest.mark.exhaustive
def test_failures_do_not_stop_the_run(tmp_path, monkeypatch, capsys):
    for name, build in {"swiglu": raises, "rope": dies, "box_iou": tiny}.items():
        monkeypatch.setitem(KERNELS, name, build)
    path = tmp_path / "kernels.json"
    assert command.main(["kernels", *QUICK, "swiglu", "rope", "box_iou", "--json", str(path)]) == 1
    report = json.loads(path.read_text())
    assert report["failures"] == {
        "swiglu": "RuntimeError: no such luck",
        "rope": "its process died",
    }
    result = report["results"]["box_iou"]
    assert (result["check"]["status"], result["stats"]["kernels"]) == ("exact", 1)
    floor_ms = 1e3 * 2 * 64 * 32 * 4 / report["copy_bytes_per_second"]
    wall_ms = result["contenders"]["fused"]["wall_ms"]
    assert result["times_floor"]["fused"] == pytest.approx(wall_ms / floor_ms)
    assert "all (1 of 17)" in capsys.readouterr().out


def test_model_report(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setitem(MODELS, "swin", tiny)
    path = tmp_path / "models.json"
    assert command.main(["models", "swin", *QUICK, "--capture", "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    assert report["results"]["swin"]["fused_share"] == 1
    wall = {who: own["wall_ms"] for who, own in report["results"]["swin"]["contenders"].items()}
    speedup = report["captured_speedups"]["1 large models"]["eager"]
    assert speedup == pytest.approx(wall["eager"] / wall["captured"])
    assert "1 of 1 match eager" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "word"),
    [
        (["layers"], "models"),
        (["kernels", "swin"], "bias_gelu"),
        (["models", "rope"], "llama_train"),
        (["wide", "rope"], "permute4"),
        (["wide", "--plot", "wide.gif"], ".svg"),
        (["wide", "--plot", "missing/wide.svg"], "no folder"),
        (["loops", "--plot", "loops.svg"], "only to"),
        (["kernels", "--backend", "cuda"], "numpy"),
        (["kernels", "--json", "missing/out.json"], "cannot write"),
    ],
)
def test_mistake_gets_one_line(argv, word, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(argv)
    [line] = capsys.readouterr().err.splitlines()
    assert word in line


def test_means_compare_contenders_on_the_same_kernels():
    means = floor.geometric_means(
        {
            "rope": {"fused": 1, "torch.compile": 2},
            "swiglu": {"fused": 4, "torch.compile": 8},
            "adam_loop": {"fused": 16},
        }
    )
    assert list(means) == ["elementwise", "all"]
    assert means["elementwise"]["times_floor"] == pytest.approx({"fused": 2, "torch.compile": 4})
    assert means["all"]["times_floor"] == pytest.approx({"fused": 4})


def test_compile_jobs_fit_the_gpu():
    assert jobs_that_fit(INFERENCE, 78e9) == 8
    assert jobs_that_fit(INFERENCE, 20e9) == 2
    assert jobs_that_fit([*INFERENCE, *TRAINING], 78e9) == 1


@pytest.mark.parametrize("marker", ["at::cuda::spin_kernel(long)", "another name"])
def test_one_profile_is_shared_out_among_the_contenders(marker, monkeypatch):
    launched, profiles = [], []

    def kernels(call, device):
        launched.clear()
        profiles.append(call())
        return list(launched)

    monkeypatch.setattr(timing, "_kernels", kernels)
    monkeypatch.setattr(timing, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: launched.append((marker, 9.0)))
    contenders = {
        "a": lambda: launched.extend([("gemm", 1.0), ("add", 2.0)]),
        "b": lambda: launched.append(("fused_add", 0.5)),
    }
    times = timing.gpu_times(contenders, "cuda", calls=4)
    assert times == {"a": timing.GpuTime(3, 1, 2), "b": timing.GpuTime(0.5, 0, 1)}
    assert len(profiles) == (1 if "spin" in marker else 3)


@pytest.mark.gpu
def test_real_profile_has_its_markers():
    x = torch.ones(8, device="cuda")
    kernels = timing._kernels(lambda: (x.neg(), torch.cuda._sleep(1000), x.neg(), x.abs()), "cuda")
    assert [len(run) for run in timing.between_markers(kernels)] == [1, 2]


def test_contenders_take_turns():
    order = []
    contenders = {"a": lambda: order.append("a"), "b": lambda: order.append("b")}
    timing.wall_ms(contenders, "cpu", rounds=2, calls=3, progress=lambda step: None)
    assert "".join(order) == "aaabbbaaabbb"


@pytest.mark.parametrize(
    ("name", "is_library"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", True),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop", True),
        ("void cudnn::bn_fw_inf_1C11_kernel_NCHW<float>", False),
        ("void at::native::vectorized_elementwise_kernel<4>", False),
        ("triton_poi_fused_convolution_relu_0", False),
        ("fused_add_convert", False),
    ],
)
def test_library_kernels_are_told_by_name(name, is_library):
    assert timing.is_library_kernel(name) == is_library


def half_chain(device):
    x = torch.randn(256, 256, device=device, dtype=torch.bfloat16)
    return (lambda x: (x * 1.37 + 3) * 0.71 - 2), (x,)


def status_of(other_fn, exact=False):
    """The verdict on `other_fn(fn, x)` in place of half_chain's `fn(x)`."""
    workload = Workload(half_chain, "cpu")
    fn, (x,) = built = workload.fresh()
    checker = Checker(workload, observe(built, fn(x)), exact)
    return checker.judge(observe(built, other_fn(fn, x))).status


def test_better_rounding_is_close_but_not_exact():
    def rounded_once(fn, x):
        return fn(x.float()).bfloat16()

    assert status_of(lambda fn, x: fn(x), exact=True) == "exact"
    assert status_of(rounded_once) == "close"
    assert status_of(rounded_once, exact=True) == "differs"


def layers_in_tf32(device):
    """Stands for a deep network under cuDNN, which rounds its operands while it may."""
    weights = torch.randn(40, 64, 64) / 8

    def fn(x):
        for weight in weights:
            rounds = torch.backends.cudnn.conv.fp32_precision == "tf32"
            x = ((x.view(torch.int32) + 2**12 & -(2**13)).view(x.dtype) if rounds else x) @ weight
        return x

    return fn, (torch.randn(256, 64),)


@pytest.mark.parametrize(("factor", "status"), [(1 + 2**-22, "close"), (1.01, "differs")])
def test_tf32_is_judged_against_a_run_without_it(factor, status):
    workload = Workload(layers_in_tf32, "cpu")
    fn, (x,) = built = workload.fresh()
    verdict = Checker(workload, observe(built, fn(x)), False).judge(observe(built, fn(x * factor)))
    assert verdict.status == status and "against fp32" in verdict.detail
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda y: y + 0.05, id="bias"),
        pytest.param(lambda y: y.put(torch.tensor(7), y.flatten()[7] + 1), id="one element"),
        pytest.param(lambda y: y.masked_fill(y == y.max(), torch.nan), id="nan"),
        pytest.param(lambda y: y.t().contiguous().t(), id="strides"),
        pytest.param(lambda y: y.float(), id="dtype"),
    ],
)
def test_spoiled_result_differs(spoil):
    assert status_of(lambda fn, x: spoil(fn(x))) == "differs"
