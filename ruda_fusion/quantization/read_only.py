"""The `weight` of a quantized layer: a tensor that raises if it is written to."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map

_C: Any = torch._C
_MESSAGE = (
    "a quantized layer's weight is a copy, so changing it would have no effect. "
    "Change the model before you quantize it, or load a state dict"
)
# These change a tensor without advancing its version, or ask for a gradient that nobody would use.
_SETTERS = Tensor.data.__set__, Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_MESSAGE)


def _refuse_alias(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("a quantized layer's weight is read-only, so call this on its clone()")


class ReadOnlyWeight(Tensor):
    """A dequantized copy, so a write to it would be lost. Its views are read-only too.

    Every other result of an op on it is a plain tensor.
    """

    @staticmethod
    def of(tensor: Tensor) -> Tensor:
        """The tensor must not be an inference tensor, which has no version to tell of a write."""
        return tensor.as_subclass(ReadOnlyWeight)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _C.DisableTorchFunctionSubclass():
            own = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            versions = [weight._version for weight in own]
            is_set = func in _SETTERS and isinstance(args[0], cls) and args[1] is not False
            result = None if is_set else func(*args, **kwargs)
            was_written = versions != [weight._version for weight in own]
            if is_set or was_written or any(weight.requires_grad for weight in own):
                raise RuntimeError(_MESSAGE)
            return tree_map(lambda value: _protected(value, own), result)

    # These writes advance no version, or do not pass `__torch_function__`.
    apply_ = map_ = map2_ = set_ = _refuse
    # Nothing would tell of a write to what these return.
    as_subclass = storage = _refuse_alias

    def __setattr__(self, name: str, value: Any) -> None:
        """`torch.utils.swap_tensors` begins with the class."""
        if name in ("real", "__class__"):
            _refuse()
        super().__setattr__(name, value)

    def __dlpack__(self, **options: Any) -> Any:
        """Most libraries ignore DLPack's read-only flag, so only a copy is exported."""
        if not options.get("copy"):
            raise BufferError("a quantized layer's weight is read-only, so export its clone()")
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which loads anywhere."""
        return self.clone().__reduce_ex__(protocol)


class ReadOnlyStorage(UntypedStorage):
    """The storage of a `ReadOnlyWeight`. PyTorch asks for it too, so it can still be read."""

    copy_ = fill_ = resize_ = byteswap = __setitem__ = _refuse

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A copy is a plain storage. PyTorch makes one by calling the original's type."""
        return UntypedStorage(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self.clone().__reduce__()


def _protected(value: Any, weights: list[Any]) -> Any:
    if type(value) is UntypedStorage and value._cdata in map(_C._storage_address, weights):
        value.__class__ = ReadOnlyStorage
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    if type(value) is not Tensor or value.layout is not torch.strided:
        return value
    # Asking for the storages themselves would compute the weight, which is meant to fuse.
    is_view = _C._storage_address(value) in map(_C._storage_address, weights)
    return ReadOnlyWeight.of(value) if is_view else value
