"""The arguments of every command but `run` and `serve`."""

import argparse
from pathlib import Path
from typing import Any

from ruda_fusion.cli import commands, upkeep
from ruda_fusion.cli.bench import arguments
from ruda_fusion.cli.bench.hub import HubOptions
from ruda_fusion.cli.bench.targets import FUNCTIONS, TARGETS


def add_commands(subparsers: Any) -> None:
    bench = subparsers.add_parser("bench", help="check TARGET against eager, and time both")
    _add_target(bench)
    arguments.add_timing_options(bench, rounds=5)
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.set_defaults(run=commands.bench)

    dump = subparsers.add_parser("dump", help="write the ops and kernels of one call to a file")
    _add_target(dump)
    dump.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="format by suffix"
    )
    dump.add_argument("--profile", action="store_true", help="warm up, then time each kernel")
    dump.set_defaults(run=commands.dump)

    warm = subparsers.add_parser("warm", help="fill the disk cache for TARGET, without running it")
    _add_target(warm)
    warm.add_argument(
        "--run",
        dest="really",
        action="store_true",
        help="run TARGET for real, which also reaches the replays of a training step",
    )
    warm.set_defaults(run=commands.warm)

    throughput = subparsers.add_parser("throughput", help="measure the device's limits")
    arguments.add_device_option(throughput)
    throughput.add_argument("--json", action="store_true", help="print JSON in place of the table")
    throughput.set_defaults(run=commands.throughput)

    doctor = subparsers.add_parser("doctor", help="build the engine, and say what is in use")
    doctor.set_defaults(run=upkeep.doctor)

    cache = subparsers.add_parser("cache", help="look at the disk cache, or empty it")
    actions = cache.add_subparsers(required=True, metavar="{info,clear}")
    actions.add_parser("info", help="what it holds").set_defaults(run=upkeep.cache_info)
    actions.add_parser("clear", help="remove all of it").set_defaults(run=upkeep.cache_clear)


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=f"{TARGETS}. A function must {FUNCTIONS}")
    arguments.add_fusion_options(parser)
    hub = parser.add_argument_group("inputs of hf:MODEL")
    for flag, default in (("--batch", HubOptions.batch), ("--length", HubOptions.length)):
        hub.add_argument(flag, type=arguments.positive, metavar="N", help=f"default: {default}")
    hub.add_argument(
        "--dtype", choices=arguments.DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU"
    )
