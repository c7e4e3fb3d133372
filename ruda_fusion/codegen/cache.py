"""Built kernels, in memory and on disk. Both are bounded, and a stale entry is only a miss."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ruda_fusion.codegen.backend import Source
from ruda_fusion.program.folders import cache_folder
from ruda_fusion.program.lru import Lru
from ruda_fusion.program.plan import Code

KERNELS_IN_MEMORY = 4096
# In each of 256 folders, so that trimming one never has much to look at.
FILES_PER_FOLDER = 128
_DIGEST_BYTES = 32


class KernelCache:
    def __init__(self) -> None:
        self._memory: Lru[str, Code] = Lru(KERNELS_IN_MEMORY)

    def build(
        self,
        sources: Sequence[Source],
        environment: str,
        compile_: Callable[[Source], bytes],
        load: Callable[[Source, bytes], Code],
    ) -> tuple[list[Code], int]:
        """`environment` names all that a compiled kernel depends on, besides its source."""
        keys = [_digest(f"{environment}\n{s.options}\n{s.text}".encode()).hex() for s in sources]
        distinct = dict(zip(keys, sources, strict=True))
        codes = {key: code for key in distinct if (code := self._memory.get(key))}
        stored = {key: _read(key) for key in distinct if key not in codes}
        missing = [key for key, data in stored.items() if data is None]
        compiled = dict(zip(missing, _each(compile_, [distinct[k] for k in missing]), strict=True))
        for key, data in compiled.items():
            _write(key, data)
        for key, found in stored.items():
            codes[key] = self._memory[key] = load(distinct[key], found or compiled[key])
        return [codes[key] for key in keys], len(missing)


def _each(compile_: Callable[[Source], bytes], sources: list[Source]) -> list[bytes]:
    if len(sources) < 2:
        return list(map(compile_, sources))
    with ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1)) as pool:
        return list(pool.map(compile_, sources))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _path(key: str) -> Path:
    return cache_folder() / "kernels" / key[:2] / key[2:]


def _read(key: str) -> bytes | None:
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    data = content[_DIGEST_BYTES:]
    return data if content[:_DIGEST_BYTES] == _digest(data) else None


def _write(key: str, data: bytes) -> None:
    path = _path(key)
    # A cache that cannot be written costs the next process time, and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(data) + data)
        os.replace(file.name, path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-FILES_PER_FOLDER]:
            old.unlink()
