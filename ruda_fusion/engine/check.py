"""Try a new binary, in a process of its own.

The engine relies on PyTorch's internals, which a release may change in ways that still compile. So
this exercises each thing in `cpp/torch_private.h`, with a compiler that fuses nothing.
"""

import threading
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ruda_fusion.engine import binary
from ruda_fusion.engine.callbacks import Compiler
from ruda_fusion.engine.lifecycle import Engine
from ruda_fusion.engine.memory import has_memory, storage_of
from ruda_fusion.lowering import inference
from ruda_fusion.lowering.array import Unfusible
from ruda_fusion.planning.eager import eager_template
from ruda_fusion.trace.call import OpCall, OpInference
from ruda_fusion.trace.ops import Number
from ruda_fusion.trace.options import EAGER, Options
from ruda_fusion.trace.plan import Compiled

_REASON = "the engine is being checked"
_inferrer = inference.OpInferrer()


def main(path: str) -> None:
    """It raises, or crashes, unless the binary at this path works."""
    compiler = Compiler(
        roles_of=inference.roles_of,
        infer_op=_infer_op,
        min_op_bytes=lambda *_: 0,
        why_not_fused=lambda _: None,
        compile=lambda trace, _: Compiled(eager_template(trace, _REASON)),
        eager_template=eager_template,
    )
    engine = Engine(compiler)
    engine.start_with(binary.import_from(Path(path)))
    module = binary.module
    context = SimpleNamespace(_journal=SimpleNamespace(log=None, has_handed_out_stats=False))

    want = _program(lambda _: None)
    for _ in range(2):
        module.enter(context._journal, *engine.scope_for(Options(EAGER)))
        got = _program(lambda y: _require(not has_memory(storage_of(y)), "a result is pending"))
        module.leave(context)
        _require(got == want, "results are eager's")
        # This is long enough for the dispatcher to be told to bypass the hooks.
        _require(all(_program(lambda _: None) == want for _ in range(80)), "hooks can be bypassed")
    reasons = module.take_counts(context._journal)["eager_reasons"]
    _require(reasons.get(("mul", _REASON), 0) >= 4, "ops are recorded, in the backward pass too")

    x = torch.ones(2, 3)
    counters = [module.version_counter_of(own) for own in (x, x[0], x.data)]
    _require(counters[0] == counters[1] != counters[2], "a view shares a version counter")


def _program(inspect: Any) -> list[Any]:
    """Boxed and unboxed ops, a write, a backward pass, a barrier and another thread."""
    x = torch.arange(6.0).view(2, 3).requires_grad_()
    y = x * 2
    inspect(y)
    z = torch.cat([y, y.sin()]).add_(1)
    z.sum().backward()
    seen: list[Any] = [z.tolist(), x.grad is not None and x.grad.tolist()]
    pending = z.detach() * 3
    thread = threading.Thread(target=lambda: seen.append((pending + 1).tolist()))
    thread.start()
    thread.join()
    return seen


def _infer_op(call: OpCall, scalars: Sequence[Number]) -> OpInference:
    try:
        return OpInference(_inferrer(call, scalars))
    except Unfusible as reason:
        return OpInference(eager_reason=str(reason))


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise AssertionError(f"with this PyTorch it is not true that {what}")
