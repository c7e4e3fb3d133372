"""The chunks that clients have uploaded, by their hashes. A damaged or missing one is only a miss.

Files appear whole, by renaming, so several sessions may share a folder without a lock.
"""

import contextlib
import logging
import os
import re
import tempfile
import time
from pathlib import Path

from ruda_fusion.remote.protocol import DIGEST_BYTES, Buffer, digest_of

# A client is told of so many chunks at most.
MAX_LISTED = 2**16
_NAME = re.compile(f"[0-9a-f]{{{2 * DIGEST_BYTES}}}")

_log = logging.getLogger(__name__)


class ChunkStore:
    """One session's view of a folder, which up to `sharers` sessions keep within `max_bytes`.

    What was used longest ago goes first. Within a session the later chunks count as the older,
    since weights come before data, and a model that is too large should keep its first part.
    """

    def __init__(self, folder: Path, max_bytes: int, sharers: int) -> None:
        self._folder = folder
        # A session writes this much between two looks at the folder, as each other one may.
        self._stride = max_bytes // (16 * sharers)
        self._max_bytes = max_bytes - (sharers - 1) * self._stride
        self._credit, self._is_full = 0, False
        self._stamp = time.time_ns()

    def digests(self) -> bytes:
        names = [path.name for *_, path in self._entries() if _NAME.fullmatch(path.name)]
        return bytes.fromhex("".join(names[-MAX_LISTED:]))

    def get(self, digest: bytes) -> bytearray | None:
        path = self._folder / digest.hex()
        with contextlib.suppress(OSError):
            if digest_of(data := bytearray(path.read_bytes())) == digest:
                self._touch(path)
                return data
            path.unlink()
        return None

    def put(self, data: Buffer) -> None:
        """Keep a chunk if there is room. Failing to do so only costs the next run time."""
        try:
            if not self._is_full and self._has_room_for(len(data)):
                self._write(data)
        except OSError as error:
            _log.warning("uploads are not stored: %s", error)
            self._is_full = True

    def _write(self, data: Buffer) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with open(handle, "wb") as file:
                file.write(data)
            os.replace(name, path := self._folder / digest_of(data).hex())
        finally:
            Path(name).unlink(missing_ok=True)
        self._touch(path)

    def _touch(self, path: Path) -> None:
        self._stamp -= 1000
        os.utime(path, ns=(self._stamp, self._stamp))

    def _has_room_for(self, nbytes: int) -> bool:
        if nbytes > self._credit:
            entries, wanted = self._entries(), max(nbytes, self._stride)
            room = self._max_bytes - sum(size for _, size, _ in entries)
            for used_at, size, path in entries:
                if room >= wanted or used_at >= self._stamp:
                    break
                path.unlink(missing_ok=True)
                room += size
            self._credit = min(room, wanted)
        self._is_full = nbytes > self._credit
        self._credit -= nbytes
        return not self._is_full

    def _entries(self) -> list[tuple[int, int, Path]]:
        """Each file's time of last use, bytes and path, the oldest first."""
        found = []
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
        return sorted(found)
