"""A digest of the package's own source, for the keys of whatever that code has decided."""

import functools
import hashlib
import logging
import time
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
    digest, paths = hashlib.sha256(), sorted(_FOLDER.rglob("*.py"))
    try:
        for path in paths:
            digest.update(f"{path.relative_to(_FOLDER)}\0".encode() + path.read_bytes() + b"\0")
        since = range(IMPORTED_NS - _TICK_NS, time.time_ns())
        changed = [path for path in paths if path.stat().st_ctime_ns in since]
    except OSError as error:
        _log.info("plans are not kept on disk, since the source cannot be read: %s", error)
        return None
    if changed:
        _log.info("plans are not kept on disk, since %s has changed since the import", changed[0])
    return digest.hexdigest() if paths and not changed else None
