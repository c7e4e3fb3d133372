"""The `ruda-fusion` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import ruda_fusion
from ruda_fusion.cli import script, serve
from ruda_fusion.cli.usage import Parser, UsageError, add_context_options


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _parser(without_torch=argv[:1] in (["run"], ["serve"]))
    options = parser.parse_args(_detach_program(parser, argv) if argv[:1] == ["run"] else argv)
    try:
        return options.run(options)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


def _detach_program(parser: Parser, argv: list[str]) -> list[str]:
    """The words with `-mNAME` or `-cCODE` split in two, unless it is the program's argument."""
    for at, word in enumerate(argv):
        if word[:2] in ("-m", "-c") and word[2:] and not parser.parse_args(argv[:at]).program:
            return [*argv[:at], word[:2], word[2:], *argv[at + 1 :]]
    return argv


def _parser(without_torch: bool) -> Parser:
    """Most commands import torch, which `run` leaves to the program, and `serve` to workers."""
    parser = Parser(
        prog="ruda-fusion", description="Run or time PyTorch code fused, and see what fused."
    )
    parser.add_argument("--version", action="version", version=ruda_fusion.__version__)
    subparsers = parser.add_subparsers(
        required=True, metavar="{run,serve,bench,dump,warm,throughput,doctor,cache}"
    )

    run = subparsers.add_parser("run", help="run a script fused, and print a summary")
    add_context_options(run)
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="write a dump too")
    kind = run.add_mutually_exclusive_group()
    kind.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    kind.add_argument("-c", dest="code", action="store_true", help="SCRIPT is Python code")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its own arguments"
    )
    run.set_defaults(run=script.run, numerics=None)
    serve.add_command(subparsers)

    if not without_torch:
        from ruda_fusion.cli.parsers import add_commands

        add_commands(subparsers)
    return parser
