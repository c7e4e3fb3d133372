"""What the commands do. Each checks all that it can before it starts slow work."""

import argparse
import contextlib
import functools
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from ruda_fusion.caching import store
from ruda_fusion.caching.folders import STORE, cache_folder, why_not_writable
from ruda_fusion.cli.bench import output
from ruda_fusion.cli.bench.arguments import DTYPES, settings_from
from ruda_fusion.cli.bench.hub import HubOptions
from ruda_fusion.cli.bench.measure import WARM_UP_CALLS, Settings, measure
from ruda_fusion.cli.bench.targets import load_target
from ruda_fusion.cli.bench.workload import Workload, choose_device
from ruda_fusion.cli.usage import UsageError
from ruda_fusion.context import Context
from ruda_fusion.modes import dry_run
from ruda_fusion.modes.autotune import throughput as limits
from ruda_fusion.report.dump import check_suffix

# `warm` makes so many calls. In a dry run the first two are lazy, and a replay takes three more.
WARMING_CALLS = 5


def bench(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    # What the target prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        workload = _workload(options)
        head = output.header(workload.device, settings)
        result = measure(workload, settings, _progress)
    if options.json:
        print(json.dumps({**head, "target": options.target, **asdict(result)}, indent=2))
    else:
        print(f"{options.target} on {output.describe(head)}\n\n{output.table(result)}")
    return 1 if result.check.status == "differs" else 0


def dump(options: argparse.Namespace) -> int:
    path = check_output(options.output)
    settings = Settings(options.backend, options.numerics, autotune=options.autotune)
    settings.validate()
    output.require_engine()
    fn, args = _workload(options).fresh()
    _progress(f"running {options.target}")
    # After a warm-up the call might be the one that is recorded, which a dump does not show.
    lazily = functools.partial(settings.context, lines=True, replay=False)
    if options.profile:
        for _ in range(WARM_UP_CALLS):
            lazily()(fn)(*args)
    profiler = torch.profiler.profile() if options.profile else contextlib.nullcontext()
    with profiler as profile, lazily() as context:
        _result = fn(*args)  # a dropped result would never be computed
    write_dump(context, path, profile)
    stats = context.stats
    print(
        f"wrote {path}: kernels {stats.kernels}, fused_ops {stats.fused_ops}, "
        f"library_ops {stats.library_ops}, eager_ops {stats.eager_ops}"
    )
    return 0


def warm(options: argparse.Namespace) -> int:
    if (options.device or "").startswith("wgpu"):
        raise UsageError("there is nothing to warm: the WebGPU device keeps no kernels on disk")
    settings = Settings(options.backend, options.numerics, autotune=options.autotune)
    settings.validate()
    if problem := why_not_writable(STORE) if store.max_bytes() else "its size is 0":
        raise UsageError(f"cannot fill the cache in {cache_folder()}: {problem}")
    output.require_engine()
    fn, args = _workload(options).fresh()
    _progress(f"compiling {options.target}")
    with settings.context(dry_run=not options.really) as context:
        for call in range(WARMING_CALLS):
            if run := dry_run.current():
                run.rehearses_replays = call >= WARM_UP_CALLS
            settings.context()(fn)(*args)
    print(f"compiled {context.stats.compiled} new kernels into {cache_folder()}")
    return 0


def throughput(options: argparse.Namespace) -> int:
    device = choose_device(options.device)
    figures = limits.measure(device)
    limits.remember(device, figures)
    hardware = output.hardware(device)
    if options.json:
        head = {"format_version": output.FORMAT_VERSION, "device": device, "hardware": hardware}
        print(json.dumps(head | asdict(figures), indent=2))
    else:
        print(f"{device} ({hardware})\n\n{output.throughput_table(figures)}")
    return 0


def check_output(path: Path) -> Path:
    try:
        check_suffix(path)
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from error
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    return path


def write_dump(context: Context, path: Path, profile: object = None) -> None:
    try:
        context.dump(path, profile)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _workload(options: argparse.Namespace) -> Workload:
    device = choose_device(options.device)
    given = {"batch": options.batch, "length": options.length, "dtype": DTYPES.get(options.dtype)}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not options.target.startswith("hf:"):
        raise UsageError(f"--{next(iter(given))} applies only to hf:MODEL")
    return Workload(load_target(options.target, HubOptions(**given)), device)


def _progress(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
