"""Judge a call for other sizes too, by running the judge once more, on a tape.

A decoding loop or a server brings new sizes all the time. The native recorder then runs the tape's
program in place of Python.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ruda_fusion.engine import limits
from ruda_fusion.engine.engine import Oracle
from ruda_fusion.symbolic.postfix import Program, Tape
from ruda_fusion.trace.call import OpCall, TensorKey
from ruda_fusion.trace.trace import Number, Op

# Taping takes time with the square of this, and calls with long lists seldom change.
MAX_NUMBERS = 128


def figures(op: Op) -> list[int]:
    """All that changes with the sizes, as `Op::resize` in ops.h reads it."""
    spans = [layout.span for layout in op.layouts]
    return [*op.numbers, *spans, int(limits.is_urgent(op)), limits.snapshot_bytes(op)]


def resizer(
    oracle: Oracle, request: OpCall, scalars: Sequence[Number], op: Op, numbers: list[int]
) -> Program:
    """From the `numbers` of a call like this one to its `figures`. Empty if there is none."""
    roles = oracle.roles_of(request.func)
    assert roles is not None
    # Checks and such shapes have this call's numbers built in.
    if op.checks or roles.shaped_by_scalars or len(numbers) > MAX_NUMBERS:
        return []
    assert _resized(request, roles.sizes, iter(numbers)) == request
    tape = Tape(numbers)
    taped = oracle.judge(_resized(request, roles.sizes, iter(tape.inputs)), scalars)
    if isinstance(taped, str) or taped.shape_free_key != op.shape_free_key:
        return []
    return tape.program(figures(taped))


def _resized(request: OpCall, sizes: frozenset[int | str], numbers: Iterator[Any]) -> OpCall:
    """With other numbers, in the order in which `Call` in ops.h reads them."""

    def fill(name: str, arg: Any) -> Any:
        if isinstance(arg, TensorKey):
            shape = tuple([next(numbers) for _ in arg.shape])
            return arg._replace(shape=shape, strides=tuple([next(numbers) for _ in shape]))
        if type(arg) is tuple:
            return tuple([fill(name, item) for item in arg])
        return next(numbers) if type(arg) is int and name in sizes else arg

    names = [argument.name for argument in request.func._schema.arguments]
    args = tuple([fill(name, arg) for name, arg in zip(names, request.args, strict=False)])
    kwargs = tuple([(name, fill(name, arg)) for name, arg in request.kwargs])
    return request._replace(args=args, kwargs=kwargs)
