"""The runtime of the `wgpu` device: its slots' buffers, its plan loop, and its generator."""

import hashlib
import os
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.codegen.wgsl import WgslBackend
from ruda_fusion.codegen.wgsl.workgroups import Abilities
from ruda_fusion.compiler import warn_of
from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.tensors.runtime import PlanRun, Runtime
from ruda_fusion.tensors.traces import TraceForm, TraceRun, assemble
from ruda_fusion.trace.ops import Layout
from ruda_fusion.webgpu.calls import is_known
from ruda_fusion.webgpu.launches import Launcher
from ruda_fusion.webgpu.memory import BufferPool
from ruda_fusion.webgpu.plans import Planner
from ruda_fusion.webgpu.probe import sound_shortcuts

# More buffers in one kernel would only make it slow to compile.
MAX_BINDINGS = 32
SUBGROUPS = "subgroup"
# The generator's state is its seed, and the number of calls that have drawn since.
_STATE = struct.Struct("<QQ")


class WebGpuRuntime(Runtime):
    """One adapter. An op that cannot run fails the slots that it writes."""

    # Its results are laid out, and rounded, as the CPU's are.
    is_gpu = False
    missing_types = torch.float64, torch.complex128
    reports_plans = True

    def __init__(self, adapter: Any) -> None:
        self.name, self._process = f"WebGPU on {adapter.info['device']}", os.getpid()
        features = {SUBGROUPS} & adapter.features
        gpu = adapter.request_device_sync(required_features=[*features])
        self._launcher = Launcher(gpu)
        self._pool = BufferPool(gpu, self._launcher.release_buffers)
        self.max_bytes = self._pool.max_bytes
        bindings = min(gpu.limits["max-storage-buffers-per-shader-stage"], MAX_BINDINGS)
        is_software = adapter.info["adapter_type"] == "CPU"
        abilities = Abilities(bool(features), sound_shortcuts(gpu), is_software)
        self._planner = Planner(WgslBackend(bindings, abilities))
        self._buffers: dict[int, Any] = {}
        self._failures: dict[int, Exception] = {}
        self._seed = self._draws = self._launches = 0

    def knows(self, func: Any) -> bool:
        return is_known(func)

    def takes(self, step: RecordedOp) -> bool:
        self.check_types(step)
        return self._planner.ops.takes(step)

    # Running.

    def run(self, run: TraceRun, dead: Sequence[int]) -> PlanRun | None:
        inputs, kept = run.slots[: len(run.form.inputs)], run.slots[len(run.form.inputs) :]
        failure, ran = next(filter(None, map(self._failures.get, inputs)), None), None
        try:
            if failure is None:
                ran = self._run(run)
        except Exception as error:
            failure = error.with_traceback(None)
        if failure is not None and len(run.form.steps) > 1:
            self._run_op_by_op(run)
            # Limits raise a RuntimeError, and each op alone may fit. Anything else is our fault.
            if not isinstance(failure, RuntimeError):
                warn_of(failure)
        elif failure is not None:
            written = (inputs[run.form.inputs.index(own)] for own in _written_slots(run.form))
            self._failures.update(dict.fromkeys((*kept, *written), failure))
        self.free(dead)
        return ran

    def _run_op_by_op(self, run: TraceRun) -> None:
        """So only what depends on an op that fails is lost. Temporaries get negative slots."""
        slots = dict(zip((*run.form.inputs, *run.form.kept), run.slots, strict=True))
        steps = [
            step._replace(slots=[slots.get(own, -own) for own in step.slots])
            for step in run.steps()
        ]
        last_use = {slot: step for step in steps for slot in step.slots if slot < 0}
        for step in steps:
            dead = [slot for slot in step.slots if last_use.get(slot) is step]
            self.run(assemble(run.form.settings, [step], bool), dead)

    def _run(self, run: TraceRun) -> PlanRun | None:
        self._check_process()
        compiled_before = self._planner.new_kernels
        prepared = self._planner.prepare(run)
        if prepared.plan is None:
            return None
        local = zip((*run.form.inputs, *run.form.kept), run.slots, strict=True)
        slots = {prepared.buffers[own]: slot for own, slot in local if own in prepared.buffers}
        buffers = {at: self._buffers[slot] for at, slot in slots.items() if slot in self._buffers}
        template, made = prepared.plan.template, dict[int, Any]()
        try:
            # Whatever may fail comes before the first launch, so no input is left half written.
            if not prepared.launches:
                prepared.launches.extend(self._launcher.prepare(prepared.plan))
            # Temporaries come first, so that each run gets the same ones, and their bind groups.
            for buffer, size in sorted(template.allocations, key=lambda own: own[0] in slots):
                made[buffer] = self._pool.take(prepared.plan.numbers[size])
            scalars = prepared.scalars_for(run.floats, self._next_key)
            self._launcher.launch(prepared.launches, buffers | made, scalars)
            self._launches += len(prepared.launches)
            self._buffers.update((slots[at], made.pop(at)) for at in slots.keys() & made.keys())
        finally:
            for buffer in made.values():
                self._pool.give_back(buffer)
        new_kernels = self._planner.new_kernels - compiled_before
        return PlanRun(prepared.trace, template, prepared.positions, slots, new_kernels)

    def run_for_layouts(self, run: TraceRun, slots: Sequence[int]) -> list[Layout]:
        raise NotImplementedError("no known op has a shape that depends on data")

    def submit(self) -> None:
        self._check_process()
        self._launcher.submit()

    def synchronize(self) -> None:
        self._check_process()
        self._launcher.wait()
        self._raise_for_bad_indices()

    def _raise_for_bad_indices(self) -> None:
        if self._launcher.take_failure():
            raise IndexError(
                "an index was out of range, or sampling weights were no distribution, in an op on "
                "wgpu since the last read; the results of that op are not to be used"
            )

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a forked process cannot use wgpu; start it with the 'spawn' method")

    # Memory.

    def free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._failures.pop(slot, None)
            if (buffer := self._buffers.pop(slot, None)) is not None:
                self._pool.give_back(buffer)

    def grow(self, slot: int, nbytes: int) -> None:
        """The new bytes are whatever the buffer held. They are this process's own."""
        self._check_process()
        old = self._buffers.get(slot)
        if old is None or old.size < nbytes:
            self._buffers[slot] = self._pool.take(nbytes)
            if old is not None:
                self._launcher.copy(old, self._buffers[slot])
                self._pool.give_back(old)

    def write(self, slot: int, data: memoryview, is_parameter: bool) -> None:
        self._launcher.write(self._buffers[slot], data)

    def read(self, slot: int, start: int, into: memoryview) -> None:
        self._check_process()
        if failure := self._failures.get(slot):
            kind = (
                torch.OutOfMemoryError
                if isinstance(failure, torch.OutOfMemoryError)
                else RuntimeError
            )
            raise kind(f"this tensor was never computed: {failure}") from failure
        self._launcher.read(self._buffers[slot], start, into)
        self._raise_for_bad_indices()

    def empty_cache(self) -> None:
        self._pool.empty()

    def counts(self) -> dict[str, int]:
        return {
            "kernels": self._launches,
            "compiled": self._planner.new_kernels,
            "submissions": self._launcher.submissions,
            "memory_allocated": self._pool.used_bytes,
        }

    def close(self) -> None:
        slots = list(self._buffers)
        self.free(slots)
        self._failures.update(dict.fromkeys(slots, RuntimeError("the device has been closed")))
        self._pool.empty()

    # Random numbers.

    def seed(self, seed: int) -> None:
        self._seed, self._draws = seed, 0

    def generator_state(self) -> bytes:
        return _STATE.pack(self._seed, self._draws)

    def set_generator_state(self, state: bytes) -> None:
        if len(state) != _STATE.size:
            raise RuntimeError(f"the state of wgpu's generator has {_STATE.size} bytes")
        self._seed, self._draws = _STATE.unpack(state)

    def _next_key(self) -> Sequence[int]:
        self._draws += 1
        return struct.unpack("<ii", hashlib.blake2s(self.generator_state(), digest_size=8).digest())


def _written_slots(form: TraceForm) -> set[int]:
    """The slots that the form's ops write in place."""
    written = {slots[at] for call, *slots in form.steps for at in form.calls[call].blank.written}
    return written.intersection(form.inputs)
