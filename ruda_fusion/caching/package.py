"""A digest of the package's own source, for the keys of whatever that code has decided."""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ruda_fusion.caching import IMPORTED_NS

_FOLDER = Path(__file__).parent.parent
# A file's times may lag the clock by this much.
_TICK_NS = 20_000_000

_log = logging.getLogger(__name__)


@functools.cache
def source_digest() -> str | None:
    """The digest, or None if the files may not be the code that this process runs.

    That is so after an upgrade or an edit since the import, and for a package without its source.
    """
    digest, changes = hashlib.sha256(), {}
    try:
        for name in sorted(_source_files()):
            with open(os.path.join(_FOLDER, name), "rb", buffering=0) as file:
                digest.update(f"{name}\0".encode() + file.readall() + b"\0")
                changes[name] = os.fstat(file.fileno()).st_ctime_ns
    except OSError as error:
        _log.info("plans are not kept on disk, since the source cannot be read: %s", error)
        return None
    since = range(IMPORTED_NS - _TICK_NS, time.time_ns())
    if changed := [name for name, when in changes.items() if when in since]:
        _log.info("plans are not kept on disk, since %s has changed since the import", changed[0])
    return digest.hexdigest() if changes and not changed else None


def _source_files() -> Iterator[str]:
    """Their paths within the package. `Path.rglob` takes several times as long."""
    for folder, _, names in os.walk(_FOLDER):
        inner = os.path.relpath(folder, _FOLDER)
        yield from (os.path.join(inner, name) for name in names if name.endswith(".py"))
