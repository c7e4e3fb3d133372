"""Cached answers on disk. Each shelf is bounded, and a stale or damaged entry is only a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from ruda_fusion.program.folders import cache_folder

# In each of a shelf's 256 folders, so that trimming one never has much to look at.
FILES_PER_FOLDER = 128
_DIGEST_BYTES = 32


def key_of(*parts: object) -> str:
    """`parts` name all that an answer depends on."""
    return _digest(repr(parts).encode()).hex()


def read(shelf: str, key: str) -> bytes | None:
    try:
        content = _path(shelf, key).read_bytes()
    except OSError:
        return None
    data = content[_DIGEST_BYTES:]
    return data if content[:_DIGEST_BYTES] == _digest(data) else None


def write(shelf: str, key: str, data: bytes) -> None:
    path = _path(shelf, key)
    # A cache that cannot be written costs the next process time, and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(data) + data)
        os.replace(file.name, path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-FILES_PER_FOLDER]:
            old.unlink()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _path(shelf: str, key: str) -> Path:
    return cache_folder() / shelf / key[:2] / key[2:]
