"""Results that could not be computed. Reading one raises, in the context and after it."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.record.dispatcher import Storing, storing, without_torch_function
from ruda_fusion.runtime.execute import raised_again
from ruda_fusion.runtime.memory import storage_of


class Failures:
    def __init__(self) -> None:
        self._errors: weakref.WeakKeyDictionary[UntypedStorage, BaseException] = (
            weakref.WeakKeyDictionary()
        )
        self._sealed = True

    def add(self, storage: UntypedStorage, error: BaseException) -> None:
        self._errors[storage] = error
        self._sealed = False

    def check(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages if self._errors else ():
            if (error := self._errors.get(storage)) is not None:
                raise raised_again(error)

    def seal(self) -> None:
        """Outside a context nothing watches a tensor, and one without memory would crash."""
        if self._sealed:
            return
        self._sealed = True
        with without_torch_function():
            for thing in gc.get_objects() if self._errors else ():
                ours = (
                    type(thing) in (Tensor, torch.nn.Parameter) and storing(thing) is Storing.PLAIN
                )
                if ours and (error := self._errors.get(storage_of(thing))) is not None:
                    thing.__class__, thing.failure = FailedTensor, error


class FailedTensor(Tensor):
    failure: BaseException

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        raise raised_again(next(value for value in values if type(value) is cls).failure)
