"""The `ruda-fusion` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import ruda_fusion
from ruda_fusion.cli import script
from ruda_fusion.cli.usage import Parser, UsageError, add_context_options


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _parser(only_run=argv[:1] == ["run"])
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


def _parser(only_run: bool) -> Parser:
    """The other commands import torch, which `run` must leave to the program."""
    parser = Parser(
        prog="ruda-fusion", description="Run or time PyTorch code fused, and see what fused."
    )
    parser.add_argument("--version", action="version", version=ruda_fusion.__version__)
    subparsers = parser.add_subparsers(
        required=True, metavar="{run,bench,dump,warm,throughput,doctor,cache}"
    )

    run = subparsers.add_parser("run", help="run a script fused, and print a summary")
    add_context_options(run)
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="write a dump too")
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its own arguments"
    )
    run.set_defaults(run=script.run, numerics=None)

    if not only_run:
        from ruda_fusion.cli.parsers import add_commands

        add_commands(subparsers)
    return parser
