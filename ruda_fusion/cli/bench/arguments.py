"""The command-line options that `ruda-fusion` and the benchmark suite share."""

import argparse

import torch

from ruda_fusion.cli.bench.measure import Settings
from ruda_fusion.cli.bench.timing import CALLS_PER_ROUND
from ruda_fusion.cli.usage import add_context_options

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda[:N] or a WebGPU adapter; default: cuda if there is one"
    )


def add_fusion_options(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    add_context_options(parser)


def add_timing_options(parser: argparse.ArgumentParser, rounds: int) -> None:
    parser.add_argument("--capture", action="store_true", help="time capture()'s replays too")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument(
        "--max-autotune", action="store_true", help="time torch.compile's max-autotune mode too"
    )
    parser.add_argument(
        "--reduce-overhead", action="store_true", help="time torch.compile with CUDA graphs too"
    )
    parser.add_argument(
        "--rounds", type=positive, default=rounds, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--calls",
        type=positive,
        metavar="N",
        help=f"calls in a round; default: {CALLS_PER_ROUND}, or fewer if they are slow",
    )


def settings_from(options: argparse.Namespace) -> Settings:
    """Return validated settings. The parser must have the context and the timing options."""
    settings = Settings(
        options.backend,
        options.numerics,
        options.compile,
        options.rounds,
        options.calls,
        options.max_autotune,
        autotune=options.autotune,
        capture=options.capture,
        reduce_overhead=options.reduce_overhead,
    )
    settings.validate()
    return settings
