"""Results that could not be computed. Reading one raises, in the context and after it."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.devices.memory import allocate, has_memory, storage_of
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.dispatcher import Storing, bare, storing, without_torch_function
from ruda_fusion.engine.failures import covers_its_storage, raised_again
from ruda_fusion.trace.trace import OVERWRITING

_ABOUT_THE_LAYOUT = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_meta")),
    *(Tensor.size, Tensor.stride, Tensor.dim, Tensor.numel),
)


class Failures:
    def __init__(self) -> None:
        self._errors: weakref.WeakKeyDictionary[UntypedStorage, BaseException] = (
            weakref.WeakKeyDictionary()
        )
        self._sealed = True

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self._errors

    def add(self, storage: UntypedStorage, error: BaseException) -> None:
        self._errors[storage] = error
        self._sealed = False

    def check(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages if self._errors else ():
            if (error := self._errors.get(storage)) is not None:
                raise raised_again(error)

    def is_cleared_by(self, name: str, tensors: Sequence[Tensor]) -> bool:
        """Whether this op on these operands overwrites all of a failed storage."""
        if name not in OVERWRITING or storage_of(tensors[0]) not in self:
            return False
        return covers_its_storage(tensors[0]) and not any(
            storage_of(t) in self for t in tensors[1:]
        )

    @contextlib.contextmanager
    def cleared(self, storage: UntypedStorage) -> Iterator[None]:
        """Around the op that overwrites it. If that raises, the failure stands."""
        if not has_memory(storage):
            with bare():
                allocate(storage, storage.nbytes(), storage.device)
        error = self._errors.pop(storage)
        try:
            yield
        except BaseException:
            self._errors[storage] = error
            raise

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
                if ours and storage_of(thing) in self:
                    thing.sealed_by, thing.__class__ = (self, type(thing)), FailedTensor


class FailedTensor(Tensor):
    # And the class that it gets back, once its memory has been overwritten.
    sealed_by: tuple[Failures, type[Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        with without_torch_function(), contextlib.ExitStack() as clearing:
            if func in _ABOUT_THE_LAYOUT:
                return func(*args, **kwargs)
            sealed = {id(t): t for t in tensors if type(t) is cls}.values()
            for tensor in sealed:
                failures = tensor.sealed_by[0]
                if failures.is_cleared_by(getattr(func, "__name__", ""), tensors):
                    clearing.enter_context(failures.cleared(storage_of(tensors[0])))
                failures.check([storage_of(tensor)])
            result = func(*args, **kwargs)
        for tensor in sealed:
            tensor.__class__ = vars(tensor).pop("sealed_by")[1]
        return result
