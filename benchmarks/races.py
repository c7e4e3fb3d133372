"""Time a call in eager and under `fuse()`, in turns."""

import functools

import ruda_fusion
from ruda_fusion.cli.bench import timing

# A lazy call, a recorded one, and the replays that compile and that make CUDA graphs.
WARM_UP_CALLS = 6


def fused(settings, call):
    # As a program would call it: `settings.context()` alone takes 2% of a tiny model's time.
    options = {name: getattr(settings, name) for name in ("backend", "numerics", "autotune")}
    fuse = functools.partial(ruda_fusion.fuse, **options)

    def run():
        with fuse():
            result = call()
        return result

    return run


def race(device, settings, call, calls=1):
    """Warm wall times, with the contenders taking turns."""
    contenders = {"eager": call, "fused": fused(settings, call)}
    for name, contender in contenders.items():
        for _ in range(WARM_UP_CALLS if name == "fused" else 1):
            contender()
    times = timing.wall_ms(contenders, device, settings.rounds, calls, lambda step: None)
    return comparison(times["eager"], times["fused"])


def comparison(eager_ms, fused_ms):
    return {"eager_ms": eager_ms, "fused_ms": fused_ms, "ratio": fused_ms / eager_ms}
