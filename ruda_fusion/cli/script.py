"""`run`: an unmodified script, as `python` would run it, with fusion on in every thread."""

import argparse
import runpy
import sys
import threading
import traceback
from pathlib import Path

import ruda_fusion
from ruda_fusion.cli.bench.workload import UsageError
from ruda_fusion.cli.commands import check_output, write_dump


def run(options: argparse.Namespace) -> int:
    """The exit status is the script's."""
    script = Path(options.script)
    if not script.is_file():
        raise UsageError(f"no file {script}")
    # The script may change the working folder.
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
    try:
        return _as_main(script, options.arguments)
    finally:
        ruda_fusion.disable()
        print(f"ruda-fusion: {context.stats}", file=sys.stderr)
        if output:
            write_dump(context, output)


def _as_main(script: Path, arguments: list[str]) -> int:
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    older = set(threading.enumerate())
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    for thread in set(threading.enumerate()) - older:
        # A pool's idle workers end only when Python does.
        target = getattr(thread, "_target", None) or type(thread)
        if not thread.daemon and not getattr(target, "__module__", "").startswith("concurrent."):
            thread.join()
    return 0
