"""`python -m benchmarks.limits NAME`: how it behaves when programs are huge, endless or new.

Each prints lines of JSON, and starts from an empty kernel cache.
"""

import argparse
import ctypes
import functools
import gc
import json
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.nn import functional

import ruda_fusion
from benchmarks import browser, models
from benchmarks.generation import TINY
from benchmarks.starts import CACHE_VARIABLES
from benchmarks.zoo import ZOO
from ruda_fusion.caching import store
from ruda_fusion.cli.bench import arguments, output, timing
from ruda_fusion.cli.bench.workload import Workload, choose_device

# Two calls warm up or record, for torch.compile's CUDA graphs too.
_CALLS_TO_REPLAY = 3
_PROGRAMS = models.MODELS | ZOO


def _resident_mb():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


class _HeapFigures(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _heap_mb():
    """What the C library has handed out. Resident memory also has the holes between."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = _HeapFigures
    counts = ask().counts
    mapped, in_use = counts[4], counts[7]
    return (mapped + in_use) / 2**20


def large_dump(options):
    """20,000 ops in an order that never repeats, so that little of it folds."""
    rng, w = random.Random(0), torch.eye(8, device=options.device)
    links = [lambda x, y: (x + y).tanh() * 0.5, lambda x, y: (x * y).sin() - y, lambda x, y: x @ w]
    links += [lambda x, y: torch.maximum(x, y).cos().neg(), lambda x, y: (x - y).abs().sqrt()]
    values = [w]
    with ruda_fusion.fuse(backend=options.backend, lines=True) as context:
        while context.stats.fused_ops + context.stats.library_ops < 20_000:
            values = [*values[-5:], rng.choice(links)(values[-1], rng.choice(values))]
            ruda_fusion.sync(values[-1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.html")
        seconds = timing.timed(lambda: context.dump(path), "cpu")[0]
        yield {"ops": len(context.to_networkx(fused=False)), "write_s": seconds}
        if driver := browser.start():
            with driver:
                driver.implicitly_wait(60)
                start = time.perf_counter()
                driver.get(path.as_uri())
                driver.find_element("css selector", ".node").click()
                yield {"open_s": time.perf_counter() - start, "mb": path.stat().st_size / 2**20}


def long_chain(options):
    """One chain that nothing reads until its end, once its kernels are compiled."""

    def chain(ops):
        x = torch.zeros(4096, device=options.device)
        with ruda_fusion.fuse(backend=options.backend):
            for step in range(ops // 4):
                x = ((x + step) * 0.5 - 1).abs()
            return _resident_mb()

    chain(10_000)
    before = _resident_mb()
    for ops in (10_000, 30_000, 100_000):
        runs = [timing.timed(lambda ops=ops: chain(ops), options.device) for _ in range(5)]
        seconds, resident = statistics.median(s for s, _ in runs), max(mb for _, mb in runs)
        yield {"ops": ops, "us_an_op": 1e6 * seconds / ops, "growth_mb": resident - before}


def random_shapes(options):
    """One context for `--minutes`, with a new shape at every step."""
    programs = [
        lambda x: functional.gelu(x * random.random() + x[..., :1]),
        lambda x: functional.layer_norm(x, x.shape[-1:]).softmax(-1),
        lambda x: torch.cat([x.mT, -x.mT], -1).sum(-2),
        lambda x: (x - x.mean(0)).abs().amax(-1),
    ]
    rng, steps = random.Random(0), 0
    with ruda_fusion.fuse(backend=options.backend) as context:
        for minute in range(1, options.minutes + 1):
            end = time.monotonic() + 60
            while time.monotonic() < end:
                shape = [rng.randint(1, most) for most in (8, 100, 300)[rng.randrange(2) :]]
                ruda_fusion.sync(rng.choice(programs)(torch.rand(shape, device=options.device)))
                steps += 1
            cached = sum(map(sum, store.usage().values())) / 2**20
            figures = {"steps": steps, "compiled": context.stats.compiled, "cache_mb": cached}
            figures |= {"heap_mb": _heap_mb(), "python_blocks": sys.getallocatedblocks()}
            yield {"minute": minute, **figures, "resident_mb": _resident_mb()}


def first_requests(options):
    """Llama on 100 requests of new lengths. Compare with RUDA_FUSION_BACKGROUND and _DISABLE."""
    net, rng = models.llama_short(options.device)[0], random.Random(0)
    lengths = [rng.randint(8, 64) for _ in range(100)]
    requests = [torch.randint(30000, (1, n), device=options.device) for n in lengths]
    for tokens in requests:  # PyTorch's libraries have first calls of their own
        net(tokens)
    gc.freeze()  # as servers do: a full collection would be the worst request
    context = ruda_fusion.fuse(backend=options.named_backend)
    serve = context(net)
    times = [1e3 * timing.timed(lambda x=x: serve(x), options.device)[0] for x in requests]
    figures = {"worst_ms": max(times), "first_ms": times[0], "median_ms": statistics.median(times)}
    yield figures | {"kernels": context.stats.kernels}


def first_replay(options):
    """Seconds to a small model's first replay, and then its wall time. Use a process for each.

    The peer goes second, and so finds Triton imported.
    """
    for name in options.only or models.SMALL:
        fn, args = Workload(_PROGRAMS[name], options.device).fresh()
        fn(*args)  # PyTorch's libraries have first calls of their own
        step = ruda_fusion.capture(fn, backend=options.named_backend)
        wrapped = {"captured": step, options.mode: torch.compile(fn, mode=options.mode)}
        calls = {who: functools.partial(own, *args) for who, own in wrapped.items()}
        ready = {
            who: _CALLS_TO_REPLAY * timing.timed(call, options.device, _CALLS_TO_REPLAY)[0]
            for who, call in calls.items()
        }
        if not step.stats.replays:
            raise SystemExit(f"{name} was not replayed: {step.stats}")
        busy, lone = (
            timing.wall_ms(calls, options.device, rounds, count, lambda _: None)
            for rounds, count in ((11, timing.CALLS_PER_ROUND), (51, 1))
        )
        for who in calls:
            figures = {"ready_s": ready[who], "wall_ms": busy[who], "lone_call_ms": lone[who]}
            yield {"model": name, "contender": who, **figures}


def compile_time(options):
    """The compiler's own time for Llamas of 10 and 100 layers, with their kernels in the cache."""
    tokens = torch.randint(500, (2, 12), device=options.device)
    for layers in (2, 10, 100):
        sizes = TINY | {"num_hidden_layers": layers}
        net = models.from_config(options.device, "LlamaModel", "LlamaConfig", **sizes)
        call = functools.partial(net.eval().requires_grad_(False), use_cache=False)
        step = ruda_fusion.capture(call, backend=options.backend)
        while not step.stats.replays:
            before = time.process_time()
            step(tokens)
        seconds = time.process_time() - before
        ops = step.stats.fused_ops + step.stats.library_ops + step.stats.eager_ops
        if layers > 2:
            yield {"ops": ops, "seconds": seconds, "ms_an_op": 1e3 * seconds / ops}


def verified_models(options):
    """One call of each model under `verify=True`. `unchecked` counts the flushes it passed over."""
    for name in options.only or models.MODELS:
        fn, args = Workload(_PROGRAMS[name], options.device).fresh()
        context = ruda_fusion.fuse(backend=options.named_backend, verify=True)
        start, alarm = time.perf_counter(), None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                context(fn)(*args)
            except RuntimeError as error:
                alarm = str(error)
        unchecked = sum("could not verify" in str(warning.message) for warning in caught)
        figures = {"seconds": time.perf_counter() - start, "kernels": context.stats.kernels}
        yield {"model": name, **figures, "unchecked": unchecked, "alarm": alarm}
        del fn, args
        gc.collect()


LIMITS = {
    limit.__name__: limit
    for limit in (
        large_dump,
        long_chain,
        random_shapes,
        first_requests,
        first_replay,
        compile_time,
        verified_models,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LIMITS)
    arguments.add_device_option(parser)
    parser.add_argument("--backend", help="default: the best; for models, only where it pays")
    parser.add_argument("--minutes", type=arguments.positive, default=20)
    parser.add_argument("--only", nargs="+", choices=_PROGRAMS, metavar="MODEL")
    parser.add_argument("--mode", default="reduce-overhead", help="torch.compile's, as the peer")
    options = parser.parse_args()
    options.named_backend = options.backend
    options.device = choose_device(options.device)
    options.backend = options.backend or ("llvm" if options.device == "cpu" else "triton")
    output.require_engine()
    with ruda_fusion.fuse():  # loads the engine, before the cache moves
        pass
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(dict.fromkeys(CACHE_VARIABLES, cache))
        for figures in LIMITS[options.name](options):
            rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
            print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
