"""New processes, new sizes and new scalars do not keep compiling."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion import compiler
from ruda_fusion.caching.lru import Lru
from ruda_fusion.trace.plan import Compiled
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

GPU = pytest.param("triton", marks=pytest.mark.gpu)


def test_a_second_process_compiles_nothing(backend, device, python, tmp_path):
    code = f"""
        import torch, ruda_fusion
        x = torch.ones(3, 40, device="{device}")
        with ruda_fusion.fuse(backend="{backend}") as context:
            y = ((x * 2 + 1) @ x.t()).sum(1) + 1
        print(y.tolist(), context.stats.kernels, context.stats.compiled)
    """
    runs = [python(code, RUDA_FUSION_CACHE=tmp_path, PYTHONHASHSEED=seed) for seed in (1, 2)]
    assert runs == ["[361.0, 361.0, 361.0] 2 2", "[361.0, 361.0, 361.0] 2 0"]


def test_a_memory_cache_drops_what_was_used_longest_ago():
    recent = Lru(2)
    recent["a"], recent["b"] = 1, 2
    recent.get("a")
    recent["c"] = 3
    assert [recent.get(key) for key in "abc"] == [1, None, 3]


@pytest.mark.parametrize("backend", ["numpy", "interpreter", GPU], indirect=True)
def test_random_shapes_and_scalars_share_a_few_kernels(backend, device, passes, document):
    def chain(x, bias, scale, shift):
        return ((x + bias) * scale - shift).abs()

    rng, context = random.Random(0), ruda_fusion.fuse(backend=backend, replay=False)
    # The interpreter takes its time over each tile.
    most = 40 if backend == "interpreter" else 180
    for _ in range(200):
        rows, width = rng.randint(1, most), rng.randint(1, most)
        tensors = torch.randn(rows, width, device=device), torch.randn(width, device=device)
        args = *tensors, rng.uniform(-9, 9), rng.uniform(-9, 9)
        compare(context(chain)(*args), chain(*args), tolerance=0)
    assert (context.stats.kernels, context.stats.eager_ops) == (200, 0)
    assert 1 <= len(passes) <= 8
    assert len({kernel["source"] for kernel in document(context)["kernels"]}) <= 8
    assert context.stats.compiled <= 8


def test_new_scalars_compile_nothing(backend, device, passes):
    x, context = torch.randn(50, device=device), ruda_fusion.fuse(backend=backend, replay=False)

    def step(rate):
        return (x * rate).clamp(max=rate).masked_fill(x > rate, -rate) / rate

    for count in range(50):
        rate = 0.9**count / 3
        compare(context(step)(rate), step(rate), tolerance=0)
    assert (len(passes), context.stats.kernels) == (1, 50)


def test_a_decoding_loop_stops_compiling(backend, device, passes):
    def step(at, keys, past):
        new = tokens[:, at] * 2 + table[at]
        keys[:, at] = new
        past = torch.cat([past, new[:, None]], 1)
        scores = (keys[:, : at + 1] * new[:, None]).amax(-1)
        return past, (scores * 0.125).softmax(-1)

    torch.manual_seed(0)
    tokens, table = torch.randn(2, 90, 16, device=device), torch.randn(90, 16, device=device)
    keys, eager_keys = torch.zeros_like(tokens), torch.zeros_like(tokens)
    past = eager_past = tokens[:, :20].clone()
    context, totals = ruda_fusion.fuse(backend=backend), []
    for at in range(20, 90):
        past, weights = context(step)(at, keys, past)
        eager_past, eager_weights = step(at, eager_keys, eager_past)
        compare((keys, past, weights), (eager_keys, eager_past, eager_weights))
        totals.append((len(passes), context.stats.compiled))
    assert totals[-1] == totals[30]
    assert 1 <= len(passes) <= 8
    assert context.stats.eager_ops == 0


SHAPED = {
    "reshape": lambda x: (x.t() + 1).reshape(-1).flip(0),
    "cat and roll": lambda x: torch.cat([x[:, 1:], -x], 1).roll(3, 1),
    "pad": lambda x: torch.nn.functional.pad(x[::2], (2, -1, 1, 0)) + 1,
    "reductions": lambda x: (x - x.amax(1, keepdim=True)).sum(0),
    "overlapping write": lambda x: x.clone()[1:].copy_(x[:-1] * 2),
}


@pytest.mark.parametrize("backend", ["numpy-small", "interpreter-small"], indirect=True)
@pytest.mark.parametrize("name", SHAPED)
def test_a_template_is_right_at_every_size_that_it_serves(backend, passes, name):
    rng, context = random.Random(0), ruda_fusion.fuse(backend=backend)
    for _ in range(25):
        x = torch.randint(-9, 9, (rng.randint(2, 17), rng.randint(2, 17))).float()
        compare(context(SHAPED[name])(x), SHAPED[name](x), tolerance=0)
    assert context.stats.eager_ops == 0
    assert len(passes) <= 15, "too few sizes were served by an earlier template"


@pytest.mark.usefixtures("fresh_plans")
def test_a_template_runs_until_its_hook_replaces_it(backend, device, monkeypatch):
    compile_trace, seen, compiled = compiler.compile_trace, [], []

    def provisional(trace, samples, tuned):
        final = compile_trace(trace, samples).template
        compiled.append(final)

        def tune(plan, trace, storages):
            seen.append(storages[0].data_ptr())
            return final if len(seen) == 3 else None

        return Compiled(dataclasses.replace(final, before_run=tune))

    monkeypatch.setattr(compiler, "compile_trace", provisional)
    inputs = [torch.randn(8, device=device) for _ in range(5)]
    for x in inputs:
        assert check_against_eager(lambda x=x: x * 2 + 1, backend).kernels == 1
    assert (seen, len(compiled)) == ([x.data_ptr() for x in inputs[:3]], 1)


def test_templates_refuse_sizes_that_break_a_guessed_relation(backend, device):
    choose = random.Random(0).randint
    for _ in range(30):
        x = torch.randn([choose(1, 5) for _ in range(4)], device=device)
        size = choose(1, 9), choose(1, 9)
        check_against_eager(lambda x=x, size=size: F.interpolate(x * 2, size) + 1, backend)
