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
import textwrap
import types
from typing import Any

import ruda_fusion
from ruda_fusion.cli.usage import Parser, UsageError
from ruda_fusion.engine.imports import ImportWatcher

# Python's own `-m` calls this. Unlike `run_module`, it leaves `__main__` in place afterwards.
_run_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(options: argparse.Namespace) -> int:
    """Run the program in this process, which then ends as it would under `python`.

    The program's threads and exit handlers run after this has returned. The summary follows them.
    """
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise UsageError("run needs a script, or -m and a module, or -c and code")
    if not (options.module or options.code) and not os.path.exists(program[0]):
        raise UsageError(f"no file {program[0]}")
    fusion = _Fusion(options)
    ImportWatcher(["torch"], fusion.start)
    atexit.register(fusion.report)
    try:
        _start(program, options)
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _start(program: list[str], options: argparse.Namespace) -> None:
    """Set up `__main__`, `sys.argv` and `sys.path` as `python` does, and run the program's body."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv, name, path = program, program[0], os.path.abspath(program[0])
    # Python has put the folder of our own command first, unless it was told to add none.
    own_folder = slice(0 if sys.flags.isolated or getattr(sys.flags, "safe_path", 0) else 1)
    if options.code:
        sys.path[own_folder] = [""][own_folder]
        sys.argv[0] = "-c"
        vars(main).update(__loader__=importlib.machinery.BuiltinImporter)
        source = textwrap.dedent(name) if sys.version_info >= (3, 14) else name
        exec(compile(source, "<string>", "exec", dont_inherit=True), vars(main))
    elif options.module:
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


class _Fusion:
    """Fusion from the moment at which the program imports torch, and its summary.

    Nothing imports torch sooner. A program may first set variables that torch reads as it loads,
    such as `OMP_NUM_THREADS`, or choose another torch through `sys.path`.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._process = options, os.getpid()
        # The program may change the working folder.
        self._output = options.output and options.output.absolute()
        self._context: Any = None
        self._has_started = False

    def start(self, *_: Any) -> None:
        """A mistake in the options ends the program, which must not take it for its own error."""
        if os.getpid() != self._process:
            return
        from ruda_fusion.cli.commands import check_output

        options, self._has_started = self._options, True
        try:
            if self._output:
                check_output(self._output)
            self._context = ruda_fusion.enable(
                backend=options.backend,
                numerics=options.numerics,
                autotune=options.autotune or None,
                lines=bool(self._output) or None,
            )
        except ValueError as error:
            Parser(prog="ruda-fusion").error(str(error))

    def report(self) -> None:
        """Print the summary, but not in a process that the program has forked.

        The program may have pointed `sys.stderr` at its own output.
        """
        if os.getpid() != self._process:
            return
        if not self._has_started:
            print("ruda-fusion: the program did not import torch", file=sys.__stderr__)
        elif self._context:
            from ruda_fusion.cli.commands import write_dump

            ruda_fusion.disable()
            print(f"ruda-fusion: {self._context.stats}", file=sys.__stderr__)
            if self._output:
                write_dump(self._context, self._output)
