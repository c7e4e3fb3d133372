"""Before a card that this project has never run on is used, check some kernels on it.

The checks are in `trial.py`. They run in a child process, where a crash does no harm. The disk
cache remembers a pass. It remembers no failure, whose cause may be a GPU that was busy.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import torch

from ruda_fusion import progress
from ruda_fusion.caching import store
from ruda_fusion.caching.folders import cache_folder
from ruda_fusion.caching.package import source_digest
from ruda_fusion.codegen.backend import Obstacle

_SHELF = "trials"
MAX_SECONDS = 300
# The child process sets this, since it must use the card in order to try it.
is_trial = False


@functools.cache
def objection(index: int, fingerprint: str | None) -> Obstacle | None:
    """Why the GPU with this index must not be used, or None once it has passed."""
    key = store.key_of(fingerprint, torch.__version__, source_digest())
    if is_trial or (source_digest() and store.read(_SHELF, key) is not None):
        return None
    with progress.compiling():
        failure = _failure(f"cuda:{index}", "triton")
    if failure is None:
        store.write(_SHELF, key, b"")
        return None
    remedy = "if it was only busy, run `ruda-fusion doctor` while it is free"
    return Obstacle(f"kernels failed their trial on this GPU ({failure})", remedy)


def _failure(device: str, backend: str) -> str | None:
    # The child finds its modules where this process does.
    paths = [str(Path(__file__).parents[3]), *(os.path.abspath(own) for own in sys.path if own)]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "RUDA_FUSION_CACHE": str(cache_folder())}
    try:
        ended = subprocess.run(
            [sys.executable, "-m", "ruda_fusion.trial", device, backend],
            env=os.environ | settings,
            cwd=paths[0],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=MAX_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if ended.returncode == 0:
        return None
    return ended.stderr.strip().rpartition("\n")[2] or f"exit status {ended.returncode}"
