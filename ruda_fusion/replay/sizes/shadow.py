"""Follow symbolic sizes through one call of PyTorch's C++, such as `reshape` or `linear`.

Such a call chooses its ops by its operands' sizes. So after the real call, a *shadow run* repeats
it on stand-ins, which compute nothing and leave a guard for each question. If the shadow run comes
to the same ops, those get its symbolic sizes. If anything differs, the call's symbols are pinned.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.kinds import OpKind, OpTraits, traits_of
from ruda_fusion.replay.autograd.entries import TapeEntry
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.arguments import is_tensor, leaves, mapped
from ruda_fusion.replay.sizes.binding import hint_of
from ruda_fusion.replay.sizes.composites import COMPOSITES, for_symbols, is_pinned_by_cpp
from ruda_fusion.replay.sizes.marks import Marks
from ruda_fusion.replay.sizes.shadow_run import LIFT, RealOp, ShadowRun, from_number
from ruda_fusion.replay.sizes.stand_ins import (
    CannotFollow,
    StandInTensor,
    below_autograd,
    for_pytorch,
    from_pytorch,
    require,
)
from ruda_fusion.replay.sizes.symbols import Geometry
from ruda_fusion.replay.sizes.views import IN_PLACE_VIEWS, VIEWS
from ruda_fusion.symbolic import hint, product

# `torch.tensor` and `torch.full` convert a number alike, if it is to get one of these types.
_CONVERSIONS = {(int, torch.int64)} | {
    (kind, dtype) for kind in (int, float) for dtype in (torch.float32, torch.float64)
}
_MAX_FLOAT32 = torch.finfo(torch.float32).max

_log = logging.getLogger(__name__)


class Shadows:
    """Follows the calls of one recording, and rewrites their steps in `slots`."""

    def __init__(self, marks: Marks, slots: SlotTable) -> None:
        self._marks, self._symbols, self._slots = marks, marks.symbols, slots
        # While a call is being followed: its operands, and its ops so far.
        self._operands: list[Any] = []
        self._ops: list[RealOp] | None = None
        # The tape's entries for its views.
        self._views: list[TapeEntry] = []

    @property
    def is_following(self) -> bool:
        return self._ops is not None

    def follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The running instruction calls this function of PyTorch's."""
        if finish := self.begin(function, args, kwargs):
            self._marks.after_instruction(finish)

    def begin(
        self, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Callable[[Any], Any] | None:
        """This call is about to be made. Returns what must be given its result, if anything."""
        self.abandon()
        marks, symbols = self._marks, self._symbols
        operands = list(leaves([args, [*kwargs.values()]])) if symbols else []
        if not any(marks.has(own) or (is_tensor(own) and symbols.concern(own)) for own in operands):
            return None
        ops: list[RealOp] = []
        self._operands, self._ops, self._views = operands, ops, []
        # An op may change an operand's geometry in place, so this is asked beforehand.
        before = {id(own): symbols.geometry_of(own) for own in operands if _is_plain(own)}

        def finish(result: Any) -> Any:
            if self._ops is not ops:
                return None
            try:
                with dispatcher.without_tracing_mode(), dispatcher.without_torch_function():
                    if function in (torch.tensor, torch.as_tensor) and not before:
                        return self._follow_constant(ops)
                    return self._follow_call(
                        functools.partial(self._repeat, function, args, kwargs, before), ops, result
                    )
            except Exception:
                _log.debug("could not follow sizes through %s", function, exc_info=True)
                self.abandon()
            finally:
                self._operands, self._ops = [], None

        return finish

    def abandon(self) -> None:
        """Pin the symbols of the call that is being followed, if there is one."""
        self.pin(self._operands)
        self._operands, self._ops = [], None

    def hand_over(self) -> bool:
        """The call has gone to a `__torch_function__`. Returns whether it did nothing before."""
        if is_untouched := self._ops == []:
            self._operands, self._ops = [], None
        return is_untouched

    def pin(self, values: Any) -> None:
        """Pin all that C code can learn from these arguments."""
        for own in leaves(values) if self._symbols else ():
            self._symbols.pin_storage(own) if is_tensor(own) else self._marks.pin(own)

    def note(
        self,
        func: Any,
        tensors: list[Tensor],
        result: Any,
        position: int | None,
        view: TapeEntry | None,
    ) -> None:
        """An op has run. It has a step at `position`, unless it writes no element."""
        traits = traits_of(func)
        if self._ops is None:
            self._note_unfollowed(traits, tensors, result)
        elif position is not None or traits.kind is OpKind.ALLOCATES:
            self._ops.append(RealOp(func, result, position))
        elif func.__name__ not in VIEWS and func.__name__ not in IN_PLACE_VIEWS:
            self.abandon()
        elif view:
            self._views.append(view)

    def _note_unfollowed(self, traits: OpTraits, tensors: list[Tensor], result: Any) -> None:
        """Its results are constant, once all that they depend on is."""
        symbols = self._symbols
        # Whether a write is refused depends on where its operands lie.
        is_placed = traits.touches_no_element or traits.written or traits.name.startswith("resize")
        for tensor in tensors if symbols else ():
            symbols.pin_storage(tensor) if is_placed else symbols.pin_layout(tensor)
        for tensor in tensors_in(result) if symbols else ():
            if is_plain(tensor) and not symbols.concern(tensor):
                symbols.assign(tensor, Geometry.of(tensor))

    def _follow_constant(self, ops: list[RealOp]) -> None:
        """`torch.tensor(n)` and `torch.tensor([n])` become calls of `full`."""
        (real,), (number,) = ops, filter(self._marks.has, self._operands)
        require(real.func is LIFT and real.result.numel() == 1 and number is self._operands[0])
        require((type(number), real.result.dtype) in _CONVERSIONS)
        assert real.position is not None
        meaning, shape = self._marks.meaning_of(number), tuple(real.result.shape)
        if type(number) is float:
            require(self._symbols.formulas.computed(_fits, [meaning], _fits(number)))
        step: Any = self._slots.steps[real.position]
        self._slots.rewrite(
            real.position, from_number(torch.ops.aten.full.default, step, real, shape, meaning)
        )

    def _follow_call(self, repeat: Callable[..., Any], ops: list[RealOp], result: Any) -> Any:
        """Returns the real result's numbers, marked, if any is symbolic."""
        symbols, slots = self._symbols, self._slots
        try:
            require(not any(is_pinned_by_cpp(op.func) for op in ops))
            shadow = repeat(run := ShadowRun(symbols, ops, slots.steps, {}), contextlib.nullcontext)
        except (RuntimeError, CannotFollow):  # some C++ may have asked for a plain size
            shadow = repeat(run := ShadowRun(symbols, ops, slots.steps, COMPOSITES), below_autograd)
        require(not run.waiting)
        views = run.views_like([own.step for own in self._views])
        # An assignment has no result, and `hasattr(x, "shape")` drops it.
        is_dropped = shadow is None or (result is True and type(shadow) is torch.Size)
        marked = result if is_dropped else self._compare(shadow, result, run.geometries)
        for tensor, geometry in run.allocations:
            slots.resize_allocation(tensor, product(geometry.shape) * tensor.itemsize)
        for position, step in run.steps.items():
            slots.rewrite(position, step)
        for entry, step in zip(self._views, views, strict=True):
            entry.step = step
        for tensor, geometry in run.geometries:
            symbols.assign(tensor, geometry)
        return None if marked is result else marked

    def _repeat(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        before: dict[int, Geometry],
        run: ShadowRun,
        setting: Callable[[], Any],
    ) -> Any:
        """Call the function on stand-ins, and return its result."""
        symbols, stand_ins = self._symbols, dict[int, tuple[Tensor, StandInTensor]]()

        def stand_in(value: Any) -> Any:
            if not is_tensor(value):
                return for_pytorch(self._marks.meaning_of(value), symbols)
            if id(value) not in stand_ins:
                made = StandInTensor.like(value, before[id(value)], symbols, value.requires_grad)
                stand_ins[id(value)] = value, made
            return stand_ins[id(value)][1]

        args, values = mapped([args, [*kwargs.values()]], stand_in)
        with setting(), run:
            shadow = for_symbols(function)(*args, **dict(zip(kwargs, values, strict=True)))
        run.geometries[:0] = [(real, own.geometry) for real, own in stand_ins.values()]
        return shadow

    def _compare(self, shadow: Any, real: Any, geometries: list[tuple[Tensor, Geometry]]) -> Any:
        """The real result, with its symbolic numbers marked. Its tensors join `geometries`."""
        if is_tensor(real):
            geometry = shadow.geometry if type(shadow) is StandInTensor else Geometry.of(shadow)
            require(geometry.mapped(hint) == Geometry.of(real))
            geometries.append((real, geometry))
        elif issubclass(type(real), list | tuple):
            pairs = zip(shadow, real, strict=True)
            items = [self._compare(own, other, geometries) for own, other in pairs]
            if any(map(self._marks.has, items)):
                require(type(real) in (tuple, torch.Size))
                return type(real)(items)
        else:
            meaning = from_pytorch(shadow)
            require(type(hint_of(meaning)) is type(real) and hint_of(meaning) == real)
            return self._marks.mark(real, meaning)
        return real


def _is_plain(value: Any) -> bool:
    with dispatcher.without_torch_function():
        return is_tensor(value) and is_plain(value)


def _fits(number: float) -> bool:
    return abs(number) <= _MAX_FLOAT32
