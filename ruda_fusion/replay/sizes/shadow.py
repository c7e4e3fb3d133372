"""Follow symbolic sizes through one call of PyTorch's C++, such as `reshape` or `linear`.

Such a call chooses its ops by its operands' sizes. So after the real call, a *shadow run* repeats it
on stand-ins, which compute nothing and leave a guard for each question. If the shadow run comes to
the same ops, those get its symbolic sizes. If anything differs, the call's symbols are pinned.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.kinds import OpKind, OpTraits, traits_of
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import Symbolic, hint_of, symbols_in
from ruda_fusion.replay.sizes.marks import Marks
from ruda_fusion.replay.sizes.results import results_of
from ruda_fusion.replay.sizes.stand_ins import (
    CannotFollow,
    StandInTensor,
    for_pytorch,
    from_pytorch,
    require,
)
from ruda_fusion.replay.sizes.symbols import CallSymbols, Geometry
from ruda_fusion.replay.sizes.views import VIEWS
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.call import TensorKey
from ruda_fusion.trace.ops import Layout

_log = logging.getLogger(__name__)


class RealOp(NamedTuple):
    """An op that the real call has run, and the position of its step in the recording."""

    func: Any
    result: Any
    position: int


def _sequence_class(value: Any) -> Any:
    """`list`, `tuple` or None. Unlike `isinstance`, this runs no code of the program's."""
    kind = type(value)
    return list if issubclass(kind, list) else tuple if issubclass(kind, tuple) else None


def leaves(value: Any) -> Iterator[Any]:
    """All that PyTorch finds in an argument."""
    if kind := _sequence_class(value):
        for item in kind.__iter__(value):
            yield from leaves(item)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if kind := _sequence_class(value):
        return kind(_mapped(item, change) for item in kind.__iter__(value))
    return slice(*map(change, leaves(value))) if type(value) is slice else change(value)


class Shadows:
    """Follows the calls of one recording. `steps` are its steps, which `rewrite` replaces."""

    def __init__(
        self, marks: Marks, steps: list[Any], rewrite: Callable[[int, RecordedOp], None]
    ) -> None:
        self._marks, self._symbols, self._steps, self._rewrite = (
            marks,
            marks.symbols,
            steps,
            rewrite,
        )
        # While a call is being followed: its operands, and its ops so far.
        self._operands: list[Any] = []
        self._ops: list[RealOp] | None = None

    @property
    def is_following(self) -> bool:
        return self._ops is not None

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The running instruction calls this function of PyTorch's."""
        self.abandon()
        marks, symbols = self._marks, self._symbols
        operands = list(leaves([args, [*kwargs.values()]])) if symbols else []
        if not any(
            marks.has(own) or (_is_tensor(own) and symbols.concern(own)) for own in operands
        ):
            return
        self._operands, self._ops = operands, (ops := [])
        # An op may change an operand's geometry in place, so this is asked beforehand.
        before = {id(own): symbols.geometry_of(own) for own in operands if _is_plain(own)}

        def finish(result: Any) -> Any:
            try:
                if self._ops is ops:
                    return self._repeat(function, args, kwargs, before, result)
            except Exception:
                _log.debug("could not follow sizes through %s", function, exc_info=True)
                self.abandon()
            finally:
                self._operands, self._ops = [], None

        marks.after_instruction(finish)

    def abandon(self) -> None:
        """Pin the symbols of the call that is being followed, if there is one."""
        self.pin(self._operands)
        self._operands, self._ops = [], None

    def pin(self, values: Any) -> None:
        """Pin all that C code can learn from these arguments."""
        for own in leaves(values) if self._symbols else ():
            self._symbols.pin_storage(own) if _is_tensor(own) else self._marks.pin(own)

    def note(self, func: Any, tensors: list[Tensor], result: Any, position: int | None) -> None:
        """An op has run. It has a step at `position`, unless it is a view or has no effect."""
        if self._ops is None:
            self._note_unfollowed(traits_of(func), tensors, result)
        elif position is not None:
            self._ops.append(RealOp(func, result, position))
        elif func.__name__ not in VIEWS and func is not torch.ops.aten.lift_fresh.default:
            self.abandon()

    def _note_unfollowed(self, traits: OpTraits, tensors: list[Tensor], result: Any) -> None:
        """Its results are constant, once all that they depend on is."""
        symbols = self._symbols
        is_view = traits.touches_no_element or traits.name.startswith("resize")
        for tensor in tensors if symbols else ():
            symbols.pin_storage(tensor) if is_view else symbols.pin_layout(tensor)
        for tensor in tensors_in(result) if symbols else ():
            if is_plain(tensor) and not symbols.concern(tensor):
                symbols.assign(tensor, Geometry.of(tensor))

    def _repeat(
        self, function: Any, args: Any, kwargs: Any, before: dict[int, Geometry], result: Any
    ) -> Any:
        """The shadow run. It returns the real result's numbers, marked, if any is symbolic."""
        symbols, stand_ins = self._symbols, dict[int, Tensor]()

        def stand_in(value: Any) -> Any:
            if not _is_tensor(value):
                return for_pytorch(self._marks.meaning_of(value), symbols)
            if id(value) not in stand_ins:
                made = StandInTensor.like(value, before[id(value)], symbols, value.requires_grad)
                stand_ins[id(value)] = made
            return stand_ins[id(value)]

        assert self._ops is not None
        run = ShadowRun(symbols, [(op, self._steps[op.position]) for op in self._ops])
        with dispatcher.without_tracing_mode(), dispatcher.without_torch_function():
            args, values = _mapped([args, [*kwargs.values()]], stand_in)
            with run:
                shadow = function(*args, **dict(zip(kwargs, values, strict=True)))
            require(not run.waiting)
            marked = self._compare(shadow, result, run.geometries)
        for position, step in run.steps.items():
            self._rewrite(position, step)
        operands = ((own, before[id(own)]) for own in self._operands if id(own) in before)
        for tensor, geometry in (*operands, *run.geometries):
            symbols.assign(tensor, geometry)
        return None if marked is result else marked

    def _compare(self, shadow: Any, real: Any, geometries: list[tuple[Tensor, Geometry]]) -> Any:
        """The real result, with its symbolic numbers marked. Its tensors join `geometries`."""
        if _is_tensor(real):
            geometry = shadow.geometry if type(shadow) is StandInTensor else Geometry.of(shadow)
            require(geometry.mapped(hint) == Geometry.of(real))
            geometries.append((real, geometry))
        elif isinstance(real, list | tuple):
            pairs = zip(shadow, real, strict=True)
            items = [self._compare(*pair, geometries) for pair in pairs]
            if any(map(self._marks.has, items)):
                require(type(real) in (tuple, torch.Size))
                return type(real)(items)
        else:
            meaning = from_pytorch(shadow)
            require(type(hint_of(meaning)) is type(real) and hint_of(meaning) == real)
            return self._marks.mark(real, meaning)
        return real


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def _is_plain(value: Any) -> bool:
    with dispatcher.without_torch_function():
        return _is_tensor(value) and is_plain(value)


def _placed(ref: TensorRef, geometry: Geometry) -> TensorRef:
    """A step's tensor with this geometry, which must come to the real one's in this call."""
    if ref.slot == EMPTY:
        require(not symbols_in(geometry.shape))
        return ref
    placed = TensorRef(ref.slot, Layout(*geometry[:2], ref.layout.dtype), geometry.offset)
    require(placed.with_numbers(hint) == ref.with_numbers(hint))
    return placed


class ShadowRun(dispatcher.TracingMode):
    """The mode under which a call is repeated. Each op that computes must be the next real one."""

    def __init__(self, symbols: CallSymbols, ops: list[tuple[RealOp, RecordedOp]]) -> None:
        super().__init__()
        self._symbols, self.waiting = symbols, ops
        # The steps with their symbolic numbers, by position, and the geometries of their results.
        self.steps: dict[int, RecordedOp] = {}
        self.geometries: list[tuple[Tensor, Geometry]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, symbols = kwargs or {}, self._symbols
        if traits_of(func).kind is OpKind.COMPOSITE:
            return dispatcher.decompose(self, func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            return args[0]
        if (rule := VIEWS.get(func.__name__)) is None:
            return self._compute(func, args, kwargs)
        made = rule(self._geometry_of(args[0]), *_mapped(args[1:], from_pytorch), **kwargs)
        if isinstance(made, Geometry):
            return StandInTensor.like(args[0], made, symbols)
        return [StandInTensor.like(args[0], own, symbols) for own in made]

    def at_barrier(self, action: Any, name: str, tensors: list[Tensor]) -> None:
        raise CannotFollow

    def _geometry_of(self, tensor: Tensor) -> Geometry:
        if type(tensor) is StandInTensor:
            return tensor.geometry.mapped(self._symbols.settled)
        require(not self._symbols.concern(tensor))
        return Geometry.of(tensor)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (real_func, real, position), step = self.waiting.pop(0)
        require(func is real_func and [*kwargs] == [name for name, _ in step.kwargs])
        given = self._with_symbols(step.args, args)
        named = tuple((name, self._with_symbols(arg, kwargs[name])) for name, arg in step.kwargs)
        returned = real if isinstance(real, list | tuple) else [real]
        found = self._results(func, args, kwargs, returned)
        pairs = zip(step.results, found, strict=False)
        refs = (_placed(ref, own) if ref and own else ref for ref, own in pairs)
        self.steps[position] = replace(step, args=given, kwargs=named, results=tuple(refs))
        if not step.results:
            require(real is None or (0 in traits_of(func).written and len(returned) == 1))
            return None if real is None else args[0]

        def result(own: Any, like: Any) -> Any:
            if not isinstance(like, Tensor):
                return like if own is None else for_pytorch(own, self._symbols)
            self.geometries.append((like, own := own or Geometry.of(like)))
            return StandInTensor.like(like, own, self._symbols)

        made = list(map(result, found, returned))
        return type(real)(made) if returned is real else made[0]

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

        args, kwargs = _mapped(args, key), {name: _mapped(own, key) for name, own in kwargs.items()}
        try:
            if symbols_in(numbers):
                return results_of(func, args, kwargs, real)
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
        meaning = from_pytorch(shadow)
        if isinstance(meaning, Symbolic) or type(recorded) in (int, float):
            require(repr(hint_of(meaning)) == repr(recorded))
            return meaning
        return recorded
