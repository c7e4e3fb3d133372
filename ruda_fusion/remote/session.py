"""One client's session: it takes each message apart, runs its commands, and makes the reply."""

import logging
import resource
import sys
from typing import Any

import torch
from torch import Tensor

from ruda_fusion import webgpu
from ruda_fusion.devices import DEVICES, device_for
from ruda_fusion.engine.memory import tensor_on
from ruda_fusion.remote import codec, kernels, protocol
from ruda_fusion.remote.memory import MAX_SLOTS, FailedSlot, SlotFailure, SlotMemory
from ruda_fusion.remote.store import ChunkStore
from ruda_fusion.remote.traces import ServedTrace, TraceExecutor
from ruda_fusion.remote.worker import ServerSettings
from ruda_fusion.replay.saved.encoding import encode_symbol
from ruda_fusion.replay.saved.errors import InvalidFile, expect, expect_integer, require
from ruda_fusion.trace.ops import Layout

# Beside its tensors and their scratch memory, a process needs this much for its code and threads.
OVERHEAD_BYTES = 2**32
# A client waits for the replies to these commands, and to no others.
_ANSWERED = "read", "measure", "get_state", "synchronize", "empty_cache", "count", "open"

_log = logging.getLogger(__name__)


def find_device(name: str | None) -> torch.device:
    """The device of this name, or `ValueError`. It makes no CUDA context, which takes memory."""
    if name and name.startswith(webgpu.NAME):
        try:
            return webgpu.device(name)
        except (ImportError, RuntimeError) as error:
            raise ValueError(str(error)) from None
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; use cpu, cuda, cuda:N or wgpu") from None
    if device.type not in DEVICES:
        raise ValueError(f"a server runs on {', '.join(DEVICES)} or wgpu, not on {device.type}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {device} here")
    return torch.device(device.type, device.index or 0)


def _limit_memory(device: torch.device, max_bytes: int | None) -> int:
    """Bound this process, scratch memory included. Returns the bytes that its tensors may have."""
    total = int(device_for(device).total_bytes)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        max_bytes = min(max_bytes or total, total)
        torch.cuda.set_per_process_memory_fraction(max_bytes / total, device)
        return max_bytes
    max_bytes = max_bytes or total // 2
    if sys.platform == "linux":
        bound, hard = 2 * max_bytes + OVERHEAD_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard == resource.RLIM_INFINITY or bound < hard:
            resource.setrlimit(resource.RLIMIT_DATA, (bound, hard))
    return max_bytes


class Session:
    """The state behind one client. Nothing in a message is trusted."""

    def __init__(self, settings: ServerSettings, device: torch.device) -> None:
        kernels.register(device)
        self._settings, self._device = settings, device_for(device)
        self._memory = SlotMemory(device, _limit_memory(device, settings.memory_bytes))
        self._executor = TraceExecutor(self._memory, settings.backend, settings.numerics)
        self._store = ChunkStore(settings.uploads, settings.store_bytes, settings.max_clients)
        self._traces: dict[int, ServedTrace] = {}
        # The raw bytes of the message that no command has taken yet, and those of the reply.
        self._given, self._returned = memoryview(b""), memoryview(b"")

    def reply_to(self, message: protocol.Buffer) -> bytes:
        (number,), self._returned = protocol.NUMBER.unpack_from(message), memoryview(b"")
        reply: dict[str, Any] = {}
        try:
            commands, self._given = protocol.unpack(message)
            for command in expect(commands, list):
                self._returned = memoryview(b"")
                reply = self._attempt(command)
            require(len(self._memory) <= MAX_SLOTS, f"it has more than {MAX_SLOTS} tensors")
        except ValueError as error:
            reply = {"refused": f"a message is not valid: {error!s:.300}"}
        if "error" in reply and (problem := self._device_problem()):
            reply = {"refused": f"its device has failed: {problem:.500}\n{reply['error']}"}
        return protocol.pack(number, reply, [self._returned])

    def _attempt(self, command: Any) -> dict[str, Any]:
        try:
            return {"value": self._execute(command)}
        except InvalidFile:
            raise
        except FailedSlot as failed:
            failure = failed.args[0]
        except Exception as error:
            _log.debug("a command has failed", exc_info=True)
            failure = SlotFailure.of(error)
            if command[0] not in _ANSWERED:
                self._executor.stray_failure = failure
        return {"error": failure.text, "is_out_of_memory": failure.is_out_of_memory}

    def _execute(self, command: Any) -> Any:
        memory, generator = self._memory, self._device.generator
        match command:
            case ["run", number, changes, dead]:
                self._trace(number).run(changes, {*codec.decode_ascending(dead)})
            case ["read", slot, start, count]:
                part = self._part(slot, start, count)
                self._raise_stray_failure()
                self._returned = memoryview(_host_array(part))
            case ["free", slots]:
                memory.free(codec.decode_ascending(slots))
            case ["define", number, form]:
                trace = ServedTrace(codec.decode_form(form, memory.device), self._executor)
                self._traces[expect_integer(number, 0, protocol.MAX_TRACES)] = trace
            case ["measure", number, changes, slots]:
                slots = [expect_integer(own, 1) for own in expect(slots, list)]
                layouts = self._trace(number).measure(changes, slots)
                return [[*own[:2], encode_symbol(own.dtype)] for own in layouts]
            case ["grow", slot, nbytes]:
                memory.grow(expect_integer(slot, 1), expect_integer(nbytes, 0))
            case ["write", slot, start, count, bool(keeps)]:
                require(expect_integer(count, 1) <= len(self._given), "a write lacks its bytes")
                data, self._given = self._given[:count], self._given[count:]
                self._write(slot, start, data)
                if keeps:
                    self._store.put(data)
            case ["recall", slot, start, str(digest)]:
                if found := self._store.get(_bytes_in(digest)):
                    self._write(slot, start, found)
                return bool(found)
            case ["seed", seed]:
                generator.manual_seed(expect_integer(seed, 0, 2**64))
            case ["get_state"]:
                self._returned = memoryview(_host_array(generator.get_state()))
            case ["set_state", str(state)]:
                generator.set_state(torch.tensor([*_bytes_in(state)], dtype=torch.uint8))
            case ["synchronize"]:
                self._device.synchronize()
                self._raise_stray_failure()
            case ["empty_cache"]:
                self._device.empty_cache()
            case ["count"]:
                self._device.synchronize()
                return self._executor.counts()
            case ["open"]:
                self._returned = memoryview(self._store.digests())
                return {
                    "name": self._device.name,
                    "is_gpu": self._device.has_streams,
                    "missing_types": list(map(encode_symbol, self._device.missing_types)),
                    "resume_seconds": self._settings.resume_seconds,
                    "stores": self._settings.store_bytes > 0,
                }
            case _:
                raise InvalidFile("it has a command that is not known")
        return None

    def _trace(self, number: Any) -> ServedTrace:
        require(expect(number, int) in self._traces, "it runs a trace that it has not defined")
        return self._traces[number]

    def _part(self, slot: Any, start: Any, count: Any) -> Tensor:
        """Some bytes of a slot."""
        end = expect_integer(start, 0) + expect_integer(count, 1, protocol.CHUNK_BYTES + 1)
        storage = self._memory[expect_integer(slot, 1)]
        require(end <= storage.nbytes(), "it reaches beyond a tensor's storage")
        return tensor_on(storage, Layout((count,), (1,), torch.uint8), start)

    def _write(self, slot: Any, start: Any, data: protocol.Buffer) -> None:
        """A slot that has failed or been freed takes nothing."""
        if expect(slot, int) in self._memory.storages:
            # A GPU has taken memory that is not pinned by the time this returns.
            source = torch.frombuffer(data, dtype=torch.uint8)
            self._part(slot, start, len(data)).copy_(source, non_blocking=True)

    def _raise_stray_failure(self) -> None:
        failure, self._executor.stray_failure = self._executor.stray_failure, None
        if failure:
            raise FailedSlot(failure)

    def _device_problem(self) -> str | None:
        """After a failed assertion, a GPU serves its process no more."""
        try:
            self._device.synchronize()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None


def _bytes_in(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise InvalidFile(f"{text!r:.40} is not hexadecimal") from None


def _host_array(part: Tensor) -> Any:
    """Always a copy, since the engine would no longer defer ops on memory that numpy has seen."""
    return part.to("cpu", copy=True).numpy()
