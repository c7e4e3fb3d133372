"""Run a kernel on as many threads as PyTorch uses.

Every thread calls it with one record: the next tile to take, the threads, and its arguments.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import torch

from ruda_fusion.codegen.threads import pool

# With fewer elements each, a thread is done before it has woken.
ELEMENTS_PER_THREAD = 2**15
_TYPES = {"P": ctypes.c_void_p, "q": ctypes.c_int64, "d": ctypes.c_double}


class Entry:
    def __init__(self, owner: object, address: int, options: Any) -> None:
        self._owner, self._options = owner, options
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        fields = [(f"p{at}", _TYPES[letter]) for at, letter in enumerate(f"qq{options['layout']}")]
        self._record = type("Record", (ctypes.Structure,), {"_fields_": fields})

    def __call__(self, storages: Sequence[Any], numbers: Sequence[int], scalars: Any) -> None:
        constant, factors = self._options["elements"]
        elements = constant * math.prod(numbers[at] for at in factors)
        threads = max(1, min(torch.get_num_threads(), elements // ELEMENTS_PER_THREAD))
        addresses = [storage.data_ptr() for storage in storages]
        record = ctypes.byref(self._record(0, threads, *addresses, *numbers, *scalars))
        if threads == 1:
            self._function(record)
        elif parallel := _openmp():
            # All of them, since the team would be made anew for each change of its size.
            parallel(self._function, record, torch.get_num_threads(), 0)
        else:
            others = [pool().submit(self._function, record) for _ in range(1, threads)]
            try:
                self._function(record)
            finally:
                wait(others)


@functools.cache
def _openmp() -> Any:
    """PyTorch's own team, whose threads would otherwise spin beside ours, if it has this entry."""
    if not torch.backends.openmp.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
