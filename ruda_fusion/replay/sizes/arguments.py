"""Walk through the arguments of a call of PyTorch's, without running any code of the program's."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def _sequence_class(value: Any) -> Any:
    """`list`, `tuple` or None."""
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


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The argument with each of its leaves changed."""
    if kind := _sequence_class(value):
        return kind(mapped(item, change) for item in kind.__iter__(value))
    return slice(*map(change, leaves(value))) if type(value) is slice else change(value)
