"""Have PyTorch to oneself for a moment, as capturing a CUDA graph needs. See `cpp/gate.h`."""

import sys
import time
from collections.abc import Callable

from ruda_fusion.engine import binary
from ruda_fusion.engine.barriers import Pause

# The engine sees other threads' ops only while a scope is open. An op that began before then has
# this long to get past its checks.
GRACE_SECONDS = 0.005
# Another thread's op may be waiting for this thread, so there is a limit to the wait for it.
PATIENCE_SECONDS = 1.0


def run_alone(work: Callable[[], None]) -> bool:
    """Do some work while other threads' ops wait. False means that one of those would not end."""

    def close_the_gate() -> bool:
        if len(sys._current_frames()) > 1:
            time.sleep(GRACE_SECONDS)
        return binary.module.call_alone(work, PATIENCE_SECONDS)

    return Pause.call(close_the_gate, (), {})
