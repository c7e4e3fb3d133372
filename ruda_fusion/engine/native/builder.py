"""Run a compiler so that its output appears whole or not at all, and once for many processes.

As a script, it outlives the program that started it. It imports nothing of the package.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def build(target: Path, command: Sequence[str]) -> None:
    """Leaves either the target, or the compiler's complaint beside it with the suffix `.log`."""
    import fcntl

    log = target.with_suffix(".log")
    with target.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists() or log.exists():
            return
        output = Path(scratch, target.name)
        done = subprocess.run([*command, "-o", output], capture_output=True, check=False)
        if done.returncode == 0:
            output.chmod(0o755)
            Path(shutil.copy(output, target.with_suffix(".part"))).replace(target)
        elif done.returncode > 0:  # one that was killed may succeed next time
            log.write_bytes(done.stdout + done.stderr)


if __name__ == "__main__":
    os.nice(19)
    build(Path(sys.argv[1]), sys.argv[2:])
