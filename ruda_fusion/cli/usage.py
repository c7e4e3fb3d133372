"""What every command shares. It imports no torch, so that `run` can leave that to the program."""

import argparse
from typing import NoReturn


class UsageError(ValueError):
    """The user asked for something that cannot be run. The message is one line."""


class Parser(argparse.ArgumentParser):
    """An argument parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def add_context_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="as for fuse(); default: the best for the device")
    parser.add_argument("--numerics", default="eager", help="as for fuse(); default: eager")
    parser.add_argument("--autotune", action="store_true", help="as for fuse()")
