"""`python -m benchmarks kernels|models|loops [NAME ...]`."""

import contextlib
import importlib.util
import json
import os
import sys
from pathlib import Path

from benchmarks.floor import copy_bandwidth
from benchmarks.kernels import KERNELS
from benchmarks.loops import LOOPS
from benchmarks.models import INFERENCE, MODELS
from benchmarks.precompile import precompile
from benchmarks.tables import KernelTable, ModelTable
from benchmarks.worker import Failure, Worker
from ruda_fusion.bench import arguments, output
from ruda_fusion.bench.measure import measure
from ruda_fusion.bench.workload import UsageError, Workload, choose_device

_MOST_JOBS = 8
_SUITES = {"kernels": KERNELS, "models": MODELS, "loops": LOOPS}


def main(argv=None):
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    try:
        return _run(options)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


def select(suite, names):
    known = _SUITES[suite]
    for name in names:
        if name not in known:
            raise UsageError(f"{name!r} is not one of the {suite}; use any of: {', '.join(known)}")
    if names:
        return {name: known[name] for name in names}
    return {build.__name__: build for build in INFERENCE} if suite == "models" else known


def _parser():
    parser = arguments.Parser(
        prog="python -m benchmarks", description="Check and time the project's workloads."
    )
    parser.add_argument("suite", choices=_SUITES)
    parser.add_argument(
        "names", nargs="*", default=[], metavar="NAME", help="default: all but the training steps"
    )
    arguments.add_fusion_options(parser)
    arguments.add_timing_options(parser, rounds=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each workload")
    parser.add_argument(
        "--jobs",
        type=arguments.positive,
        default=min(_MOST_JOBS, os.cpu_count() or 1),
        metavar="N",
        help="processes that fill torch.compile's cache first; default: %(default)s",
    )
    return parser


def _run(options):
    builders = select(options.suite, options.names)
    if options.suite != "kernels" and not importlib.util.find_spec("transformers"):
        raise UsageError("the models need transformers: pip install 'ruda-fusion[hf]'")
    settings = arguments.settings_from(options)
    device = choose_device(options.device)
    head = {**output.header(device, settings), "suite": options.suite}
    _save(options.json, head)  # now, so that a bad path wastes no work
    print(f"{options.suite} on {output.describe(head)}", flush=True)
    if options.suite == "loops":
        return _run_loops(builders, device, settings, options.json, head)
    if settings.compile:
        precompile(list(builders.values()), device, options.jobs)

    with contextlib.closing(Worker(device)) as worker:
        if options.suite == "models":
            table = ModelTable()
        elif isinstance(bandwidth := worker.run(copy_bandwidth, device), Failure):
            raise UsageError(f"cannot measure a copy on {device}: {bandwidth.error}")
        else:
            table = KernelTable(settings, bandwidth)
        for name, build in builders.items():
            result = worker.run(_measure, Workload(build, device), settings)
            if isinstance(result, Failure):
                table.add_failure(name, result.error)
            else:
                table.add(name, result)
            _save(options.json, head | table.data)
    table.finish()
    statuses = [entry["check"]["status"] for entry in table.data["results"].values()]
    return 1 if table.data["failures"] or "differs" in statuses else 0


def _run_loops(loops, device, settings, path, head):
    results, failures = {}, {}
    with contextlib.closing(Worker(device)) as worker:
        for name, loop in loops.items():
            result = worker.run(loop, device, settings)
            if isinstance(result, Failure):
                text = failures[name] = result.error
            else:
                results[name] = result
                text = "  ".join(f"{what} {figure:.4g}" for what, figure in result.items())
            print(f"{name:<18} {text}", flush=True)
            _save(path, head | {"results": results, "failures": failures})
    return 1 if failures else 0


def _measure(workload, settings):
    with contextlib.redirect_stdout(sys.stderr):
        return measure(workload, settings, progress=lambda step: None)


def _save(path, data):
    if path is None:
        return
    try:
        path.write_text(json.dumps(data, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
