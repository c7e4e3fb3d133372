"""`python -m benchmarks kernels|cached|wide|models|pretrained|zoo|loops|quantized [NAME ...]`."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
from pathlib import Path

from benchmarks import plot
from benchmarks.kernels import CACHED, KERNELS
from benchmarks.loops import LOOPS
from benchmarks.models import INFERENCE, MODELS, PRETRAINED
from benchmarks.precompile import precompile
from benchmarks.quantized import QUANTIZED
from benchmarks.tables import KernelTable, ModelTable, WideTable
from benchmarks.wide import GROUPS, WIDE
from benchmarks.worker import Failure, Worker, forget_sizes
from benchmarks.zoo import ZOO
from ruda_fusion.cli.bench import arguments, output, traffic
from ruda_fusion.cli.bench.measure import FUSED, MAX_AUTOTUNE, measure
from ruda_fusion.cli.bench.workload import Workload, choose_device
from ruda_fusion.cli.usage import Parser, UsageError
from ruda_fusion.modes.autotune import throughput

_MAX_JOBS = 16
_MODEL_SUITES = {"models": MODELS, "pretrained": PRETRAINED, "zoo": ZOO}
# Each workload of these measures itself.
_LOOP_SUITES = {"loops": LOOPS, "quantized": QUANTIZED}
_SUITES = {"kernels": KERNELS, "cached": CACHED, "wide": WIDE, **_MODEL_SUITES, **_LOOP_SUITES}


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
    groups = GROUPS if suite == "wide" else {}
    names = [member for name in names for member in groups.get(name, [name])]
    for name in names:
        if name not in known:
            choices = ", ".join([*groups, *known])
            raise UsageError(f"{name!r} is not in the suite {suite}; use any of: {choices}")
    if names:
        return {name: known[name] for name in names}
    return {build.__name__: build for build in INFERENCE} if suite == "models" else known


def _parser():
    parser = Parser(
        prog="python -m benchmarks", description="Check and time the project's workloads."
    )
    parser.add_argument("suite", choices=_SUITES)
    parser.add_argument(
        "names",
        nargs="*",
        default=[],
        metavar="NAME",
        help="workloads, or groups of the wide suite; default: all but the training steps",
    )
    arguments.add_fusion_options(parser)
    arguments.add_timing_options(parser, rounds=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each workload")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="kernels, wide: .svg or .png")
    parser.add_argument(
        "--jobs",
        type=arguments.positive,
        default=min(_MAX_JOBS, os.cpu_count() or 1),
        metavar="N",
        help="processes that fill the compilers' caches first; default: %(default)s",
    )
    return parser


def _run(options):
    builders = select(options.suite, options.names)
    needs_models = options.suite in _MODEL_SUITES | _LOOP_SUITES
    if needs_models and not importlib.util.find_spec("transformers"):
        raise UsageError("the models need transformers: pip install 'ruda-fusion[hf]'")
    if options.plot:
        _check_plot(options)
    settings = arguments.settings_from(options)
    if options.suite == "wide":
        settings = dataclasses.replace(settings, brief=True)
    device = choose_device(options.device)
    head = {**output.header(device, settings), "suite": options.suite}
    _save(options.json, head)  # now, so that a bad path wastes no work
    print(f"{options.suite} on {output.describe(head)}", flush=True)
    if options.suite in _LOOP_SUITES:
        return _run_loops(builders, device, settings, options.json, head)

    with contextlib.closing(Worker(device)) as worker:
        worker.warm_up()
        precompile(
            builders, _compiled_first(options.suite, settings), device, settings, options.jobs
        )
        if options.suite in _MODEL_SUITES:
            table, task = ModelTable(), _measure
        elif isinstance(figures := worker.run(throughput.measure, device), Failure):
            raise UsageError(f"cannot measure a copy on {device}: {figures.error}")
        else:
            kind = WideTable if options.suite == "wide" else KernelTable
            table, task = kind(settings, figures), _measure_for_floor
        for name, build in builders.items():
            result = worker.run(task, Workload(build, device), settings)
            if isinstance(result, Failure):
                table.add_failure(name, result.error)
            else:
                table.add(name, result)
            _save(options.json, head | table.data)
    table.finish()
    _save(options.json, head | table.data)
    if options.plot and table.data["results"]:
        plot.draw(head | table.data, options.plot)
    statuses = [entry["check"]["status"] for entry in table.data["results"].values()]
    return 1 if table.data["failures"] or "differs" in statuses else 0


def _check_plot(options):
    if options.suite not in ("kernels", "wide"):
        raise UsageError("--plot applies only to kernels and wide")
    if why := plot.why_not(options.plot):
        raise UsageError(why)


def _compiled_first(suite, settings):
    if suite in _MODEL_SUITES:
        # The matmuls that max-autotune picks on a shared GPU would stay in its cached graphs.
        return [peer for peer in settings.peers if peer != MAX_AUTOTUNE]
    return [FUSED, *settings.peers] if suite == "wide" else settings.peers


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


def _measure_for_floor(workload, settings):
    forget_sizes()
    result = _measure(workload, settings)
    result.bytes_moved -= traffic.bytes_never_read(workload.fresh())
    return result


def _save(path, data):
    if path is None:
        return
    try:
        path.write_text(json.dumps(data, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
