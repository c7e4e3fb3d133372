"""The kernel cache: compiled kernels, in memory and on disk.

A kernel's key is its source and options, the compiler's version and the target machine. CUDA
kernels are launched through the driver, so a process that finds them all here never imports Triton.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence

from ruda_fusion import progress
from ruda_fusion.caching import store
from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen import pool
from ruda_fusion.codegen.backend import Source
from ruda_fusion.trace.plan import Code

MAX_KERNELS_IN_MEMORY = 4096
# The part of the disk cache that holds kernels.
_SHELF = "kernels"


class KernelCache:
    """One backend's loaded kernels: an LRU cache in front of the disk cache."""

    def __init__(self) -> None:
        self._memory: Lru[str, Code] = Lru(MAX_KERNELS_IN_MEMORY)

    def compile_ahead(self, sources: Sequence[Source], environment: str, tool: pool.Tool) -> None:
        """Have workers start on the kernels that no cache holds. It does not wait for them."""
        distinct = dict(zip(_keys(sources, environment), sources, strict=True))
        missing = (key for key in distinct if not (self._memory.get(key) or store.has(_SHELF, key)))
        pool.compile_ahead(tool, {key: distinct[key] for key in missing})

    def build(
        self,
        sources: Sequence[Source],
        environment: str,
        compile_: Callable[[Source], bytes],
        load: Callable[[Source, bytes], Code],
    ) -> tuple[list[Code], int]:
        """Return the loaded code for each source, and how many kernels had to be compiled.

        `environment` must name everything that a compiled kernel depends on, besides its source.
        """
        keys = _keys(sources, environment)
        distinct = dict(zip(keys, sources, strict=True))
        codes = {key: code for key in distinct if (code := self._memory.get(key))}
        stored = {key: store.read(_SHELF, key) for key in distinct if key not in codes}
        missing = {key: distinct[key] for key, data in stored.items() if data is None}
        progress.count(kernels=len(missing))
        for key, data in pool.compile_all(compile_, missing):
            store.write(_SHELF, key, data)
            stored[key] = data
            progress.count(compiled=1)
        for key, found in stored.items():
            assert found is not None
            codes[key] = self._memory[key] = load(distinct[key], found)
        return [codes[key] for key in keys], len(missing)


def _keys(sources: Sequence[Source], environment: str) -> list[str]:
    return [store.key_of(environment, source.options, _digest(source.text)) for source in sources]


@functools.lru_cache(maxsize=MAX_KERNELS_IN_MEMORY)
def _digest(text: str) -> str:
    """The layers of a model repeat their kernels, and each kernel is looked up several times."""
    return hashlib.sha256(text.encode()).hexdigest()
