"""On disk: a safetensors file of constants, with the graphs as JSON in its metadata."""

import errno
import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.devices import device_for
from ruda_fusion.engine.memory import as_bytes, storage_of
from ruda_fusion.replay.saved import validation
from ruda_fusion.replay.saved.attention import portable
from ruda_fusion.replay.saved.decoding import Decoder
from ruda_fusion.replay.saved.encoding import encode
from ruda_fusion.replay.saved.errors import InvalidFile, TooIntricate, expect, require
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.signatures import distinct
from ruda_fusion.replay.saved.trimming import trimmed

FORMAT, VERSION = "ruda-fusion graph", 2
MAX_HEADER_BYTES = 2**25
MAX_GRAPHS = 64


def save(path: str | os.PathLike[str], graphs: Sequence[Saved]) -> None:
    """What it writes can be loaded, and the file is whole or as it was."""
    from safetensors.torch import save_file

    try:
        try:
            tensors, metadata = _contents(graphs)
        except TooIntricate:
            tensors, metadata = _contents([(graph.as_recorded(), held) for graph, held in graphs])
    except ValueError as error:
        raise ValueError(f"cannot save this function: {error}") from None
    _write_whole(Path(path), lambda partial: save_file(tensors, partial, metadata))


def _contents(graphs: Sequence[Saved]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata. It has the oldest version that can hold these graphs."""
    names: dict[UntypedStorage, str] = {}
    graphs = trimmed([(portable(graph), held) for graph, held in distinct(graphs)])
    encoded = [encode(graph, _name_constants(graph, held, names)) for graph, held in graphs]
    tensors = {name: as_bytes(storage).cpu() for storage, name in names.items()}
    sums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps({"checksums": sums, "graphs": encoded}, separators=(",", ":"))
    require(len(text) < MAX_HEADER_BYTES // 2, "it has too many steps")
    _decode(text, {name: len(tensor) for name, tensor in tensors.items()}, graphs[0][0].device)
    has_complex_number = '{"complex":' in text
    version = "2" if has_complex_number or any(graph.is_general for graph, _ in graphs) else "1"
    checksum = str(zlib.crc32(text.encode()))
    return tensors, {"format": FORMAT, "version": version, "checksum": checksum, "document": text}


def _write_whole(path: Path, write: Callable[[Path], None]) -> None:
    """Put a finished file in the path's place, with the links, mode and owner that `open` keeps."""
    old = path.stat() if path.exists() else None
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path = Path(os.path.realpath(path)) if not old or path.is_file() else path
    # Renaming would cut a file off from its other names, and cannot reach a pipe.
    is_replaced = not old or (
        path.is_file() and old.st_nlink == 1 and os.access(path.parent, os.W_OK)
    )
    with tempfile.TemporaryDirectory(
        prefix=".", dir=path.parent if is_replaced else None
    ) as folder:
        (partial := Path(folder, "partial")).touch()
        mode = (old or partial.stat()).st_mode
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
            try:
                if old and is_replaced:
                    shutil.chown(partial, old.st_uid, old.st_gid)
            except PermissionError:
                is_replaced = False
            if not is_replaced:
                with path.open("wb") as target:
                    return shutil.copyfileobj(file, target)
        partial.chmod(stat.S_IMODE(mode))
        partial.replace(path)


def _name_constants(
    graph: SavedGraph, held: Mapping[int, UntypedStorage], names: dict[UntypedStorage, str]
) -> dict[int, str]:
    slots = sorted(graph.used & held.keys())
    return {slot: names.setdefault(held[slot], f"constant{len(names)}") for slot in slots}


def load(path: str | os.PathLike[str], device: torch.device) -> list[Saved]:
    from safetensors import SafetensorError, safe_open

    try:
        _check_size(Path(path), device)
        with safe_open(path, "pt") as file:
            text = _document(file.metadata() or {})
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            flat = (s.get_dtype() == "U8" and len(s.get_shape()) == 1 for s in slices.values())
            require(all(flat), "a constant is not a row of bytes")
            sums, graphs = _decode(text, {n: s.get_shape()[0] for n, s in slices.items()}, device)
            storages = {}
            for name in {name for _, held in graphs for name in held.values()}:
                # A copy, since the library maps the file, and that may change or be cut short.
                tensor = file.get_tensor(name).clone()
                require(_checksum(tensor) == sums.get(name), "a constant is damaged")
                storages[name] = storage_of(tensor.to(device))
    except SafetensorError as error:
        raise ValueError(
            f"cannot load {path}: it is damaged, or no saved graph ({error!s:.200})"
        ) from None
    except InvalidFile as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return [
        (graph, {slot: storages[name] for slot, name in held.items()}) for graph, held in graphs
    ]


def _check_size(path: Path, device: torch.device) -> None:
    status = path.stat()
    require(stat.S_ISREG(status.st_mode), "it is not a regular file")
    require(
        status.st_size <= device_for(device).total_bytes,
        f"it is larger than the memory of {device}",
    )
    with path.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")
    require(header < status.st_size, "it is damaged, or no saved graph")
    require(header <= MAX_HEADER_BYTES, f"its header is larger than {MAX_HEADER_BYTES >> 20} MB")


def _document(metadata: Mapping[str, str]) -> str:
    require(metadata.get("format") == FORMAT, "it is no saved graph")
    version = metadata.get("version", "")
    require(
        version in map(str, range(1, VERSION + 1)),
        f"it has format version {version!r:.20}, and this ruda-fusion reads up to {VERSION}; "
        "upgrade it",
    )
    text = metadata.get("document", "")
    require(metadata.get("checksum") == str(zlib.crc32(text.encode())), "its graph is damaged")
    return text


def _decode(
    text: str, constants: Mapping[str, int], device: torch.device
) -> tuple[dict[str, Any], list[tuple[SavedGraph, dict[int, str]]]]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidFile("its graph is not valid JSON") from None
    encoded = expect(expect(document, dict).get("graphs"), list)
    require(0 < len(encoded) <= MAX_GRAPHS, f"it has {len(encoded)} graphs")
    graphs = []
    for data in encoded:
        decoder = Decoder(data, constants, device)
        graphs.append((graph := decoder.graph(), decoder.held))
        validation.check_device(graph)
        validation.validate(graph)
    return expect(document.get("checksums"), dict), graphs


def _checksum(tensor: Tensor) -> int:
    """DLPack leaves the storage resizable, which `numpy()` does not."""
    return zlib.crc32(np.from_dlpack(tensor).data)
