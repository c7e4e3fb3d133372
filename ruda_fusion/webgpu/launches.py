"""Queues kernels and copies. Many plans go to the driver in one submission, since each is slow."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import wgpu

from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen.cache import MAX_KERNELS_IN_MEMORY
from ruda_fusion.ir.dtypes import FLOAT32, INT64
from ruda_fusion.ir.node import ScalarForm
from ruda_fusion.trace.ops import Number
from ruda_fusion.trace.plan import Code, KernelStep, Plan, Shader
from ruda_fusion.webgpu import native

# All the launches of a submission take their parameters from one buffer of this size.
PARAMETER_BYTES = 2**19
# One launch's parameters may have this many bytes, and start at a multiple of the second number.
MAX_RECORD_BYTES, RECORD_ALIGNMENT = 2**14, 256
MAX_BIND_GROUPS = 2**14
# Reads go through one buffer of this size. A new one for each would take several times as long.
STAGING_BYTES = 2**23
_COMPUTE = wgpu.ShaderStage.COMPUTE


class ReadyLaunch(NamedTuple):
    """All of one launch that is the same at each run of its plan."""

    step: KernelStep
    shader: Shader
    pipeline: Any
    # The layout of its buffers' bind group.
    layout: Any
    # Its parameters, up to the scalars.
    record: bytes
    grid: tuple[int, int]


class Launcher:
    """The work that has not been submitted yet, and the driver's objects for each kernel."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self.submissions = 0
        self._pipelines: Lru[Code, Any] = Lru(MAX_KERNELS_IN_MEMORY)
        self._layouts: dict[tuple[bool, ...], Any] = {}
        self._groups: Lru[tuple[Any, ...], Any] = Lru(MAX_BIND_GROUPS)
        self._encoder: Any = None
        self._pass: Any = None
        self._records = bytearray()
        self._staging: Any = None
        self._has_failed = False

        size = PARAMETER_BYTES + 2 * MAX_RECORD_BYTES
        self._parameters = gpu.create_buffer(size=size, usage="UNIFORM|COPY_DST")
        self._failure = gpu.create_buffer(size=4, usage="STORAGE|COPY_SRC|COPY_DST")
        self._common_layout = self._layout_of(
            [{"type": "uniform", "has_dynamic_offset": True}, {"type": "storage"}]
        )
        resources = (
            {"buffer": self._parameters, "size": MAX_RECORD_BYTES},
            {"buffer": self._failure},
        )
        entries = [{"binding": at, "resource": own} for at, own in enumerate(resources)]
        self._common = gpu.create_bind_group(layout=self._common_layout, entries=entries)

    def prepare(self, plan: Plan) -> list[ReadyLaunch]:
        """The plan's launches. The driver compiles each kernel the first time."""
        return [self._ready(step, plan.numbers) for step in plan.template.kernel_steps]

    def _ready(self, step: KernelStep, numbers: Sequence[int]) -> ReadyLaunch:
        code, shader, grid = step.code, step.code.compiled, numbers[step.grid]
        assert isinstance(shader, Shader)
        layout = self._buffers_layout(shader.writes)
        if (pipeline := self._pipelines.get(code)) is None:
            layouts = [layout, self._common_layout]
            pipeline = self._pipelines[code] = self._gpu.create_compute_pipeline(
                layout=self._gpu.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": native.shader_module(self._gpu, code.source)},
            )
        fixed = struct.pack(f"<8x{len(step.numbers)}q", *(numbers[at] for at in step.numbers))
        rows = min(grid, Shader.GRID_WIDTH), -(-grid // Shader.GRID_WIDTH)
        return ReadyLaunch(step, shader, pipeline, layout, fixed, rows)

    def launch(
        self, launches: Sequence[ReadyLaunch], buffers: Mapping[int, Any], scalars: Sequence[Number]
    ) -> None:
        common = native.handle_of(self._common)
        for step, shader, pipeline, layout, record, grid in launches:
            if len(self._records) > PARAMETER_BYTES:
                self.submit()
            key = layout, *map(buffers.get, step.buffers)
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = native.bind_group(self._gpu, layout, key[1:])
            if step.scalars:
                letters = shader.parameters[len(step.numbers) :]
                values = (_in_form(scalars[at], form) for at, form in step.scalars)
                record += b"".join(map(_field, letters, values))
            start = len(self._records)
            self._records += record + bytes(-len(record) % RECORD_ALIGNMENT)
            self._pass = self._pass or self._open_encoder().begin_compute_pass()
            handles = native.handle_of(self._pass), native.handle_of(pipeline)
            native.dispatch(*handles, group, common, start, grid)

    def copy(self, source: Any, target: Any) -> None:
        """Copy all of a buffer to the start of one that is at least as large."""
        self._end_pass()
        self._open_encoder().copy_buffer_to_buffer(source, 0, target, 0, source.size)

    def submit(self) -> None:
        if self._encoder is None:
            return
        self._end_pass()
        encoder, records = self._encoder, self._records
        self._encoder, self._records = None, bytearray()
        if records:
            self._gpu.queue.write_buffer(self._parameters, 0, records)
        self._gpu.queue.submit([encoder.finish()])
        self.submissions += 1

    def write(self, buffer: Any, data: memoryview) -> None:
        # A write would overtake the launches that are not submitted, and those may use this buffer.
        self.submit()
        whole = len(data) // 4 * 4
        for start, part in ((0, data[:whole]), (whole, bytes(data[whole:]))):
            if len(part):
                padded = bytes(part).ljust(4, b"\0") if len(part) < 4 else part
                self._gpu.queue.write_buffer(buffer, start, padded)

    def read(self, buffer: Any, start: int, into: memoryview) -> None:
        """Wait for all work, and fetch some bytes. The flag for a bad index comes along."""
        for at in range(0, len(into), STAGING_BYTES):
            self._read_part(buffer, start + at, into[at : at + STAGING_BYTES])

    def _read_part(self, buffer: Any, start: int, into: memoryview) -> None:
        # An interrupt may leave the buffer mapped, so it is kept only once it is free again.
        staging, self._staging = self._staging, None
        staging = staging or self._gpu.create_buffer(
            size=STAGING_BYTES + 16, usage="MAP_READ|COPY_DST"
        )
        skipped = start % 4
        size = skipped + len(into) + -(skipped + len(into)) % 4
        self._end_pass()
        self._open_encoder().copy_buffer_to_buffer(self._failure, 0, staging, 0, 4)
        self._open_encoder().copy_buffer_to_buffer(buffer, start - skipped, staging, 8, size)
        self.submit()
        staging.map_async("READ_NOSYNC", 0, 8 + size).sync_wait()
        data = staging.read_mapped(0, 8 + size, copy=False)
        self._has_failed, into[:] = any(data[:4]), data[8 + skipped :][: len(into)]
        staging.unmap()
        self._staging = staging

    def wait(self) -> None:
        self.read(self._failure, 0, memoryview(bytearray(4)))

    def take_failure(self) -> bool:
        """Whether a kernel before the last read has met a bad index. It lowers the flag."""
        has_failed, self._has_failed = self._has_failed, False
        if has_failed:
            self.write(self._failure, memoryview(bytes(4)))
        return has_failed

    def release_buffers(self) -> None:
        """From now on, no unsubmitted work and no bind group refers to a buffer."""
        self.submit()
        self._groups = Lru(MAX_BIND_GROUPS)

    def _open_encoder(self) -> Any:
        self._encoder = self._encoder or self._gpu.create_command_encoder()
        return self._encoder

    def _end_pass(self) -> None:
        if self._pass is not None:
            ended, self._pass = self._pass, None
            ended.end()

    def _buffers_layout(self, writes: tuple[bool, ...]) -> Any:
        if writes not in self._layouts:
            kinds = [{"type": "storage" if own else "read-only-storage"} for own in writes]
            self._layouts[writes] = self._layout_of(kinds)
        return self._layouts[writes]

    def _layout_of(self, kinds: Sequence[dict[str, Any]]) -> Any:
        entries = [
            {"binding": at, "visibility": _COMPUTE, "buffer": own} for at, own in enumerate(kinds)
        ]
        return self._gpu.create_bind_group_layout(entries=entries)


def _in_form(value: Number, form: int) -> Number:
    if form == ScalarForm.RECIPROCAL:
        return 1 / value
    return value.imag if form == ScalarForm.IMAGINARY_PART else value.real


def _field(letter: str, value: Number) -> bytes:
    """A parameter in eight bytes."""
    if letter == "f":
        return struct.pack("<f4x", FLOAT32.convert(value))
    return struct.pack("<q", INT64.convert(value) if math.isfinite(value) else INT64.lowest)
