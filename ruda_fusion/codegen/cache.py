"""The kernel cache: compiled kernels, in memory and on disk.

A kernel's key is its source and options, the compiler's version and the target machine. CUDA
kernels are launched through the driver, so a process that finds them all here never imports Triton.
"""

from collections.abc import Callable, Sequence

from ruda_fusion import progress
from ruda_fusion.caching import store
from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.pool import compile_all
from ruda_fusion.trace.plan import Code

MAX_KERNELS_IN_MEMORY = 4096
# The part of the disk cache that holds kernels.
_SHELF = "kernels"


class KernelCache:
    """One backend's loaded kernels: an LRU cache in front of the disk cache."""

    def __init__(self) -> None:
        self._memory: Lru[str, Code] = Lru(MAX_KERNELS_IN_MEMORY)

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
        keys = [store.key_of(environment, s.options, s.text) for s in sources]
        distinct = dict(zip(keys, sources, strict=True))
        codes = {key: code for key in distinct if (code := self._memory.get(key))}
        stored = {key: store.read(_SHELF, key) for key in distinct if key not in codes}
        missing = [key for key, data in stored.items() if data is None]
        progress.count(kernels=len(missing))
        for at, data in compile_all(compile_, [distinct[key] for key in missing]):
            store.write(_SHELF, missing[at], data)
            stored[missing[at]] = data
            progress.count(compiled=1)
        for key, found in stored.items():
            assert found is not None
            codes[key] = self._memory[key] = load(distinct[key], found)
        return [codes[key] for key in keys], len(missing)
