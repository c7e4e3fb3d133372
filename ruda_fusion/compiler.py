"""The compiler on one screen: it infers ops as they are recorded, and compiles traces.

trace -> lowering -> graph -> passes -> kernels -> codegen and planning -> draft -> template

The disk cache has the drafts and the kernels, so a second process goes through none of this.
"""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion import progress
from ruda_fusion.codegen import BACKENDS, pool
from ruda_fusion.codegen.backend import Backend, KernelArguments, Source
from ruda_fusion.codegen.sharing import emit_shared
from ruda_fusion.codegen.threads import is_our_thread
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.lowering.array import Unfusible
from ruda_fusion.lowering.build import lower
from ruda_fusion.lowering.inference import OpInferrer, run_rule_alone
from ruda_fusion.lowering.inference import roles_of as roles_of
from ruda_fusion.notices import warn_once
from ruda_fusion.passes import logs_graphs, optimise
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.donation import overwrite_donated_inputs
from ruda_fusion.planning import drafts
from ruda_fusion.planning.drafts import UNBUILT, Draft
from ruda_fusion.planning.eager import eager_template as eager_template
from ruda_fusion.planning.rematerialize import rematerialized_entries, with_operands_alive
from ruda_fusion.planning.template import BuiltKernel, make_template
from ruda_fusion.symbolic import Int
from ruda_fusion.symbolic.fitting import Pattern
from ruda_fusion.symbolic.postfix import fits_64_bits
from ruda_fusion.trace.call import OpCall, OpInference, ScalarKey, TensorKey
from ruda_fusion.trace.ops import Number, OpSignature, ScalarArg, SizeArg, Switches, TensorArg
from ruda_fusion.trace.options import EAGER, Options
from ruda_fusion.trace.plan import Code, Compiled, Template
from ruda_fusion.trace.trace import Entry, Trace

# A kernel is named after this many of its first ops at most.
MAX_OPS_IN_A_NAME = 6
# The passes take as long for this many ops as workers take to start. There is then about one new
# kernel for every so many.
MANY_OPS, OPS_PER_KERNEL = 200, 8

_log = logging.getLogger(__name__)


# The numbers of like traces, this one's last. What differs among them becomes a symbol. A replay
# knows its symbols, and gives a pattern instead.
Samples = Sequence[Sequence[int]] | Pattern
Request = tuple[Trace, Samples]
# It builds a compilation's kernels with the best tiles that it knows.
Tune = Callable[["Compilation"], Template]


class Compilation:
    """A trace on its way to a template. The tuner uses it to build kernels with other tiles too."""

    def __init__(self, trace: Trace, samples: Samples) -> None:
        self.trace = trace
        self.pattern = samples if isinstance(samples, Pattern) else Pattern.fitted(samples)
        # How many of the kernels that it has built were in no cache.
        self.new_kernels = 0

    def optimise(self, backend: Backend) -> bool:
        """Lower the trace and run the passes. Returns whether the kernels are worth building."""
        self._backend, options = backend, self.trace.signature.options
        is_fast = options.numerics == "fast" and not self.trace.signature.switches.deterministic
        self.target = replace(backend.target, rounds_as_eager=not is_fast)
        # Unless each op is rounded, a value that is computed again might differ from the first.
        min_bytes = self.target.recomputed_bytes if self.target.rounds_as_eager else math.inf
        self._rematerialized = rematerialized_entries(self.trace, min_bytes)
        trace = self.trace = with_operands_alive(self.trace, self._rematerialized)
        graph = lower(trace, self.pattern.numbers, self._rematerialized, self.target)
        self._graph = overwrite_donated_inputs(optimise(graph, self.target), trace.donatable())
        self.kernels = [kernel for kernel in self._graph.kernels if not kernel.call]
        return options.backend is not None or backend.pays(self._graph, _eager_writes(trace))

    def emit(self, kernel: Kernel, varied: Collection[int] | None = ()) -> Source:
        arguments = KernelArguments(self._graph.backing_buffer, varied=varied)
        return self._backend.emit(_name(kernel, self.trace), kernel, arguments)

    def build(self, kernels: Sequence[Kernel]) -> list[BuiltKernel]:
        """Emit the kernels' source, and compile that or find it cached."""
        sources = [self.emit(kernel) for kernel in kernels]
        codes, new_kernels = self._backend.build(sources, self.trace.signature.device)
        self.new_kernels += new_kernels
        return list(map(_built, kernels, sources, codes))

    def draft(self) -> Draft:
        sources = emit_shared(self.kernels, self._emit_and_begin)
        unbuilt = list(map(_built, self.kernels, sources, itertools.repeat(UNBUILT)))
        return Draft(self.template(unbuilt), sources)

    def _emit_and_begin(self, kernel: Kernel, varied: Collection[int] | None) -> Source:
        """Workers can start on a source at once, unless it has sizes that it may yet give up."""
        if not (source := self.emit(kernel, varied)).arguments.sizes:
            self._backend.compile_ahead([source], self.trace.signature.device)
        return source

    def template(self, built: Sequence[BuiltKernel]) -> Template:
        trace, graph = self.trace, self._graph
        return make_template(trace, graph, built, self._rematerialized, self.pattern)

    def unfused(self, reason: str) -> Template:
        """A template that runs the ops in PyTorch, at the sizes that the guards so far allow."""
        return eager_template(self.trace, reason, self.pattern)


def compile_trace(trace: Trace, samples: Samples, tuned: Tune | None = None) -> Compiled:
    """Compile a trace. With no backend named, a failure gives a template that fuses nothing."""
    return compile_traces([(trace, samples)], tuned)[0]


def compile_traces(
    requests: Sequence[Request], tuned: Tune | None = None, ahead: Iterable[Request] = ()
) -> list[Compiled]:
    """Compile several traces, with all of their kernels side by side.

    The traces `ahead` are likely to be asked for soon. While workers compile, this thread drafts
    those. That only fills the caches, so it does not matter how far it gets.
    """
    start = time.perf_counter()
    with contextlib.nullcontext() if is_our_thread() else progress.compiling():
        drafted = [_drafted(trace, samples, tuned) for trace, samples in requests]
        if pool.is_busy():
            _draft_ahead(ahead)
        compiled = [Compiled(_finished(own, draft), own.new_kernels) for own, draft in drafted]
    for (trace, _), (template, new_kernels) in zip(requests, compiled, strict=True):
        names = template.eager_reason or ", ".join(step.code.name for step in template.kernel_steps)
        counts = len(trace.entries), time.perf_counter() - start, new_kernels
        _log.info("compiled %d ops in %.3f s, with %d new kernels: %s", *counts, names)
    return compiled


def _drafted(trace: Trace, samples: Samples, tuned: Tune | None) -> tuple[Compilation, Draft]:
    compilation = Compilation(trace, samples)
    try:
        draft = _draft(compilation, tuned if trace.signature.options.autotune else None)
    except Exception as error:
        draft = Draft(_failed(compilation, error))
    is_too_wide = not fits_64_bits(draft.template.evaluate.program)
    if is_too_wide and not isinstance(samples, Pattern) and len(samples) > 1:
        return _drafted(trace, samples[-1:], tuned)
    return compilation, draft


def _draft_ahead(requests: Iterable[Request]) -> None:
    """An error is left for when its trace is asked for. So is a draft that could not be kept."""
    if drafts.are_kept() and not logs_graphs():
        with contextlib.suppress(Exception):
            for trace, samples in requests:
                _draft(Compilation(trace, samples), None)


def _draft(compilation: Compilation, tuned: Tune | None) -> Draft:
    """The draft from the disk cache, or else a new one, with workers at its kernels.

    Tuning needs the graph, and so keeps no draft.
    """
    trace = compilation.trace
    if (backend := _backend_of(trace.signature)) is None:
        return Draft(compilation.unfused("the backend is torch"))
    key, fingerprint = None, backend.fingerprint(trace.signature.device)
    if fingerprint and not (tuned or logs_graphs()):
        key = drafts.key_for(trace, compilation.pattern, f"{fingerprint} {backend.target}")
    if (draft := drafts.read(key, trace) if key else None) is None:
        draft = _new_draft(compilation, backend, tuned)
        if key:
            drafts.write(key, trace, draft)
    backend.compile_ahead(draft.sources, trace.signature.device)
    return draft


def _new_draft(compilation: Compilation, backend: Backend, tuned: Tune | None) -> Draft:
    trace = compilation.trace
    if (ops := len(trace.entries)) >= MANY_OPS:
        backend.expect(ops // OPS_PER_KERNEL, trace.signature.device)
    if not compilation.optimise(backend):
        return Draft(compilation.unfused("fusing would not pay"))
    return Draft(tuned(compilation)) if tuned else compilation.draft()


def _finished(compilation: Compilation, draft: Draft) -> Template:
    signature = compilation.trace.signature
    if not (draft.sources and (backend := _backend_of(signature))):
        return draft.template
    try:
        codes, new_kernels = backend.build(draft.sources, signature.device)
    except Exception as error:
        return _failed(compilation, error)
    compilation.new_kernels += new_kernels
    return draft.finished(codes)


def _failed(compilation: Compilation, error: Exception) -> Template:
    """The template after a failure to compile. With a named backend it raises the error."""
    if compilation.trace.signature.options.backend is not None:
        raise error
    _log.info("compiling failed", exc_info=error)
    warn_of(error)
    return compilation.unfused("compiling failed")


def _built(kernel: Kernel, source: Source, code: Code) -> BuiltKernel:
    arguments = source.arguments
    return BuiltKernel(
        kernel,
        code,
        [value for value, _ in arguments.buffers],
        list(arguments.numbers),
        [node.detail for node in arguments.scalars],
        source.grid,
        moved_bytes(kernel),
    )


def warn_of(error: Exception) -> None:
    """Warn once for each type of error, since a broken toolchain fails on every kernel."""
    warn_once(f"ruda_fusion runs ops unfused, as compiling failed: {error!r}", str(type(error)))


def _eager_writes(trace: Trace) -> list[tuple[int, bool]]:
    """The bytes of each tensor that eager would write, and whether that is new memory."""
    ops = (entry.op for entry in trace.entries)
    return [(op.layouts[at].span, at not in op.written) for op in ops for at in op.outputs]


def _name(kernel: Kernel, trace: Trace) -> str:
    names = (trace.entries[at].op.name.strip("_") for at in sorted(kernel.source_ops))
    return "_".join(["fused", *list(dict.fromkeys(names))[:MAX_OPS_IN_A_NAME]])


@functools.cache
def backend_for(device: torch.device, name: str | None) -> Backend | None:
    """The named backend if it serves this device, or with no name the best that does."""
    for candidate, backend in BACKENDS.items():
        chosen = name in (None, candidate) and backend.device_type == device.type
        if chosen and backend.unavailable(device) is None:
            return backend.for_device(device)
    return None


def why_not_fused(device: torch.device) -> str | None:
    """Why no backend at all serves this device, with the remedy. It is None if one does."""
    if backend_for(device, None):
        return None
    own = (backend for backend in BACKENDS.values() if backend.device_type == device.type)
    obstacles = (str(backend.unavailable(device)) for backend in own)
    return next(obstacles, "it has no backend for such a device; results are PyTorch's own")


def min_op_bytes(device: torch.device, options: Options) -> int:
    """The size below which an op runs at once, unless it continues pending work."""
    backend = None if options.backend else backend_for(device, None)
    return backend.min_op_bytes if backend else 0


def _backend_of(signature: OpSignature) -> Backend | None:
    return backend_for(signature.device, signature.options.backend)


def _target_of(signature: OpSignature) -> Target | None:
    backend = _backend_of(signature)
    return backend.target if backend else None


_inferrer = OpInferrer(_target_of)


def infer_op(call: OpCall, scalars: Sequence[Number]) -> OpInference:
    """The op that a call is recorded as, or else why it runs in PyTorch."""
    name = call.options.backend
    if name != EAGER and backend_for(call.device, name) is None:
        return OpInference(eager_reason=f"no backend for {call.device.type}")
    try:
        return OpInference(_inferrer(call, scalars))
    except Unfusible as reason:
        return OpInference(eager_reason=str(reason))
    except Exception as error:
        # PyTorch can still run the op, and raises its own error if the call was at fault.
        _log.debug("could not lower %s", call.func, exc_info=True)
        return OpInference(eager_reason=f"lowering failed: {type(error).__name__}")


def result_shapes(
    call: OpCall, scalars: Sequence[Number], dtypes: Sequence[torch.dtype | None]
) -> list[tuple[Int, ...] | None] | None:
    """The shapes of a valid call's results, whose types are known, or None if its rule refuses it.

    Its sizes may be symbolic.
    """
    options = call.options._replace(backend=EAGER)  # a named backend asks nothing about speed
    try:
        return run_rule_alone(call._replace(options=options, switches=Switches()), scalars, dtypes)
    except Unfusible:
        return None


def is_exact(entry: Entry) -> bool:
    """Whether `numerics="exact"` would fuse the entry, so that it must give eager's bits."""
    op, signature = entry.op, entry.op.signature

    def key(arg: Any) -> Any:
        if isinstance(arg, TensorArg):
            return TensorKey(*op.operands[arg.position], signature.device)
        if isinstance(arg, ScalarArg):
            return ScalarKey(arg.kind, None, arg.dtype)
        if isinstance(arg, SizeArg):
            return op.sizes[arg.position]
        return tuple(map(key, arg)) if isinstance(arg, tuple) else arg

    call = OpCall(
        signature.func,
        key(signature.args),
        tuple((name, key(arg)) for name, arg in signature.kwargs),
        signature.device,
        signature.features,
        signature.default_dtype,
        signature.options._replace(numerics="exact"),
        signature.switches,
    )
    return not op.library and infer_op(call, entry.scalars).op is not None
