"""Judge a call for other sizes too, by running the judge once more, on a tape.

A decoding loop or a server brings new sizes all the time. The native recorder then runs the tape's
program in place of Python.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ruda_fusion.program.request import Request, TensorKey
from ruda_fusion.program.trace import Number, Op
from ruda_fusion.record import limits
from ruda_fusion.record.engine import Oracle
from ruda_fusion.symbolic.postfix import Program, Tape

# Taping takes time with the square of this, and calls with long lists seldom change.
MOST_NUMBERS = 128


def figures(op: Op) -> list[int]:
    """All that changes with the sizes, as `Op::resize` in ops.h reads it."""
    spans = [layout.span for layout in op.layouts]
    return [*op.numbers, *spans, int(limits.is_urgent(op)), limits.snapshot_bytes(op)]


def resizer(
    oracle: Oracle, request: Request, scalars: Sequence[Number], op: Op, numbers: list[int]
) -> Program:
    """From the `numbers` of a call like this one to its `figures`. Empty if there is none."""
    signature = oracle.signature_of(request.func)
    assert signature is not None
    # Checks and such shapes have this call's numbers built in.
    if op.checks or signature.shaped_by_scalars or len(numbers) > MOST_NUMBERS:
        return []
    assert _resized(request, signature.sizes, iter(numbers)) == request
    tape = Tape(numbers)
    taped = oracle.judge(_resized(request, signature.sizes, iter(tape.inputs)), scalars)
    if isinstance(taped, str) or taped.family != op.family:
        return []
    return tape.program(figures(taped))


def _resized(request: Request, sizes: frozenset[int | str], numbers: Iterator[Any]) -> Request:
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
