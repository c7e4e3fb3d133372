"""Decide whether a call can stay pending, and what its results look like."""

from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.ir.node import Value
from ruda_fusion.lowering.array import Scatter, from_torch, require
from ruda_fusion.lowering.build import View, bind
from ruda_fusion.lowering.call import Call
from ruda_fusion.lowering.probe import Probe
from ruda_fusion.lowering.table import Overload, overload_of
from ruda_fusion.program.request import SPECIAL_SCALARS, Request, ScalarKey, Signature, TensorKey
from ruda_fusion.program.trace import Form, Layout, Number, Op, ScalarArg, SizeArg, TensorArg
from ruda_fusion.symbolic import hint


def signature_of(func: Any) -> Signature | None:
    overload = overload_of(func)
    return overload.signature if overload else None


def device_of(request: Request) -> torch.device:
    """Where the call computes."""
    values = request.leaves()
    devices = {value.device for value in values if isinstance(value, TensorKey)}
    devices.update(value for value in values if isinstance(value, torch.device))
    require(len(devices) <= 1, "copy between devices")
    return devices.pop() if devices else torch.device("cpu")


def judge(request: Request, scalars: Sequence[Number]) -> Op:
    """Raises `Unfusible` for a bad call too, so that PyTorch gets to raise its own error."""
    overload = overload_of(request.func)
    assert overload is not None
    require(not dict(request.kwargs).get("pin_memory"), "pinned memory")
    require(all(abs(s) < 2**63 for s in scalars if isinstance(s, int)), "scalar out of range")
    reader = _Reader(overload, scalars)
    form = reader.form(request)
    operands, sizes = tuple(reader.operands), tuple(reader.sizes)

    views = [
        View(
            Value(f"x{at}", layout.span), layout.shape, layout.strides, 0, from_torch(layout.dtype)
        )
        for at, layout in enumerate(operands)
    ]
    named = bind(overload, form, views, sizes, scalars)
    probe = Probe(overload, form, sizes, operands, scalars)
    call = Call(form, "probe", [from_torch(result.dtype) for result in probe.results])
    built = overload.build(call, named)
    arrays = [result.base if isinstance(result, Scatter) else result for result in built]
    shapes = [tuple(map(hint, array.shape)) for array in arrays]
    require(0 not in shapes[0], "the result is empty")

    written = [named[name].position for name in overload.destinations]
    if overload.row.elementwise:
        # The probe has the last word on promotion.
        got, wanted = arrays[0].dtype, call.dtype
        require(got.kind <= wanted.kind if written else got is wanted, "unusual promotion")
    for position, shape in zip(written, shapes, strict=False):
        require(operands[position].shape == shape, "the destination has another shape")
    results = () if written else tuple(map(probe.layout, range(len(shapes)), shapes))
    require(not results or 0 not in results[0].shape, "the result is empty")
    require(all(result.span < 2**62 for result in results), "the result is too large")
    written += [operand.position for operand, _ in call.updates]
    require(
        not any(_may_overlap(operands[at]) for at in written), "the destination overlaps itself"
    )
    elementwise = overload.row.elementwise
    return Op(form, sizes, operands, results, tuple(written), elementwise, tuple(call.checks))


def _may_overlap(layout: Layout) -> bool:
    reach = 0
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


class _Reader:
    """Splits a request into its form, its operands and its sizes."""

    def __init__(self, overload: Overload, scalars: Sequence[Number]) -> None:
        self._overload = overload
        self._scalars = enumerate(scalars)
        self.operands: list[Layout] = []
        self.sizes: list[int] = []

    def form(self, request: Request) -> Form:
        names = (argument.name for argument in self._overload.arguments)
        args = tuple(map(self._read, names, request.args))
        kwargs = tuple((name, self._read(name, arg)) for name, arg in request.kwargs)
        device = device_of(request)
        return Form(request.func, args, kwargs, device, request.default_dtype, request.options)

    def _read(self, name: str, arg: Any) -> Any:
        if isinstance(arg, TensorKey):
            self.operands.append(Layout(tuple(arg.shape), arg.strides, arg.dtype))
            return TensorArg(len(self.operands) - 1)
        if isinstance(arg, ScalarKey):
            position, value = next(self._scalars)
            special = name in self._overload.row.literal and value in SPECIAL_SCALARS
            return ScalarArg(position, arg.kind, arg.dtype, value if special else None)
        if isinstance(arg, tuple):
            return tuple(self._read(name, item) for item in arg)
        if name in self._overload.sizes and arg is not None:
            self.sizes.append(arg)
            return SizeArg(len(self.sizes) - 1)
        require(not isinstance(arg, complex), "complex numbers are not supported")
        return arg
