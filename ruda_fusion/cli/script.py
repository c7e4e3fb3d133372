"""`run`: an unmodified script or module, as `python` would run it, fused in every thread."""

import argparse
import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import ruda_fusion
from ruda_fusion.cli.bench.workload import UsageError
from ruda_fusion.cli.commands import check_output, write_dump

# Python's own `-m` calls this. Unlike `run_module`, it leaves `__main__` in place afterwards.
_run_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(options: argparse.Namespace) -> int:
    """Run the program in this process, which then ends as it would under `python`.

    The program's threads and exit handlers run after this has returned. The summary follows them.
    """
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise UsageError("run needs a script, or -m and a module")
    if not options.module and not os.path.exists(program[0]):
        raise UsageError(f"no file {program[0]}")
    # The program may change the working folder.
    output = options.output and check_output(options.output).absolute()
    try:
        context = ruda_fusion.enable(
            backend=options.backend,
            numerics=options.numerics,
            autotune=options.autotune or None,
            lines=bool(output) or None,
        )
    except ValueError as error:
        raise UsageError(str(error)) from error
    atexit.register(_report, context, output, os.getpid())
    try:
        _start(program, options.module)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _start(program: list[str], is_module: bool) -> None:
    """Set up `__main__`, `sys.argv` and `sys.path` as `python` does, and run the program's body."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv, name, path = program, program[0], os.path.abspath(program[0])
    # Python has put the folder of our own command first, unless it was told to add none.
    own_folder = slice(0 if sys.flags.isolated or getattr(sys.flags, "safe_path", 0) else 1)
    if is_module:
        sys.path[own_folder] = [os.getcwd()][own_folder]
        sys.argv[0] = "-m"
        _run_as_main(name)
    elif pkgutil.get_importer(path):  # a folder or a zip file, with a __main__.py
        sys.path[own_folder] = [path]
        _run_as_main("__main__", alter_argv=False)
    else:
        sys.path[own_folder] = [os.path.dirname(os.path.realpath(path))][own_folder]
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _report(context: Any, output: Path | None, process: int) -> None:
    """Print the summary, but not in a process that the program has forked."""
    if os.getpid() == process:
        ruda_fusion.disable()
        print(f"ruda-fusion: {context.stats}", file=sys.stderr)
        if output:
            write_dump(context, output)
