"""Programs whose time is the host's: many small ops, sizes that change, loops that never sync.

Each function takes a device and the settings, and returns its figures. `ratio` is fused time over
eager's.
"""

import copy
import dataclasses
import functools
import itertools
import resource

import torch
from torch import nn

import ruda_fusion
from benchmarks.generation import GENERATION, TINY
from benchmarks.models import bert, from_config, llama
from benchmarks.races import WARM_UP_CALLS, comparison, fused, race
from benchmarks.sizes import float_type, randn, sized
from benchmarks.zoo import llama_generate
from ruda_fusion.cli.bench import timing
from ruda_fusion.cli.bench.distance import relative_error

NEW_TOKENS = 128


def host_per_op(device, settings):
    """Chains of eight elementwise ops and a view between small matmuls."""
    x, weight = torch.randn(2, 16, 16, device=device)
    rounds, ops = 100, 10

    def call():
        h = x
        for _ in range(rounds):
            h = ((h * 0.5 + x).tanh() * x - 1).relu().t() + 1
            h = (h * 0.1) @ weight
        return h

    figures = race(device, settings, call, calls=5)
    per_op = {
        f"{name}_us": 1e3 * figures[f"{name}_ms"] / rounds / ops for name in ("eager", "fused")
    }
    return per_op | {"ratio": figures["ratio"]}


def outside_a_context(device, settings):
    """What the engine's hook adds to an op. Run first: the hook is never removed."""
    x = torch.ones(1)

    def microseconds():
        rounds = (timing.timed(x.neg_, "cpu", 20_000)[0] for _ in range(25))
        return 1e6 * min(rounds)

    before = microseconds()
    fused(settings, lambda: x + 1)()
    return {"before_us": before, "added_us": microseconds() - before}


def decode_captured(device, settings):
    """The example's decoding with a static cache, in tokens a second."""
    from examples.decode_static_cache import decode, make_step

    net = llama(device).to(device, float_type(device)).eval()
    count, prompt = (
        sized(device, NEW_TOKENS, cpu=16),
        torch.randint(0, 30000, (1, 16), device=device),
    )
    plain, cache = make_step(net, prompt.shape[1] + count)
    captured = settings.captured(plain)

    def run(step):
        decode(plain, step, prompt, count)
        cache.reset()

    contenders = {"eager": lambda: run(plain), "captured": lambda: run(captured)}
    for contender in contenders.values():
        contender()
    times = timing.wall_ms(contenders, device, settings.rounds, 1, lambda step: None)
    rates = {f"{name}_tokens_per_s": 1e3 * count / ms for name, ms in times.items()}
    return rates | {"ratio": times["captured"] / times["eager"], "replays": captured.stats.replays}


def bert_lengths(device, settings):
    """A server: 200 requests, each of a length never seen. Compiling is included."""
    model = bert(device)
    lengths = (torch.randperm(400)[: sized(device, 200, cpu=20)] + 8).tolist()
    requests = [torch.randint(0, 30000, (1, length), device=device) for length in lengths]

    def serve():
        return [model(request) for request in requests][-1]

    serve()
    eager = 1e3 * timing.timed(serve, device)[0]
    context = settings.context()
    first = 1e3 * timing.timed(context(serve), device)[0]
    again = 1e3 * timing.timed(context(serve), device)[0]
    return comparison(eager, first) | {
        "again_ratio": again / eager,
        "compiled": context.stats.compiled,
    }


def small_bert(device, settings):
    """All overhead: two layers of width 32 on 16 tokens."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = bert(device, num_hidden_layers=2, **sizes)
    tokens = torch.randint(0, 30000, (1, 16), device=device)
    # Many short rounds, since the difference is smaller than a shared host's drift.
    finer = dataclasses.replace(settings, rounds=50 * settings.rounds)
    return race(device, finer, lambda: model(tokens), calls=settings.calls or 10)


def thin_captured(device, settings):
    """BERT and ResNet-50 with all their layers, but so narrow that only the host's time counts."""
    import transformers

    text = bert(device, hidden_size=16, intermediate_size=32, num_attention_heads=2)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8, 16, 16])
    vision = transformers.ResNetModel(config).to(device).eval().requires_grad_(False)
    programs = {
        "bert": (text, torch.randint(0, 30000, (1, 8), device=device)),
        "resnet50": (vision, torch.randn(1, 3, 32, 32, device=device)),
    }
    figures = {}
    for name, (model, x) in programs.items():
        contenders = {"eager": model, "captured": settings.captured(model)}
        calls = {key: functools.partial(call, x) for key, call in contenders.items()}
        for call in 4 * list(calls.values()):
            call()
        times = timing.wall_ms(calls, device, 10 * settings.rounds, 5, lambda step: None)
        figures[f"{name}_ratio"] = times["captured"] / times["eager"]
    return figures


def watching(device, settings):
    """What a replay of 12 layers costs in guards, warm, and what recording it costs."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens, figures = torch.randint(0, 30000, (1, 8), device=device), {}
    for family in ("Llama", "Bert"):
        net = from_config(
            device, f"{family}Model", f"{family}Config", num_hidden_layers=12, **sizes
        )
        step = settings.captured(net.eval().requires_grad_(False).forward)
        recordings = [timing.timed(functools.partial(step, tokens), device)[0] for _ in range(2)]
        guards = step._manner._variants[0].recording.guards
        check = functools.partial(guards.check, net.forward, (tokens,), {})
        assert not isinstance(check(), int), "the guards must hold, or they would end early"
        figures[f"{family.lower()}_watching_s"] = recordings[-1]
        figures[f"{family.lower()}_guards_us"] = 1e6 * timing.timed(check, "cpu", 1000)[0]
    return figures


def train_tiny(device, settings):
    """Training steps of transformers so narrow that only the host's time counts."""
    figures = {}
    for kind in ("LlamaForCausalLM", "BertForMaskedLM", "GPTNeoXForCausalLM"):
        family = kind.partition("For")[0]
        net = from_config(device, kind, f"{family}Config", num_hidden_layers=4, **TINY).train()
        optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
        batches = [torch.randint(500, (2, length), device=device) for length in (12, 20, 17, 24)]

        def steps(net=net, optimizer=optimizer, batches=batches):
            for tokens in batches:
                net(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        figures[family.lower()] = race(device, settings, steps, calls=3)["ratio"]
    return figures


def simulation(device, settings):
    """A noisy heat equation on a torus that logs a row at each step, and never syncs."""
    steps, side = sized(device, (10_000, 2048), cpu=(200, 1536))
    start = torch.rand(side, side, device=device)
    history = torch.zeros(steps, side, device=device)
    context, compiled = settings.context(), []

    def run(count=steps):
        torch.manual_seed(0)
        u = start
        for step in range(count):
            around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
            u = u + 0.2 * (around - 4 * u) + 0.01 * torch.randn(side, side, device=device)
            history[step] = u[side // 2]
            if step in (100, count - 1):
                compiled.append(context.stats.compiled)
        return u

    eager, want = timing.timed(run, device)
    compiled.clear()
    first, got = timing.timed(context(run), device)
    late = compiled[1] - compiled[0]
    peaks = [timing.peak_bytes(lambda call=call: call(200), device) for call in (run, context(run))]
    return comparison(1e3 * eager, 1e3 * timing.timed(context(run), device)[0]) | {
        "first_ratio": first / eager,
        "compiled_after_100_steps": late,
        "peak_memory_ratio": peaks[1] / peaks[0],
        "worst_error": relative_error(got, want).worst,
    }


def quantized_linear(device, settings):
    """Layers of 8192 x 8192 with int4 weights in blocks of 128, and with bf16 ones in eager.

    Four of each take turns, so that no weight is found in the cache. `ratio_N` is for N rows.
    """
    width, figures = sized(device, 8192, cpu=2048), {}
    layer = functools.partial(nn.Linear, width, width, False, device, float_type(device))
    plain = [layer().requires_grad_(False) for _ in range(4)]
    packed = [ruda_fusion.quantize(copy.deepcopy(one), "int4", block=128) for one in plain]
    for rows in sized(device, (1, 16, 64, 256), cpu=(1,)):
        x = randn(device, rows, width)
        contenders = {
            "eager": lambda x=x: [one(x) for one in plain],
            "fused": lambda x=x: [settings.context()(one.forward)(x) for one in packed],
        }
        for call in contenders.values():
            call()
        wall = timing.wall_ms(contenders, device, settings.rounds, 5, lambda step: None)
        gpu = timing.gpu_times(contenders, device, calls=5)
        times = {name: gpu[name].total_ms for name in gpu} or wall
        if rows == 1:
            figures |= {f"{name}_us": 1e3 * ms / len(plain) for name, ms in times.items()}
            figures["wall_ratio"] = wall["fused"] / wall["eager"]
        figures[f"ratio_{rows}"] = times["fused"] / times["eager"]
    return figures


def quantized_generate(device, settings):
    """The zoo's llama_generate under `fuse()`, with int4 weights and without. On a GPU, the
    figures are GPU times.
    """
    int4 = functools.partial(ruda_fusion.quantize, kind="int4")
    programs = {"plain": llama_generate(device), "int4": llama_generate(device, int4)}
    contenders = {
        name: fused(settings, functools.partial(fn, *args)) for name, (fn, args) in programs.items()
    }
    for call in WARM_UP_CALLS * list(contenders.values()):
        call()
    gpu = timing.gpu_times(contenders, device, calls=1)
    times = {name: gpu[name].total_ms for name in gpu}
    times = times or timing.wall_ms(contenders, device, settings.rounds, 1, lambda step: None)
    figures = {f"{name}_ms": ms for name, ms in times.items()}
    return figures | {"int4_over_plain": times["int4"] / times["plain"]}


def kv_cache(device, settings):
    """Append to a decoder's keys and values, and repeat them for its query heads, at new lengths.

    Each figure is a ratio, named by the keys' kilobytes. A tiny library call reads the results.
    """
    figures = {}
    for heads, length, width in ((3, 100, 64), (8, 128, 64), (8, 512, 128)):
        *start, key, value = (randn(device, 1, heads, n, width) for n in (length, length, 1, 1))

        def decode(repeats, cache=start, new=(key, value)):
            for _ in range(48):
                read = cache = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)]
                if repeats > 1:
                    read = [
                        x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in read
                    ]
                score = torch.dot(*(x[0, 0, 0] for x in read))
            return score

        for name, repeats in (("append", 1), ("repeat", 4)):
            ratio = race(device, settings, functools.partial(decode, repeats))["ratio"]
            figures[f"{name}_{start[0].nbytes // 1024}"] = ratio
    return figures


def small_llama(device, settings):
    """One forward pass of four narrow layers, on 32 tokens."""
    sizes = TINY | {"num_hidden_layers": 4, "num_key_value_heads": 2}
    net = from_config(device, "LlamaForCausalLM", "LlamaConfig", **sizes)
    net, tokens = net.eval().requires_grad_(False), torch.randint(500, (1, 32), device=device)
    return race(device, settings, lambda: net(tokens).logits, calls=settings.calls or 10)


def million_ops(device, settings):
    """Growth of the process's peak memory over the last 900,000 ops of one context."""
    x, peaks = torch.zeros(64, device=device), []
    with settings.context():
        for step, scalar in zip(range(250_000), itertools.count(0.5, 1e-6), strict=False):
            x = ((x + scalar) * 0.5 - 1).abs()
            if step in (25_000, 249_999):
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return {"growth_kb": peaks[1] - peaks[0]}


LOOPS = {
    loop.__name__: loop
    for loop in (
        *(outside_a_context, million_ops, host_per_op, small_bert, thin_captured, watching),
        *(kv_cache, small_llama, *GENERATION, decode_captured, bert_lengths),
        *(train_tiny, simulation, quantized_linear, quantized_generate),
    )
}
