"""The types whose insides are understood. An older object of any other C type ends a watch."""

import collections
import contextvars
import functools
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import MISSING

# Values that cannot change, and hold nothing that can. A guard compares them by their identity, by
# `==`, or by their text where `==` would miss a difference.
SINGLETONS = frozenset((type(None), bool, type(...), type(NotImplemented), type(MISSING))) | {
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
}
EQUATABLE = frozenset((int, float, str, bytes, torch.device))
_NUMPY_SCALARS = {np.dtype(letter).type for letter in np.typecodes["AllInteger"] + "?efdFD"}
PRINTABLE = frozenset((complex, range, torch.finfo, torch.iinfo, *_NUMPY_SCALARS))
ATOMS = SINGLETONS | EQUATABLE | PRINTABLE

METHODS_IN_C = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
FUNCTIONS_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType, *METHODS_IN_C)
FIELDS_IN_C = types.GetSetDescriptorType, types.MemberDescriptorType
TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
CACHED_FUNCTION = type(functools.cache(abs))
# Objects that cannot change and are no user's data. A guard holds one, and compares its identity.
PINNED = frozenset(
    (*METHODS_IN_C, *FIELDS_IN_C, TUPLE_FIELD, types.CodeType, re.Pattern, np.ufunc)
) | {types.UnionType, types.GenericAlias}
# What pybind11 puts around each method of a class.
INSTANCE_METHOD = type(torch._C._InferenceMode.__dict__["__enter__"])

MAPPINGS = collections.OrderedDict, collections.defaultdict, dict
SEQUENCES = list, tuple, set, frozenset, collections.deque
CONTAINERS = (*MAPPINGS, *SEQUENCES)
# The objects that wrap others, and the attributes through which C code reaches those.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}
# The C types of which an instance may be older than the call.
READABLE = frozenset(
    (
        object,
        type,
        int,
        float,
        str,
        INSTANCE_METHOD,
        *CONTAINERS,
        *WRAPPERS,
        *PINNED,
        CACHED_FUNCTION,
    )
) | {
    *(types.SimpleNamespace, types.ModuleType, types.FunctionType, types.CellType),
    *(weakref.ref, threading.local, contextvars.ContextVar, torch._C.TensorBase, torch.Size),
    *(type(torch._C._VariableFunctions), internals.FUNCTION_BASE, internals.AUTOGRAD_ENGINE),
}
# A dict whose items are its attributes may have a dict's own methods under these names.
ATTRIBUTE_HOOKS = "__getattr__", "__setattr__", "__delattr__"

# Other rules follow or refuse a call of these, whatever they are.
_NEVER_CALLED_UNSEEN = "__call__", "__new__", "__torch_function__", "__torch_dispatch__"
_HEAP_TYPE = 1 << 9
_FLAGS = type.__dict__["__flags__"].__get__
_DICT_OFFSET = type.__dict__["__dictoffset__"].__get__
_MRO, _DICT = type.__dict__["__mro__"].__get__, type.__dict__["__dict__"].__get__
_bases: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    """The attribute as the class or a base defines it, or MISSING. With `after`, as for `super`."""
    if after is None and type(name) is str:
        return binary.module.member_of_class(kind, name, MISSING)
    bases = _MRO(kind)
    for base in bases[bases.index(after) + 1 :] if after else bases:
        if name in (members := _DICT(base)):
            return members[name]
    return MISSING


def is_in_python(kind: type, name: str) -> bool:
    """Whether the class's method is Python code, which is watched in its turn."""
    member = lookup(kind, name)
    return type(member.__func__ if type(member) is staticmethod else member) is types.FunctionType


def is_borrowed(name: str, member: Any) -> bool:
    """Whether a special method is C code that may do more than its name says, unseen.

    An example is `__getitem__ = object.__getattribute__`.
    """
    kind = type(member)
    if name in _NEVER_CALLED_UNSEEN:
        return False
    if kind in (staticmethod, classmethod):
        return is_borrowed(name, member.__func__) or type(member.__func__) in METHODS_IN_C
    if kind in METHODS_IN_C:
        owner = member.__objclass__
        is_followed = name in ATTRIBUTE_HOOKS and owner in MAPPINGS
        is_plain = owner in ATOMS or owner is torch._C.TensorBase or member.__name__ == "__repr__"
        return not (member.__name__ == name or is_followed or is_plain)
    return kind in (*FUNCTIONS_IN_C, functools.partial, CACHED_FUNCTION)


def field_of(value: Any, name: str) -> Any:
    """An attribute that C code provides, or MISSING if it is not set."""
    try:
        return object.__getattribute__(value, name)
    except (AttributeError, ValueError):
        return MISSING


def has_instance_dict(kind: type) -> bool:
    return bool(_DICT_OFFSET(kind))


def is_pinned(value: Any) -> bool:
    """Whether a guard may hold the object, and compare only its identity."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        return not is_bound(value)
    if kind in PINNED or kind is INSTANCE_METHOD or is_enum_in_c(kind):
        return True
    return dispatcher.is_operator(value) or dispatcher.is_operator_packet(value)


def members_of(kind: type) -> list[Any]:
    """The namespaces of the class and its bases."""
    return [_DICT(base) for base in _MRO(kind)]


def can_change(kind: type) -> bool:
    """Whether the class can get other attributes, or be freed."""
    return bool(_FLAGS(kind) & _HEAP_TYPE)


def base_in_c(kind: type) -> type:
    """The first of the class and its bases that is written in C.

    It decides what an instance holds.
    """
    if not can_change(kind):
        return kind
    if (found := _bases.get(kind)) is None:
        found = next(filter(_is_in_c, _MRO(kind)))
        if found is not kind:
            _bases[kind] = found
    return found


def _is_in_c(kind: type) -> bool:
    def belongs(member: Any) -> bool:
        if type(member) is types.BuiltinFunctionType:
            return member.__self__ is kind
        if type(member) is INSTANCE_METHOD:
            return True
        return type(member) in METHODS_IN_C and member.__objclass__ is kind

    return not can_change(kind) or any(map(belongs, _DICT(kind).values()))


def container_of(kind: type) -> Any:
    """The built-in container that the class is or extends, or None."""
    if kind in CONTAINERS:
        return kind
    return next(filter(CONTAINERS.__contains__, _MRO(kind)), None)


def is_enum_in_c(kind: type) -> bool:
    """Whether it is an enum of pybind11's, whose instances cannot change."""
    return "__entries" in _DICT(kind)


def is_bound(function: Any) -> bool:
    """Whether a built-in function is a method of some object that may change."""
    own = function.__self__
    is_record = type(own).__name__ == "PyCapsule" or "function_record" in type(own).__name__
    return own is not None and not isinstance(own, type | types.ModuleType) and not is_record


def name_of(kind: type) -> str:
    module = getattr(kind, "__module__", "builtins")
    return kind.__name__ if module == "builtins" else f"{module}.{kind.__name__}"
