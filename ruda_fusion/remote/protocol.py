"""The messages between a client and a server, and their limits.

Each message has a number, and gets one reply with that number. A client keeps a message until it
has the reply, and a server keeps its latest replies. So after a drop, the client sends again what
is unanswered, and the server passes over what it has seen.

After the number come the length of a compressed JSON document, that document, and raw bytes. A
message's document is a list of commands, which `session.py` lists. A reply's is an object with a
`value`, an `error` that the client raises, or the reason for which the session is `refused`.
"""

import hashlib
import importlib.metadata
import json
import logging
import struct
import zlib
from collections.abc import Iterable
from typing import Any

import ruda_fusion

VERSION = 2

MAX_MESSAGE_BYTES, MAX_DOCUMENT_BYTES = 2**23, 2**24
# A tensor travels in pieces of this size.
CHUNK_BYTES = 2**20
# So many messages may be unanswered.
MAX_UNANSWERED = 32
# A session knows so many traces by number.
MAX_TRACES = 256
DIGEST_BYTES = 16

# The server pings this often. Either side drops a connection that has been silent for too long.
PING_SECONDS, SILENCE_SECONDS = 5, 20
CONNECT_SECONDS = 10
# The close code with which a server ends a session for good.
SESSION_OVER = 4000

# The headers of the opening request. The last has the number of the first reply that is wanted.
VERSIONS_HEADER, SESSION_HEADER, RESUME_HEADER = "Ruda-Versions", "Ruda-Session", "Ruda-Resume"

NUMBER, LENGTH = struct.Struct("<Q"), struct.Struct("<I")
Buffer = bytes | bytearray | memoryview

# At its debug level, websockets logs the token and the data. No setting reaches this logger.
SILENT = logging.Logger("websockets", logging.CRITICAL + 1)


def versions() -> str:
    """What must be the same on both sides. The ops and their arguments change with torch."""
    torch = ".".join(importlib.metadata.version("torch").split(".")[:2])
    return f"ruda-fusion {ruda_fusion.__version__} (protocol {VERSION}) with torch {torch}"


def keep_freed_blocks() -> None:
    """Make glibc keep the memory of one chunk for the next, and not fault new pages in each time.

    It keeps up to twice the largest block that it has had back. This one is never touched.
    """
    bytes(24 * CHUNK_BYTES)


def digest_of(data: Buffer) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def pack(number: int, document: Any, blobs: Iterable[Buffer] = ()) -> bytes:
    text = zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 1)
    return b"".join([NUMBER.pack(number), LENGTH.pack(len(text)), text, *blobs])


def unpack(message: Buffer) -> tuple[Any, memoryview]:
    """A message's document and its raw bytes. Raises `ValueError` if it is garbled."""
    view, start = memoryview(message), NUMBER.size + LENGTH.size
    try:
        end = start + LENGTH.unpack_from(view, NUMBER.size)[0]
        inflater = zlib.decompressobj()
        text = inflater.decompress(view[start:end], MAX_DOCUMENT_BYTES)
        if not inflater.eof:
            raise ValueError(f"it is cut short, or has over {MAX_DOCUMENT_BYTES >> 20} MB of JSON")
        return json.loads(text), view[end:]
    except (struct.error, zlib.error):
        raise ValueError("it is garbled") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
