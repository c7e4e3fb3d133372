"""Where built things are kept. They are code, so nobody else may be able to have written them."""

import os
import stat
import tempfile
from pathlib import Path

# The two parts of the cache folder, for kernels and tuning results and for builds of the engine.
# Whatever else is in that folder is not ours.
STORE, ENGINE = "store", "recorder"


def cache_folder() -> Path:
    if chosen := os.environ.get("RUDA_FUSION_CACHE", "").strip():
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ruda-fusion"


def make_private(folder: Path) -> None:
    """Make a folder of the cache, and those above it. Existing ones keep their permissions."""
    if folder != cache_folder() and not folder.parent.is_dir():
        make_private(folder.parent)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def is_trusted(file: os.stat_result) -> bool:
    """Whether only this user, or the superuser, can write to a file. Windows has no such bits."""
    if not hasattr(os, "geteuid"):
        return True
    return file.st_uid in (os.geteuid(), 0) and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def why_not_writable(part: str) -> str | None:
    """Why no file can be made in this part of the cache, or None if one can."""
    try:
        make_private(cache_folder() / part)
        with tempfile.TemporaryFile(dir=cache_folder() / part, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        return f"it cannot be written ({error.strerror})"
    return None
