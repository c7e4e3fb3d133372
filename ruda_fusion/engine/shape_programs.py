"""Infer an op for other sizes too, by running inference once more on a tape.

A decoding loop or a server brings new sizes all the time. The engine then runs the tape's program
in place of Python. So inference may compare and multiply sizes, but should not hash them, since
that pins the program to one size.
"""

from collections.abc import Iterator
from typing import Any

from ruda_fusion.engine import dispatcher, limits
from ruda_fusion.engine.calls import InferOp, SplitCall
from ruda_fusion.symbolic.postfix import SizeProgram, fits_64_bits
from ruda_fusion.symbolic.tape import Tape
from ruda_fusion.trace.call import OpCall, TensorKey
from ruda_fusion.trace.ops import Op

# Taping takes time with the square of a call's numbers, and calls with long lists seldom change.
MAX_TAPED_NUMBERS = 128


def shape_data(op: Op) -> list[int]:
    """All that changes with an op's sizes, in the order in which `Op::resize` in ops.h reads it.

    It is a flat list because a size program computes it.
    """
    spans = [layout.span for layout in op.layouts]
    return [int(limits.flushes_immediately(op)), limits.max_snapshot_bytes(op), *spans, *op.numbers]


def shape_program(infer: InferOp, call: SplitCall, op: Op, numbers: list[int]) -> SizeProgram:
    """A program from the `numbers` of a call like this one to its shape data. It may be empty."""
    # Checks, and shapes that scalars decide, have this call's numbers built in.
    if op.checks or call.roles.shaped_by_scalars or len(numbers) > MAX_TAPED_NUMBERS:
        return []
    assert call.op_call is not None
    assert _resized(call.op_call, call.roles.sizes, iter(numbers)) == call.op_call
    tape = Tape(numbers)
    taped = infer(_resized(call.op_call, call.roles.sizes, iter(tape.inputs)), call.scalars).op
    if taped is None or taped.shape_free_key != op.shape_free_key:
        return []
    program = tape.program(shape_data(taped))
    return program if fits_64_bits(program) else []


def _resized(call: OpCall, sizes: frozenset[int | str], numbers: Iterator[Any]) -> OpCall:
    """The call with other numbers, taken in the order in which `ParsedCall` lists them."""

    def fill(name: str, arg: Any) -> Any:
        if isinstance(arg, TensorKey):
            shape = tuple([next(numbers) for _ in arg.shape])
            return arg._replace(shape=shape, strides=tuple([next(numbers) for _ in shape]))
        if type(arg) is tuple:
            return tuple([fill(name, item) for item in arg])
        return next(numbers) if type(arg) is int and name in sizes else arg

    names = dispatcher.argument_names(call.func)
    args = tuple([fill(name, arg) for name, arg in zip(names, call.args, strict=False)])
    kwargs = tuple([(name, fill(name, arg)) for name, arg in call.kwargs])
    return call._replace(args=args, kwargs=kwargs)
