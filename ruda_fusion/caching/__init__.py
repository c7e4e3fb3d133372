"""Bounded caches: in memory, for sizes that change, and on disk."""

import time

# The package imports this module first, so all of its source has been read since this time.
IMPORTED_NS = time.time_ns()
