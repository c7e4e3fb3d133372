"""Trace in, template out: the pipeline, and the choice of a backend."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.backend import Arguments, Backend
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.lowering import judge as lowering
from ruda_fusion.lowering.array import Unfusible
from ruda_fusion.lowering.build import lower
from ruda_fusion.passes import optimise
from ruda_fusion.passes.overwriting import overwrite_dying_inputs
from ruda_fusion.planning.carry import carried_entries
from ruda_fusion.planning.template import Built, make_template
from ruda_fusion.program.plan import Compiled, Template
from ruda_fusion.program.request import TOO_SMALL, Request, TensorKey
from ruda_fusion.program.trace import Number, Op, Trace
from ruda_fusion.symbolic import Guards, Int
from ruda_fusion.symbolic.fitting import fit

# Records, and replays through PyTorch.
REPLAY = "torch"
OPS_IN_A_NAME = 6

_log = logging.getLogger(__name__)
_judge = lowering.Judge()
signature_of = lowering.signature_of


def compile_trace(trace: Trace, samples: Sequence[Sequence[int]]) -> Compiled:
    """`samples` are the numbers of like traces, this one's last. What differs becomes a symbol."""
    guards = Guards()
    pattern = fit(samples, guards)
    form = trace.form
    backend = backend_for(form.device.type, form.options.backend)
    try:
        if backend is None:
            return _replay(guards, pattern, "the backend is torch")
        return _generate(trace, backend, guards, pattern)
    except Exception as error:
        if form.options.backend is not None:
            raise
        warnings.warn(f"ruda_fusion runs ops unfused, as compiling failed: {error!r}", stacklevel=2)
        return _replay(guards, pattern, "compiling failed")


def _generate(trace: Trace, backend: Backend, guards: Guards, pattern: list[Int]) -> Compiled:
    carried = carried_entries(trace)
    target = replace(backend.target, rounds_as_eager=trace.form.options.numerics != "fast")
    graph = optimise(lower(trace, pattern, carried), target)
    graph = overwrite_dying_inputs(graph, trace.dying())
    if trace.form.options.backend is None and not backend.pays(graph, _eager_writes(trace)):
        return _replay(guards, pattern, "fusing would not pay")
    sources = [backend.emit(_name(k, trace), k, Arguments(graph.home)) for k in graph.kernels]
    codes, new_kernels = backend.build(sources, trace.form.device)
    kernels = [
        Built(
            kernel,
            code,
            [value for value, _ in source.arguments.buffers],
            list(source.arguments.numbers),
            [node.detail for node in source.arguments.scalars],
            source.grid,
        )
        for kernel, source, code in zip(graph.kernels, sources, codes, strict=True)
    ]
    return Compiled(make_template(trace, graph, kernels, carried, guards, pattern), new_kernels)


def _replay(guards: Guards, pattern: Sequence[Int], reason: str) -> Compiled:
    return Compiled(Template(guards.evaluator(pattern, ()), replay=reason))


def _eager_writes(trace: Trace) -> list[tuple[int, bool]]:
    ops = (entry.op for entry in trace.entries)
    return [(op.layouts[at].span, at not in op.written) for op in ops for at in op.outputs]


def _name(kernel: Kernel, trace: Trace) -> str:
    names = (trace.entries[at].op.name.strip("_") for at in sorted(kernel.origins))
    return "_".join(["fused", *list(dict.fromkeys(names))[:OPS_IN_A_NAME]])


@functools.cache
def backend_for(device_type: str, name: str | None) -> Backend | None:
    """The named backend if it serves this type of device, or with no name the best that does."""
    for candidate, backend in BACKENDS.items():
        chosen = name in (None, candidate) and backend.device_type == device_type
        if chosen and backend.unavailable() is None:
            return backend
    return None


def judge(request: Request, scalars: Sequence[Number]) -> Op | str:
    """The op that a call is recorded as, or why it runs in PyTorch."""
    try:
        return _refusal(request) or _judge(request, scalars)
    except Unfusible as reason:
        return str(reason)
    except Exception as error:
        # PyTorch can still run the op, and raises its own error if the call was at fault.
        _log.debug("could not lower %s", request.func, exc_info=True)
        return f"lowering failed: {type(error).__name__}"


def _refusal(request: Request) -> str | None:
    name = request.options.backend
    device: torch.device = lowering.device_of(request)
    if name == REPLAY and device.type in {backend.device_type for backend in BACKENDS.values()}:
        return None
    backend = backend_for(device.type, name)
    if backend is None:
        return f"no backend for {device.type}"
    sizes = [key.nbytes for key in request.leaves() if isinstance(key, TensorKey)]
    if name is None and not backend.pays_to_record(max(sizes, default=0)):
        return TOO_SMALL
    return None
