"""A client's uploads. A large one goes in chunks, and a chunk that the server has is only named."""

import time
from collections import deque
from typing import Any, NamedTuple

from tqdm import tqdm

from ruda_fusion.caching.lru import Lru
from ruda_fusion.remote.link import Exchange, Link
from ruda_fusion.remote.protocol import CHUNK_BYTES, DIGEST_BYTES, MAX_UNANSWERED, Buffer, digest_of

# A smaller chunk is neither stored nor looked up.
MIN_STORED_BYTES = 2**16
# Progress is shown once uploads have gone on for this long, and until they pause for as long.
PROGRESS_SECONDS = 0.5
MAX_SIZES = MAX_DIGESTS = 2**16


class Recall(NamedTuple):
    """A chunk that has been named. Its bytes are kept until the server says that it had them."""

    exchange: Exchange
    slot: int
    start: int
    data: bytes


class Uploads:
    """Sends the large tensors of one session."""

    def __init__(self, link: Link) -> None:
        self._link, link.on_idle = link, self._end_progress_if_idle
        # The digests of the chunks that the server is likely to have, or None if it stores nothing.
        self._stored: Lru[bytes, bool] | None = None
        self._recalls: deque[Recall] = deque()
        # For each size of tensor: how often ops had come between uploads, when it was first seen.
        self._sizes: Lru[int, int] = Lru(MAX_SIZES)
        self._phase = 1
        self._progress: Any = None
        self._active_at: float | None = None

    def use_store(self, digests: memoryview) -> None:
        self._stored = Lru(MAX_DIGESTS)
        for start in range(0, len(digests), DIGEST_BYTES):
            self._stored[bytes(digests[start : start + DIGEST_BYTES])] = True

    def write(self, slot: int, data: memoryview, is_parameter: bool) -> None:
        # A size that comes back after other work is a batch's. To look that up would cost each step
        # a round trip, and to store it would push the weights out.
        first_phase = self._sizes[len(data)] = self._sizes.get(len(data)) or self._phase
        stored = self._stored if is_parameter or first_phase == self._phase else None
        self._active_at = None
        if (progress := self._progress) is None:
            options = {"unit": "B", "unit_scale": True, "leave": stored is not None}
            progress = self._progress = tqdm(
                desc="ruda-fusion: uploading", delay=PROGRESS_SECONDS, disable=None, **options
            )
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            if stored is None or len(chunk) < MIN_STORED_BYTES:
                self._send(["write", slot, start, len(chunk), False], chunk)
            elif stored.get(digest := digest_of(chunk)):
                exchange = self._send(["recall", slot, start, digest.hex()], b"")
                self._recalls.append(Recall(exchange, slot, start, bytes(chunk)))
                self._settle(leave=MAX_UNANSWERED)
            else:
                self._send(["write", slot, start, len(chunk), True], chunk)
                stored[digest] = True
            progress.update(len(chunk))
        self._active_at = time.monotonic()

    def finish(self) -> None:
        """Other work is about to be sent, so each slot must have all its bytes."""
        self._link.counts["round_trips"] += any(not own.exchange.reply for own in self._recalls)
        self._settle(leave=0)
        self._phase += 1
        self._end_progress()

    def _send(self, command: list[Any], chunk: Buffer) -> Exchange:
        exchange = self._link.post([command], [chunk])
        self._link.flush()
        return exchange

    def _end_progress_if_idle(self) -> None:
        if (active_at := self._active_at) and time.monotonic() - active_at > PROGRESS_SECONDS:
            self._end_progress()

    def _end_progress(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.close()

    def _settle(self, leave: int) -> None:
        while len(self._recalls) > leave:
            exchange, slot, start, data = self._recalls[0]
            if not self._link.wait(exchange)[0].get("value"):
                self._send(["write", slot, start, len(data), True], data)
            self._recalls.popleft()
