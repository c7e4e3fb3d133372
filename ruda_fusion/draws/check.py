"""Compare a draw's kernel with PyTorch's, once for each build of torch and each card.

PyTorch does not promise how it deals its numbers out to elements. Where it does so otherwise than
`lowering/ops/draws.py` expects, that draw stays with PyTorch. The disk cache remembers the verdict.
"""

import functools
import logging

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.caching import store
from ruda_fusion.caching.package import source_digest
from ruda_fusion.devices import device_for
from ruda_fusion.draws.calls import NUMBERS_PER_CALL, Draw
from ruda_fusion.draws.operators import EAGER_DRAWS, generator_at
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import SplitCall
from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.engine.memory import as_bytes, storage_of
from ruda_fusion.modes import dry_run
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.plan import Plan
from ruda_fusion.trace.trace import Entry, SlotState, Trace

_SHELF = "draws"
# Both halves of the seed count, and the offset carries into its high half during the draw.
_KEY = 0x1234_5678_9ABC_DEF1, 2**34 - NUMBERS_PER_CALL
# Neither is a round number, so that each rounding shows.
_NUMBERS = 0.3, 1.7

_log = logging.getLogger(__name__)


def threads_for(device: torch.device, options: Options) -> int | None:
    """The threads of PyTorch's random kernels, or None if every draw must stay with those."""
    own = device_for(device)
    if not own.random_threads or own.is_capturing() or options.background:
        return None
    # A draw of ours that runs in PyTorch waits for the GPU, which eager's never does.
    if device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        return None
    return own.random_threads if compiler.backend_for(device, options.backend) else None


def agrees(draw: Draw, device: torch.device, options: Options) -> bool:
    """Whether such draws give eager's bits, and advance the generator as far."""
    if dry_run.current():  # It compiles what a real run most likely will, and runs no kernel.
        return True
    # Each thread calls Philox more than once, and the last round is not full.
    count = (2 * NUMBERS_PER_CALL + 1) * draw.threads + 8
    sample = Draw(draw.name, count, draw.dtype, draw.threads, *_NUMBERS)
    try:
        return _agrees(sample, device, Options(backend=options.backend))
    except torch.OutOfMemoryError:
        return False


@functools.cache
def _agrees(draw: Draw, device: torch.device, options: Options) -> bool:
    backend = compiler.backend_for(device, options.backend)
    parts = backend and backend.fingerprint(device), source_digest()
    key = store.key_of(*parts, torch.__version__, draw)
    if all(parts) and (stored := store.read(_SHELF, key)) is not None:
        return stored == b"agrees"
    try:
        with dispatcher.BelowDispatch():
            verdict = _compare(draw, device, options)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        _log.info("%s could not be compared with eager", draw.name, exc_info=True)
        return False
    _log.info("%s in %s %s eager", draw.name, draw.dtype, "equals" if verdict else "differs from")
    if all(parts):
        store.write(_SHELF, key, b"agrees" if verdict else b"differs")
    return verdict


def _compare(draw: Draw, device: torch.device, options: Options) -> bool:
    assert isinstance(draw.count, int)
    key = torch.tensor(_KEY, device=device)
    generator = generator_at(key)
    operand = torch.linspace(0, 1, draw.count, dtype=torch.float32, device=device).to(draw.dtype)
    got = _generated(draw, key, operand, options)
    if draw.name in EAGER_DRAWS:
        want = EAGER_DRAWS[draw.name](operand, draw.first, draw.second, generator)
    else:
        want = torch.bernoulli(operand, generator=generator)
    has_advanced = generator.get_offset() == _KEY[1] + draw.increment
    return has_advanced and torch.equal(got, want.view(torch.uint8))


def _generated(draw: Draw, key: Tensor, operand: Tensor, options: Options) -> Tensor:
    """The bytes of the draw, from a kernel of its own."""
    args, roles = (key, *draw.arguments(operand)), compiler.roles_of(draw.op)
    assert roles is not None
    call = SplitCall(draw.op, args, {}, roles, options)
    if (op := call.infer(compiler.infer_op).op) is None:
        raise RuntimeError("its rule has refused it")
    given = [storage_of(own) for own in args if isinstance(own, Tensor)]
    entry = Entry(op, tuple(range(len(given) + 1)), (0,) * len(given), tuple(call.scalars))
    states = [SlotState.REAL] * len(given) + [SlotState.DEMANDED]
    trace = Trace((entry,), tuple(int(own | SlotState.ALIVE) for own in states))
    template = compiler.compile_trace(trace, [trace.numbers()]).template
    storages: Storages = [*given, None]
    if template.eager_reason:
        raise RuntimeError(template.eager_reason)
    if not PlanRunner(Plan.of(template, trace), trace).run(storages):
        raise torch.OutOfMemoryError
    return as_bytes(storages[-1])
