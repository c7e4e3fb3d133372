"""One differentiable op of a recorded call, and how to give it an autograd node again.

The op is called on tensors that already hold its operands and its results. Autograd makes its node
as usual, and a dispatch mode beneath answers with those results, so no kernel runs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.engine.memory import without_memory
from ruda_fusion.replay import internals
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.symbolic import Expr
from ruda_fusion.trace.call import HostScalar

# It gives an operand its history. It gets the operand's position, and a tensor with its elements.
Track = Callable[[int, Tensor], Tensor]


@dataclass(eq=False)
class TapeEntry:
    """An op, and the edges of the autograd graph that it joins. An edge is known by a number."""

    step: RecordedOp
    # The edge of each operand, and of each tensor that it makes or writes. None has no gradient.
    sources: tuple[int | None, ...] = ()
    targets: tuple[int | None, ...] = ()
    # What it returns in the places where `step.results` has no tensor.
    plain_results: tuple[Any, ...] = ()
    # If it writes to a view, autograd follows the view's base, which takes that operand's place.
    base: TensorRef | None = None
    # If it is in place, autograd may first have copied the operand that it overwrites.
    original: TensorRef | None = None
    # The tensors that autograd saves, by their positions in `refs`.
    saved: dict[int, TensorRef] = field(default_factory=dict)
    # Whether it saves any tensor, be it one that only holds a scalar. Then its node runs only once.
    saves_any: bool = False

    @property
    def is_view(self) -> bool:
        return traits_of(self.step.func).touches_no_element

    @cached_property
    def refs(self) -> list[TensorRef]:
        """Its operands, its results, and the original if there is one."""
        refs = [*self.step.operands, *self.step.made, *filter(None, [self.original])]
        if self.base:
            refs[self.step.written[0]] = self.base
        return refs

    @cached_property
    def made(self) -> dict[int, TensorRef]:
        """Its targets, each with its tensor."""
        refs = self.step.made or [self.refs[at] for at in self.step.written]
        return {edge: ref for edge, ref in zip(self.targets, refs, strict=True) if edge is not None}

    @cached_property
    def sizes(self) -> list[Expr]:
        """The symbolic numbers that it needs besides its tensors."""
        numbers = [*self.plain_results]
        numbers += self.step.operands[self.step.written[0]].numbers if self.base else ()
        self.step.mapped(numbers.append)
        return [*dict.fromkeys(own for own in numbers if type(own) is Expr)]

    def with_numbers(self, change: Callable[[Any], Any]) -> "TapeEntry":
        return dataclasses.replace(
            self,
            step=self.step.with_numbers(change),
            plain_results=tuple(map(change, self.plain_results)),
            base=self.base and self.base.with_numbers(change),
            original=self.original and self.original.with_numbers(change),
        )

    def apply(self, tensors: Sequence[Tensor], sizes: Sequence[Any], track: Track) -> list[Tensor]:
        """Make its node, and return a tensor for each of its targets.

        There is a tensor for each of `refs`, and a number for each of `self.sizes`.
        """
        step, known = self.step, dict(zip(self.sizes, sizes, strict=True))
        count = len(step.operands)

        def plain(value: Any) -> Any:
            if type(value) is HostScalar:
                with dispatcher.BelowDispatch():
                    return torch.tensor(value.value, dtype=value.dtype, device="cpu")
            return known[value] if type(value) is Expr else value

        with torch.enable_grad(), internals.without_autocast(), internals.without_transforms():
            operands = [track(at, tensor) for at, tensor in enumerate(tensors[:count])]
            written = [operands[at] for at in step.written if not step.results]
            if self.base:
                view = step.operands[at := step.written[0]].with_numbers(plain)
                operands[at] = operands[at].as_strided(*view.layout[:2], view.offset)
            given = iter(operands)
            args, kwargs = step.mapped(lambda x: next(given) if type(x) is TensorRef else plain(x))
            if self.is_view:
                views = step.func(*args, **kwargs)
                return [views] if isinstance(views, Tensor) else list(views)
            made, others = (own.detach() for own in tensors[count:]), iter(self.plain_results)
            results = [next(made) if ref else plain(next(others)) for ref in step.results]
            with _KnownResults(step.func, results, next(made, None)):
                returned = step.func(*args, **kwargs)
        returned = returned if isinstance(returned, list | tuple) else [returned]
        return written or [own for own, ref in zip(returned, step.results, strict=True) if ref]


# An entry, and the position of one of its saved tensors.
SavedPlace = tuple[TapeEntry, int]


class _KnownResults(dispatcher.TracingMode):
    """The mode that answers one op with its known results."""

    def __init__(self, func: Any, results: list[Any], original: Tensor | None) -> None:
        super().__init__()
        self._func, self._results, self._original = func, results, original

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._func:
            returns = dispatcher.schema_of(func).returns
            if not self._results:
                return args[0] if returns else None
            if len(returns) == 1 and not isinstance(returns[0].type, torch.ListType):
                return self._results[0]
            return tuple(self._results) if len(returns) > 1 else self._results
        if traits_of(func).touches_no_element:
            return func(*args, **(kwargs or {}))
        if func is torch.ops.aten.clone.default and self._original is not None:
            return self._original
        raise UnknownFormula


class UnknownFormula(Exception):
    """Autograd computes something of its own for an op's node, and the tape does not have that."""


class _Graft(torch.autograd.Function):
    """Gives a tensor the history of another of its shape, whose elements do not matter."""

    @staticmethod
    def forward(context: Any, link: Tensor, hidden: list[Tensor]) -> Tensor:
        context.set_materialize_grads(False)
        return hidden.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def grafted(tensor: Tensor, link: Tensor | None = None) -> Tensor:
    """An alias of the tensor that has the link's history. With no link it has a dead end."""
    return _Graft.apply(_DEAD_END if link is None else link, [tensor.detach()])


def link_to(tensor: Tensor) -> Tensor:
    """A tensor that has this one's history as it is now, and keeps none of its memory."""
    return tensor if tensor.is_leaf else binary.module.link_to(tensor, _element_on(tensor.device))


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes no memory of its own, and is never read."""
    return binary.module.hollow(_element_on(device), shape, dtype)


@cache
def _element_on(device: torch.device) -> UntypedStorage:
    return without_memory(torch.complex128.itemsize, device)


with torch.inference_mode(False), dispatcher.BelowDispatch():
    _DEAD_END = torch.empty(0, device="cpu", requires_grad=True)
