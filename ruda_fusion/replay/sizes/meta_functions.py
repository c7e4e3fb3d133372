"""The shapes of an op's results by PyTorch's own meta function, for an op that has no rule of ours.

The function gets stand-ins, so each size that it checks leaves a guard. Such an op stays PyTorch's
in a replay, and so makes any check that its meta function lacks.
"""

from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.sizes.stand_ins import StandInTensor, for_pytorch, from_pytorch, require
from ruda_fusion.replay.sizes.symbols import CallSymbols, Geometry
from ruda_fusion.symbolic import product
from ruda_fusion.trace.call import TensorKey


class Allocations(dispatcher.TracingMode):
    """The mode under which a meta function runs. It may only allocate, and gets stand-ins."""

    def __init__(self, symbols: CallSymbols) -> None:
        super().__init__()
        self._symbols = symbols

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = traits_of(func)
        require(traits.kind is OpKind.ALLOCATES)
        if traits.name == "empty_like":
            shape = args[0].geometry.shape
        else:
            shape = tuple(map(from_pytorch, args[traits.name.startswith("new_")]))
        strides: Any = tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
        like = args[0] if isinstance(args[0], Tensor) else None
        dtype = (kwargs or {}).get("dtype") or (like.dtype if like is not None else torch.float32)
        return self.stand_in(TensorKey(shape, strides, dtype, torch.device("meta")))

    def stand_in(self, arg: Any) -> Any:
        if type(arg) is TensorKey:
            return StandInTensor.like(arg, Geometry(arg.shape, arg.strides, 0), self._symbols)
        if isinstance(arg, list | tuple):
            return list(map(self.stand_in, arg))
        return for_pytorch(arg, self._symbols)

    def at_barrier(self, action: Any, name: str, tensors: list[Tensor]) -> None:
        require(not tensors)


def shapes_by_meta_function(
    func: Any, args: Any, kwargs: dict[str, Any], symbols: CallSymbols
) -> list[Any]:
    """In the arguments each tensor is a `TensorKey`."""
    function, mode = internals.meta_function_of(func), Allocations(symbols)
    require(function and not traits_of(func).written)
    named = {name: mode.stand_in(arg) for name, arg in kwargs.items()}
    args = mode.stand_in(args)
    with mode:
        made = function(*args, **named)
    return [own.geometry.shape for own in (made if isinstance(made, list | tuple) else [made])]
