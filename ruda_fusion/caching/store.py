"""Cached answers on disk. An entry that is stale, damaged or somebody else's is only a miss.

Entries appear whole, by renaming, so processes need no lock and may die at any moment.
"""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path

from ruda_fusion.caching.folders import STORE, cache_folder, is_trusted, make_private

DEFAULT_SIZE = "1G"
# Keys spread evenly over the folders. Each has its share of the size, so trimming looks at little.
_FOLDERS = 256
_BLOCK_BYTES = 4096
_DIGEST_BYTES = 32

_log = logging.getLogger(__name__)


def key_of(*parts: object) -> str:
    """The key of an answer. `parts` must name all that the answer depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(shelf: str, key: str) -> bytes | None:
    path = _path(shelf, key)
    try:
        with path.open("rb") as file:
            content = file.read() if is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    data = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != _digest(key, data):
        _log.info("%s is damaged, or others can write to it", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # what was used longest ago goes first
    return data


def has(shelf: str, key: str) -> bool:
    """Whether there is an entry. It may still be damaged."""
    return os.path.exists(_path(shelf, key))


def write(shelf: str, key: str, data: bytes) -> None:
    """Store an entry if possible.

    Failing to do so costs the next process time, and nothing else.
    """
    path, content, share = _path(shelf, key), _digest(key, data) + data, max_bytes() // _FOLDERS
    if (room := share - _on_disk(len(content))) < 0:
        return
    try:
        make_private(path.parent)
        _trim(path.parent, room)
        _write_whole(path, content)
    except OSError as error:
        _log.info("cannot write to the disk cache: %s", error)


def max_bytes() -> int:
    """The size to which the user has limited the cache."""
    text = os.environ.get("RUDA_FUSION_CACHE_SIZE", "").strip() or DEFAULT_SIZE
    found = re.fullmatch(r"0|([0-9]+) ?([MG])B?", text.upper())
    if not found:
        raise ValueError(f"RUDA_FUSION_CACHE_SIZE is {text!r}; use a size like 500M or 2G, or 0")
    return int(found[1] or 0) * (2**20 if found[2] == "M" else 2**30)


def usage() -> dict[str, list[int]]:
    """The bytes of each entry, by its shelf. A write that never finished is on the shelf `part`."""
    shelves: dict[str, list[int]] = {}
    for folder in (cache_folder() / STORE).glob("*"):
        for _, nbytes, path in _entries(folder):
            shelves.setdefault(path.suffix[1:], []).append(nbytes)
    return shelves


def _write_whole(path: Path, content: bytes) -> None:
    handle, name = tempfile.mkstemp(".part", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def _trim(folder: Path, room: int) -> None:
    for _, nbytes, path in sorted(_entries(folder), reverse=True):
        if (room := room - nbytes) < 0:
            path.unlink(missing_ok=True)


def _entries(folder: Path) -> list[tuple[int, int, Path]]:
    """Each entry's time of last use, bytes and path. Another process may be removing some."""
    found = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            found.append((status.st_mtime_ns, _on_disk(status.st_size), path))
    return found


def _on_disk(nbytes: int) -> int:
    return max(1, -(-nbytes // _BLOCK_BYTES)) * _BLOCK_BYTES


def _digest(key: str, data: bytes) -> bytes:
    """An entry's checksum. It covers the key, so an entry under another's name is damaged too."""
    return hashlib.sha256(key.encode() + data).digest()


def _path(shelf: str, key: str) -> Path:
    return cache_folder() / STORE / key[:2] / f"{key[2:]}.{shelf}"
