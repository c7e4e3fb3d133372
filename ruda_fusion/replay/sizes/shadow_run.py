"""The dispatch mode of a shadow run. It gives each step of the real call its symbolic numbers."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.engine import barriers, dispatcher
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.engine.memory import storage_of, tensor_on
from ruda_fusion.replay.recording import formulas
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.arguments import mapped
from ruda_fusion.replay.sizes.binding import Symbolic, hint_of, symbols_in
from ruda_fusion.replay.sizes.layouts import guard_overlaps
from ruda_fusion.replay.sizes.results import results_of
from ruda_fusion.replay.sizes.stand_ins import (
    CannotFollow,
    StandInTensor,
    for_pytorch,
    from_pytorch,
    require,
)
from ruda_fusion.replay.sizes.symbols import CallSymbols, Geometry
from ruda_fusion.replay.sizes.views import IN_PLACE_VIEWS, VIEWS, dtype_of_view
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.call import HostScalar, TensorKey
from ruda_fusion.trace.ops import Layout

aten = torch.ops.aten
# The op with which C++ shows a tensor that it has filled out of sight, as in `torch.tensor`.
LIFT = aten.lift_fresh.default

_log = logging.getLogger(__name__)


class RealOp(NamedTuple):
    """An op that the real call has run, and the position of its step. An allocation has none."""

    func: Any
    result: Any
    position: int | None


class ShadowRun(dispatcher.TracingMode):
    """The mode under which a call is repeated. Each op that computes must be the next real one.

    The rules in `composites` take the place of those ops' C++.
    """

    def __init__(
        self,
        symbols: CallSymbols,
        ops: Sequence[RealOp],
        recorded: Sequence[Any],
        composites: Mapping[str, Callable[..., Any]],
    ) -> None:
        super().__init__()
        self._symbols, self._recorded, self._composites = symbols, recorded, composites
        self.waiting = list(ops)
        # The steps with their symbolic numbers, by position, and the geometries of their results.
        self.steps: dict[int, RecordedOp] = {}
        self.geometries: list[tuple[Tensor, Geometry]] = []
        # The same for the results that no op has written.
        self.allocations: list[tuple[Tensor, Geometry]] = []
        # For each view: the op, its operand's geometry, its arguments, and its results' geometries.
        self._views: list[tuple[str, Geometry, Any, list[Geometry]]] = []
        self._has_symbols_on_the_host = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if (gradient := formulas.as_in_eager(self, func, args)) is not None:
            return gradient
        if name in self._composites:
            with self, dispatcher.as_its_caller(func):
                return self._composites[name](self._symbols, *args, **kwargs)
        if traits_of(func).kind is OpKind.COMPOSITE:
            return dispatcher.decompose(self, func, args, kwargs)
        if name in VIEWS or name in IN_PLACE_VIEWS:
            return self._view(name, *args, **kwargs)
        if func is LIFT and type(args[0]) is StandInTensor:
            return args[0]
        real = self.waiting.pop(0)
        if func is aten.scalar_tensor.default and real.func is LIFT:
            return self._lift_number(real, from_pytorch(args[0]))
        require(func is real.func)
        if func is LIFT:
            return args[0]
        if real.position is None:
            return self._allocate(real, args, kwargs)
        return self._compute(real, real.position, args, kwargs)

    def at_barrier(self, action: Any, name: str, tensors: list[Tensor]) -> None:
        require(action is barriers.HOOK_NEW_OPS)

    def _geometry_of(self, tensor: Tensor) -> Geometry:
        if type(tensor) is StandInTensor:
            return tensor.geometry.mapped(self._symbols.settled)
        require(not self._symbols.concern(tensor))
        return Geometry.of(tensor)

    def _view(self, name: str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        rule, symbols = VIEWS.get(name) or IN_PLACE_VIEWS[name], self._symbols
        made = rule(self._geometry_of(x), *mapped(args, from_pytorch), **kwargs)
        results = [made] if isinstance(made, Geometry) else made
        self._views.append((name, self._geometry_of(x), args, results))
        if not isinstance(made, Geometry):
            return [StandInTensor.like(x, own, symbols) for own in made]
        view = StandInTensor.like(x, made, symbols, dtype=dtype_of_view(name, x.dtype, *args))
        if name in VIEWS:
            return view
        self.geometries += [(real, made) for real, own in self.geometries if own is x.geometry]
        return x.become(view)

    def views_like(self, real: Sequence[RecordedOp]) -> list[RecordedOp]:
        """These views of the real call, which come in their order, with their symbolic numbers."""
        own = iter(self._views)
        return [next(filter(None, (self._view_like(step, *view) for view in own))) for step in real]

    def _view_like(
        self, step: RecordedOp, name: str, x: Geometry, args: Any, results: list[Geometry]
    ) -> RecordedOp | None:
        if (VIEWS.get(name) or IN_PLACE_VIEWS[name]) is not VIEWS[step.func.__name__]:
            return None
        try:
            given = _placed(step.args[0], x), *self._with_symbols(step.args[1:], args)
            made = tuple(_placed(*pair) for pair in zip(step.made, results, strict=True))
        except (CannotFollow, ValueError):
            return None
        return replace(step, args=given, results=made)

    def _lift_number(self, real: RealOp, number: Any) -> Tensor:
        """In `x[i] = n`, C++ makes a constant of a plain number, and calls an op for a symbol."""
        assert real.position is not None
        step, self._has_symbols_on_the_host = self._recorded[real.position], True
        self.steps[real.position] = from_number(aten.scalar_tensor.default, step, real, number)
        return StandInTensor.like(real.result, Geometry.of(real.result), self._symbols)

    def _allocate(self, real: RealOp, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if geometry := self._results(real.func, args, kwargs, [real.result])[0]:
            self.allocations.append((real.result, geometry))
        return self._stand_in(geometry, real.result)

    def _compute(self, real: RealOp, position: int, args: Any, kwargs: dict[str, Any]) -> Any:
        func, result, step = real.func, real.result, self._recorded[position]
        require([*kwargs] == [name for name, _ in step.kwargs])
        given = self._with_symbols(step.args, args)
        named = tuple((name, self._with_symbols(arg, kwargs[name])) for name, arg in step.kwargs)
        returned = result if isinstance(result, list | tuple) else [result]
        # A later op of the same call may have changed a result's geometry in place.
        as_made = itertools.starmap(_as_made, itertools.zip_longest(returned, step.results))
        found = self._results(func, args, kwargs, list(as_made))
        pairs = zip(step.results, found, strict=False)
        refs = (_placed(ref, own) if ref and own else ref for ref, own in pairs)
        step = self.steps[position] = replace(step, args=given, kwargs=named, results=tuple(refs))
        guard_overlaps(step)
        on_the_host = (own.is_cpu for own in tensors_in([*returned, *args]))
        self._has_symbols_on_the_host |= bool(step.symbolic) and any(on_the_host)
        if result is None:
            return None
        if step.results:
            made = list(map(self._stand_in, found, returned))
        else:
            made = [arg for at, arg in arguments(args, kwargs) if at in traits_of(func).written]
            require(len(made) == len(returned))
        return type(result)(made) if returned is result else made[0]

    def _stand_in(self, found: Any, real: Any) -> Any:
        """What C++ gets in place of a real result. `found` is None where no symbol changes it."""
        if not isinstance(real, Tensor):
            return real if found is None else for_pytorch(found, self._symbols)
        self.geometries.append((real, geometry := found or Geometry.of(real)))
        return StandInTensor.like(real, geometry, self._symbols)

    def _results(self, func: Any, args: Any, kwargs: dict[str, Any], real: Any) -> list[Any]:
        """Where no rule knows an op's results, they stay as they are, and so must its operands."""
        numbers: list[Any] = []

        def key(arg: Any) -> Any:
            if not isinstance(arg, Tensor):
                numbers.append(self._symbols.settled(from_pytorch(arg)))
                return numbers[-1]
            shape, strides, _ = self._geometry_of(arg)
            numbers.extend(shape + strides)
            return TensorKey(shape, strides, arg.dtype, arg.device)

        args, kwargs = mapped(args, key), {name: mapped(own, key) for name, own in kwargs.items()}
        try:
            if symbols_in(numbers):
                return results_of(func, args, kwargs, real, self._symbols)
            # A float decides no shape, other than that of a range.
            require("range" not in func.__name__)
        except Exception:
            _log.debug("no symbolic sizes for %s", func, exc_info=True)
            self._symbols.pin(numbers)
        return [None] * len(real)

    def _with_symbols(self, recorded: Any, shadow: Any) -> Any:
        """An argument of a step, with the numbers that the shadow run has in its place."""
        if type(recorded) is tuple:
            return tuple(self._with_symbols(*pair) for pair in zip(recorded, shadow, strict=True))
        if type(recorded) is TensorRef:
            return _placed(recorded, self._geometry_of(shadow))
        if type(recorded) is HostScalar:
            # Its value was read, and is guarded unless this very call has made it from a symbol.
            require(not self._has_symbols_on_the_host)
        meaning = from_pytorch(shadow)
        if isinstance(meaning, Symbolic) or type(recorded) in (int, float):
            require(repr(hint_of(meaning)) == repr(recorded))
            return meaning
        return recorded


def from_number(func: Any, step: RecordedOp, real: RealOp, *args: Any) -> RecordedOp:
    """A step that calls a factory, in place of one that copies a constant."""
    options = ("dtype", real.result.dtype), ("device", real.result.device)
    return replace(step, func=func, args=args, kwargs=options)


def _as_made(result: Any, ref: TensorRef | None) -> Any:
    if ref is None or ref.slot == EMPTY:
        return result
    return tensor_on(storage_of(result), ref.with_numbers(hint).layout, 0)


def _placed(ref: TensorRef, geometry: Geometry) -> TensorRef:
    """A step's tensor with this geometry, which must come to the real one's in this call."""
    is_same = geometry == (*ref.layout[:2], ref.offset)
    if (is_same and ref.slot != EMPTY) or (ref.slot == EMPTY and not symbols_in(geometry.shape)):
        return ref
    if ref.slot == EMPTY:
        require(geometry.is_always_empty)
        geometry = geometry._replace(offset=0)
    placed = TensorRef(ref.slot, Layout(*geometry[:2], ref.layout.dtype), geometry.offset)
    require(placed.with_numbers(hint) == ref.with_numbers(hint))
    return placed
