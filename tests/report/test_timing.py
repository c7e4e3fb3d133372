"""Each step gets its time from a profile: a real one of a CPU, or GPU events built here."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

import ruda_fusion
from ruda_fusion.report.arithmetic import flops_of
from ruda_fusion.report.timing import add_times
from ruda_fusion.trace.events import OP_RANGE, PLAN_RANGE
from ruda_fusion.trace.ops import Layout
from tests.report.conftest import RATES


@pytest.fixture
def timed(tmp_path, rates):
    def read(context, profile):
        context.dump(tmp_path / "timed.json", profile)
        return json.loads((tmp_path / "timed.json").read_text())

    return read


def durations(profile, name):
    return [e.time_range.elapsed_us() / 1e6 for e in profile.events() if e.name == name]


def test_kernels_and_library_calls_have_times_and_floors(backend, device, timed):
    x = torch.ones(64, 64, device=device)
    with torch.profiler.profile() as profile, ruda_fusion.fuse(backend=backend) as context:
        torch.bmm(x.neg()[None], x[None]).geometric_(0.5)
    kernel, library, draw = timed(context, profile)["steps"]
    assert [kernel["seconds"]] == pytest.approx(durations(profile, "fused_neg"))
    assert kernel["floor_seconds"] == pytest.approx(2 * x.nbytes * 1e-6)
    assert library["floor_seconds"] == pytest.approx(2 * 64**3 / RATES.fp32_flops)
    assert library["seconds"] > 0 and draw["seconds"] > 0
    if device == "cpu":  # PyTorch's range for the product has the flush within it
        assert kernel["seconds"] + library["seconds"] < durations(profile, "aten::bmm")[0]


def test_a_profile_may_cover_a_part_of_a_context_and_other_contexts(timed):
    x, context = torch.ones(8), ruda_fusion.fuse(backend="numpy", replay=False)
    context(x.neg)()
    with torch.profiler.profile() as profile:
        ruda_fusion.fuse(backend="numpy")(x.neg)()
        context(x.neg)()
        with pytest.raises(ValueError, match="no results yet"):
            timed(context, profile)
    times = [step.get("seconds") for step in timed(context, profile)["steps"]]
    assert times == [None, pytest.approx(durations(profile, "fused_neg")[1])]
    with pytest.raises(ValueError, match="nothing of this context ran in the profile"):
        timed(ruda_fusion.fuse(), profile)
    with pytest.raises(TypeError, match="not bool"):
        timed(context, True)


def test_a_replayed_step_has_the_mean_of_its_runs(timed):
    x, context = torch.ones(8, 8), ruda_fusion.fuse(backend="numpy")
    step = context(lambda: (x @ x).sin())
    step()
    with torch.profiler.profile() as profile:
        for _ in range(4):
            step()
    *_, recorded, product, kernel = timed(context, profile)["steps"]
    assert recorded["recorded"] and recorded["seconds"] > durations(profile, "aten::sin")[0]
    assert (product["timed_runs"], kernel["timed_runs"]) == (3, 3)
    assert 3 * kernel["seconds"] == pytest.approx(sum(durations(profile, "fused_sin")))
    assert 3 * product["seconds"] == pytest.approx(sum(durations(profile, "aten::mm")[-3:]))


def test_ops_that_a_flush_leaves_to_pytorch_have_their_own_times(timed):
    x = torch.ones(8)
    with torch.profiler.profile() as profile, ruda_fusion.fuse(backend="torch") as context:
        ruda_fusion.sync(x.sin().cos().sin())
    sines = durations(profile, "aten::sin")[-2:]
    times = [step["seconds"] for step in timed(context, profile)["steps"]]
    assert times == pytest.approx([sines[0], durations(profile, "aten::cos")[-1], sines[1]])


@pytest.mark.parametrize(
    ("name", "shapes", "flops"),
    [
        ("addmm", [(5,), (3, 4), (4, 5), (3, 5)], 2 * 3 * 4 * 5),
        ("convolution", [(1, 4, 9), (6, 2, 3), (1, 6, 7)], 2 * 6 * 7 * 2 * 3),
        ("convolution", [(1, 4, 7), (4, 6, 3), (1, 6, 9)], 2 * 4 * 7 * 6 * 3),
        ("_scaled_dot_product_flash_attention", [(2, 3, 8), *[(2, 5, 8)] * 2, (2, 3, 8)], 480),
        ("convolution", [(1, 4, 5), (4, 4, 2), (1, 4, 10)], 2 * 4 * 5 * 4 * 2),
        ("addmm", [(), (4, 5), (3, 5)], 0),
        ("add", [(3,), (3,), (3,)], 0),
    ],
)
def test_arithmetic(name, shapes, flops):
    *operands, result = (Layout(shape, shape, torch.float32) for shape in shapes)
    assert flops_of(name, operands, [result]) == flops


class BuiltProfile:
    """Events in the form that PyTorch's profiler has them for a GPU. Times are in microseconds."""

    def __init__(self):
        self._events, self._ids = [], itertools.count(1)
        self.profiler = SimpleNamespace(kineto_results=SimpleNamespace(events=self._events.copy))

    def _add(self, name, start, end, device, own, linked=0, number=-1, is_annotation=False):
        fields = {
            "name": name,
            "start_ns": 1000 * start,
            "duration_ns": 1000 * (end - start),
            "device_type": device,
            "correlation_id": own,
            "linked_correlation_id": linked,
            "sequence_nr": number,
            "start_thread_id": 1,
            "is_user_annotation": is_annotation,
        }
        self._events.append(SimpleNamespace(**{k: lambda v=v: v for k, v in fields.items()}))
        return own

    def host(self, name, start, end, number=-1):
        return self._add(name, start, end, DeviceType.CPU, next(self._ids), number=number)

    def gpu(self, name, start, end, launcher, is_annotation=False):
        # The driver counts its calls apart from the ops, so their ids collide.
        self._add("cudaLaunchKernel", start - 1, start, DeviceType.CPU, 1, launcher)
        self._add(name, start, end, DeviceType.CUDA, 1, launcher, is_annotation=is_annotation)


def on_a_gpu(*names):
    return [{"name": name, "device": "cuda:0", "moved_bytes": 2} for name in names]


def microseconds(records, key="seconds"):
    return [round(own[key] * 1e6) if key in own else None for own in records]


def test_gpu_work_goes_to_the_step_that_launched_it():
    profile, steps = BuiltProfile(), on_a_gpu("fused_neg", "mm", "item", "fused_neg")
    product = profile.host("aten::mm", 0, 20)
    profile.gpu("fused_neg", 100, 103, profile.host(PLAN_RANGE, 1, 5, number=11))
    profile.host(OP_RANGE, 6, 7, number=12)
    profile.gpu("Memset", 103, 104, profile.host("aten::zero_", 8, 9))
    profile.gpu("a_gemm", 105, 125, product)
    profile.gpu("a range of the user's", 100, 400, product, is_annotation=True)
    read = profile.host("aten::_local_scalar_dense", 30, 130)
    profile.host(OP_RANGE, 31, 32, number=13)
    profile.gpu("Memcpy DtoH", 125, 127, read)
    profile.gpu("fused_neg", 200, 204, profile.host(PLAN_RANGE, 190, 195, number=14))
    profile.gpu("after the context", 300, 310, profile.host("aten::sum", 290, 295))
    whole = add_times({11 + at: [step] for at, step in enumerate(steps)}, profile, lambda _: RATES)
    assert microseconds(steps) == [3, 21, 2, 4]
    assert microseconds(steps, "idle_seconds") == [None, 1, 73, None]
    assert microseconds(steps, "floor_seconds") == [2] * 4
    assert (whole["device"], whole["other"]) == ("gpu", [])
    assert (*microseconds([whole]), *microseconds([whole], "idle_seconds")) == (104, 74)


def test_in_a_cuda_graph_only_generated_kernels_have_a_step():
    profile, steps = BuiltProfile(), on_a_gpu("fused_add", "mm", "mm", "fused_add")
    for number, start in (1, 100), (2, 200):
        plan = profile.host(PLAN_RANGE, start - 50, start - 40, number=number)
        profile.gpu("fused_add", start, start + 2 * number, plan)
        # These two run side by side.
        profile.gpu("a_gemm", start + 10, start + 30, plan)
        profile.gpu("a_gemm", start + 12, start + 22, plan)
        profile.gpu("fused_add", start + 30, start + 35, plan)
    whole = add_times({1: steps, 2: steps}, profile, lambda _: RATES)
    assert microseconds(steps) == [3, None, None, 5]
    assert whole["other"] == [{"name": "a_gemm", "count": 4, "seconds": pytest.approx(60e-6)}]
    assert microseconds([whole], "idle_seconds") == [8 + 65 + 6]


def test_a_profile_without_the_gpu_is_refused():
    profile = BuiltProfile()
    profile.host(PLAN_RANGE, 0, 5, number=1)
    with pytest.raises(ValueError, match="lacks the CUDA activity"):
        add_times({1: on_a_gpu("fused_add")}, profile, lambda _: RATES)
