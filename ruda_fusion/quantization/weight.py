"""The `weight` of a quantized layer: a tensor without memory, which dequantizes when it is read.

A write to it, or to a view of it, first gives the layer an ordinary weight again. Rounding the
write instead would lose most of a small update, such as a merged adapter's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda_fusion.engine import dispatcher
from ruda_fusion.quantization.tensor import Quantized

_C: Any = torch._C
_T: Any = Tensor
View = Callable[[Tensor], Tensor]

_NO_MEMORY = "a quantized layer's weight has no memory of its own, so use its clone()"
# These only read their arguments, and need no dispatch. So a call that uses them can be replayed.
_PRODUCTS = frozenset(
    (nn.functional.linear, nn.functional.multi_head_attention_forward, torch.addmm, torch.mm)
) | {torch.matmul, _T.matmul, _T.__matmul__}
# These would hand out the weight's memory, or work on it around the dispatcher.
_NEED_MEMORY = frozenset(
    (_T.untyped_storage, _T.storage, _T._typed_storage, _T.data_ptr, _T.share_memory_)
) | {_T.apply_, _T.map_, _T.map2_}
# The ops whose names begin like this make views, although their schemas do not say so.
_UNDECLARED_VIEWS = "unsafe_chunk", "unsafe_split", "_unsafe_view"
# For each quantized tensor that was written to: the parameter that took its place, and that
# parameter's memory, which views keep even if its `data` is replaced.
_written = weakref.WeakKeyDictionary[Quantized, tuple[nn.Parameter, Tensor]]()


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_NO_MEMORY)


class QuantizedWeight(Tensor):
    """A layer's quantized weight, or a view of it. Any other result of an op is a plain tensor."""

    _layer: Any
    _quantized: Quantized
    # Takes the whole weight to this view. It is None for the weight itself.
    _view: View | None

    @staticmethod
    def of(layer: nn.Module, quantized: Quantized) -> QuantizedWeight:
        return _new(layer, quantized, None, quantized.dtype, quantized.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and "out" not in kwargs and not _is_differentiated(args):
            return func(*map(_as_factor, args), **{k: _as_factor(v) for k, v in kwargs.items()})
        if args and isinstance(args[0], cls) and args[0]._is_written():
            return func(args[0].plain(), *args[1:], **kwargs)
        if func in _NEED_MEMORY:
            _refuse()
        with _C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            _refuse()
        if func.is_view or func.__name__.startswith(_UNDECLARED_VIEWS):
            # In inference mode `reshape` and its like arrive whole, and may turn out to be copies.
            parts = func.decompose(*args, **kwargs)
            return args[0]._viewed(func, args[1:], kwargs) if parts is NotImplemented else parts
        for at, formal in enumerate(func._schema.arguments):
            # Batch norm's schema does not say that it updates its statistics.
            is_statistic = formal.name.startswith("running_")
            if is_statistic or (formal.alias_info and formal.alias_info.is_write):
                for given in tree_leaves(args[at] if at < len(args) else kwargs.get(formal.name)):
                    if isinstance(given, cls):
                        given._make_writable()
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs))
        return func(*args, **kwargs)

    def _is_current(self) -> bool:
        """Whether the layer still has this weight."""
        own = vars(self._layer)
        return own.get("quantized") is self._quantized and "weight" not in own["_parameters"]

    def _is_written(self) -> bool:
        return not self._is_current() and self._quantized in _written

    def plain(self) -> Tensor:
        """Return a dequantized copy or, once the weight has been written to, the real tensor."""
        if self._is_written():
            parameter, memory = _written[self._quantized]
            return self._view(memory) if self._view else parameter
        whole = self._quantized.dequantize().contiguous()
        return self._view(whole) if self._view else whole

    def _make_writable(self) -> Tensor:
        if not self._is_written():
            if not self._is_current():
                raise RuntimeError("this is no longer the layer's weight: read `weight` again")
            parameter = self._layer.dequantize()
            _written[self._quantized] = parameter, parameter.data
        return self.plain()

    def _viewed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Return the view that an op gives, or the list of them."""
        earlier = self._view or (lambda whole: whole)

        def view(whole: Tensor) -> Any:
            return op(earlier(whole), *args, **kwargs)

        def wrap(like: Tensor, own_view: View) -> QuantizedWeight:
            layout = like.shape, like.stride(), like.storage_offset()
            with torch.inference_mode(self.is_inference()):
                return _new(self._layer, self._quantized, own_view, like.dtype, *layout)

        found = view(torch.empty(self._quantized.shape, dtype=self._quantized.dtype, device="meta"))
        if isinstance(found, Tensor):
            return wrap(found, view)
        return [wrap(like, _one_of(view, at)) for at, like in enumerate(found)]

    def t(self) -> Tensor:
        """The commonest view is made without the dispatcher, so that `x @ w.T` can be replayed."""
        if self._view or not self._is_current():
            return super().t()
        quantized = self._quantized
        rows, columns = quantized.shape
        return _new(self._layer, quantized, _T.t, quantized.dtype, (columns, rows), (1, columns))

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return super().T if self._view else self.t()

    # The rest stands in for what does not pass the dispatcher.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "__class__") or (name == "data" and self._view):
            _refuse()
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "data":
            self._make_writable().data = as_plain(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and self._view:
            _refuse()
        is_plain = mode or self._is_written()
        return self._make_writable().requires_grad_(mode) if is_plain else self

    set_ = _refuse

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        """Most libraries ignore DLPack's read-only flag, so only a copy is exported."""
        if not options.get("copy"):
            raise BufferError(_NO_MEMORY)
        return self.clone().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, format_spec: str) -> str:
        return format(self.clone(), format_spec)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which loads anywhere."""
        return self.clone().__reduce_ex__(protocol)


def _new(
    layer: nn.Module, quantized: Quantized, view: View | None, dtype: torch.dtype, *layout: Any
) -> QuantizedWeight:
    new = _T._make_wrapper_subclass(QuantizedWeight, *layout, dtype=dtype, device=quantized.device)
    new._layer, new._quantized, new._view = layer, quantized, view
    # C++ that asks for its address, as `to_dlpack` does, would get a null pointer.
    _C._set_throw_on_mutable_data_ptr(new)
    return new


def as_plain(value: Any) -> Any:
    return value.plain() if isinstance(value, QuantizedWeight) else value


def _as_factor(value: Any) -> Any:
    """Like `as_plain`, but a whole weight keeps the layout in which it unpacks fastest."""
    if isinstance(value, QuantizedWeight) and value._view in (None, _T.t) and value._is_current():
        whole = value._quantized.dequantize()
        return whole.t() if value._view else whole
    return as_plain(value)


def _is_differentiated(args: Any) -> bool:
    """Whether autograd would save the weight. It should then save the one without memory."""
    return torch.is_grad_enabled() and any(type(x) is Tensor and x.requires_grad for x in args)


def _one_of(views: Callable[[Tensor], Any], at: int) -> View:
    return lambda whole: views(whole)[at]


def _can_take_data(tensor: Tensor, source: Tensor) -> bool:
    """PyTorch asks this before `tensor.data = source`, which no hook of the source's sees.

    It would leave `tensor` without memory, and crash the process when that is read.
    """
    if isinstance(source, QuantizedWeight):
        if not source._is_written():
            _refuse()
        with _C.DisableTorchFunctionSubclass():
            _T.data.__set__(source, source.plain())
    return _CAN_TAKE_DATA._op_dk(_C.DispatchKey.CompositeImplicitAutograd, tensor, source)


_CAN_TAKE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
# Calls on plain tensors do not have this dispatch key.
_library = torch.library.Library("aten", "IMPL")
_library.impl(_CAN_TAKE_DATA, _can_take_data, "PythonTLSSnapshot")

dispatcher.hide_from_torch_compile(QuantizedWeight.__torch_dispatch__)
dispatcher.hide_from_torch_compile(QuantizedWeight.__torch_function__)
