"""The functions written in C that have a rule of their own. `RULES`, at the end, lists them."""

import abc
import contextvars
import copyreg
import functools
import itertools
import operator
import re
import sys
import types
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import MISSING, Load
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.watching import functions, kinds
from ruda_fusion.replay.watching.calls import Arguments, Calls, Keywords, Rule
from ruda_fusion.replay.watching.kinds import lookup
from ruda_fusion.replay.watching.outcome import HANDS_ON, IN_C, LENGTH, OPAQUE, Outcome

_VALUE_OR_MISSING, _VALUE = operator.methodcaller("get", MISSING), operator.methodcaller("get")
_CACHE_INFO, _MISSES_AND_SIZE = operator.methodcaller("cache_info"), operator.itemgetter(1, 3)
_FILTERS = functools.partial(getattr, warnings, "filters")
_REACHES_INTO_FIELDS = re.compile(r"\{[^{}:]*[.\[]")


def _call_object(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    """The `__call__` of a class written in C."""
    function, rest = args[0], args[1:]
    base = kinds.base_in_c(type(function))
    if issubclass(base, type):
        return calls.construct(args, kwargs)
    if base is functools.partial:
        if older := calls.state.find(function):
            for name in kinds.WRAPPERS[base]:
                calls.state.learn_attribute(older, name)
        calls.containers.read_shallowly(function.args)
        calls.containers.read_shallowly(function.keywords)
        return calls.call(function.func, (*function.args, *rest), function.keywords | kwargs)
    if base is kinds.CACHED_FUNCTION:
        return _call_cached(calls, function, rest, kwargs)
    if base in (staticmethod, types.MethodType, types.FunctionType, *kinds.FUNCTIONS_IN_C):
        return calls.call(function.__func__ if base is staticmethod else function, rest, kwargs)
    if base is weakref.ref:
        calls.containers.dereference(function)
    elif base is operator.itemgetter or base in functions.PURE_CLASSES:
        calls.containers.read_deeply(*rest, *kwargs.values())
    else:
        raise Uncapturable(f"it calls a {kinds.name_of(type(function))}")
    return IN_C


def _call_cached(calls: Calls, function: Any, args: Arguments, kwargs: Keywords) -> Outcome:
    """A hit in an `lru_cache`. Unless the cache has changed, asking again is a hit too."""
    state, before = calls.state, _MISSES_AND_SIZE(_CACHE_INFO(function))
    if (older := state.find(function)) is None:
        raise Uncapturable("it makes an lru_cache")
    for own in calls.containers.read_deeply(*args, *kwargs.values()).values():
        if isinstance(own, Tensor):
            raise Uncapturable("it gives a tensor to an lru_cache")
        if id(own) in state.objects and not isinstance(own, tuple):
            _take_address(calls, (own,), {})
    again = operator.methodcaller("__call__", *args, **kwargs)

    def guard(result: Any) -> None:
        if _MISSES_AND_SIZE(_CACHE_INFO(function)) != before:
            raise Uncapturable(
                f"it fills the cache of {getattr(function, '__name__', 'a function')}"
            )
        register = state.register_of(older)
        counts = state.program.add(Load.APPLY, register, _CACHE_INFO, ".cache_info()")
        counts = state.program.add(Load.APPLY, counts, _MISSES_AND_SIZE, "")
        state.learn(repr(before), Load.APPLY, counts, repr, "")
        state.learn(result, Load.APPLY, register, again, "()")

    return Outcome(is_opaque=True, on_result=guard)


# Attributes and classes.


def _get_attribute(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    if len(args) > 1 and isinstance(args[1], str):
        calls.attributes.load(args[0], str.__str__(args[1]))
    return HANDS_ON


def _get_by_default(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    calls.attributes.load_by_default(args[0], args[1])
    return HANDS_ON


def _vars(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    return _get_attribute(calls, (args[0], "__dict__"), {}) if args else NotImplemented


def _bind(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    """The `__get__` of a function, which makes a method, or of an attribute in C."""
    member, owner = args[:2]
    if type(member) in kinds.FIELDS_IN_C and lookup(type(owner), member.__name__) is member:
        return _get_by_default(calls, (owner, member.__name__), {})
    is_plain = type(member) in (types.FunctionType, staticmethod, classmethod, *kinds.METHODS_IN_C)
    return IN_C if is_plain else NotImplemented


def _test_class(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    """`isinstance` and `issubclass`. Their hooks are Python, and are watched in their turn."""
    value, classes = args
    calls.state.guard_class(value if isinstance(value, type) else type(value))
    if type(lookup(type(value), "__class__")) is not types.GetSetDescriptorType:
        calls.attributes.load(value, "__class__")
    calls.containers.read_deeply(classes.__args__ if type(classes) is types.UnionType else classes)


def _test_abstract_subclass(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    abstract, tested = args
    answers = calls.state.program.guard_abstract_answers()
    _test_class(calls, (tested, abstract), {})
    return OPAQUE._replace(on_result=functools.partial(answers.note, abstract, tested))


def _test_abstract_instance(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    """It comes to a test of the object's class, unless that class or the metaclass meddles."""
    abstract, value = args
    kind, getter = type(value), lookup(type(value), "__getattribute__")
    calls.state.program.abstract_answers.can_renew &= (
        lookup(kind, "__class__") is lookup(object, "__class__")
        and type(getter) is types.WrapperDescriptorType
        and getter.__objclass__ in (object, *kinds.CONTAINERS, *kinds.ATOMS)
        and lookup(type(abstract), "__subclasscheck__") is abc.ABCMeta.__subclasscheck__
    )
    _test_class(calls, (value, abstract), {})
    return _test_abstract_subclass(calls, (abstract, kind), kwargs)


def _take_apart(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    """`object.__reduce_ex__` or `__getstate__`, as `copy` calls them on an object with a dict."""
    value, kind = args[0], type(args[0])
    has_slots = any(members.get("__slots__") for members in kinds.members_of(kind))
    if kinds.base_in_c(kind) not in (object, types.SimpleNamespace) or has_slots:
        return NotImplemented
    calls.containers.read_item(calls.state.modules(), "copyreg")
    calls.attributes.load(copyreg, "__newobj__")
    for name in ("__reduce__", "__getstate__", "__dict__"):
        calls.attributes.load(value, name)
    if older := calls.state.find(value):
        calls.containers.read_shallowly(calls.state.instance_dict(older).value)
    return IN_C


# Addresses and text.


def _take_address(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    (value,) = args
    if calls.state.marks.has(value):
        raise Uncapturable("it takes the address of a number that changes")
    if older := calls.state.objects.get(id(value)):
        calls.state.learn_part(older, id, "'s id")
    elif isinstance(value, type):
        calls.state.guard_class(value)
    elif type(value) in kinds.EQUATABLE:
        calls.state.insist_on(value)
        calls.containers.addresses.add(id(value))
    elif type(value) not in kinds.SINGLETONS and not kinds.is_pinned(value):
        calls.containers.addresses.add(id(value))


def _hash(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    for own in calls.containers.read_deeply(args[0]).values():
        if not isinstance(own, tuple | frozenset | str | int):
            if isinstance(own, Tensor) or not kinds.is_in_python(type(own), "__hash__"):
                _take_address(calls, (own,), {})
            if id(own) in calls.containers.addresses:
                raise Uncapturable("it hashes a new object")


def _describe(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    calls.describe(*args, *kwargs.values())


def _format_fields(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    if _REACHES_INTO_FIELDS.search(args[0]):
        raise Uncapturable("it formats an attribute or an item with str.format")
    calls.describe(*args, *kwargs.values())


# Iterators.


def _iterate(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    return calls.containers.read_shallowly(args[0]) if len(args) == 1 else NotImplemented


def _next(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    calls.containers.read_shallowly(args[0])
    return Outcome(hands_on=True, reads_numbers=True)


def _length(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    calls.containers.read_length(args[0])
    return LENGTH


def _sum(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    is_listed = len(args) == 1 and type(args[0]) in (list, tuple)
    if is_listed and {*map(type, args[0])} == {Tensor}:
        return calls.call_operator(sum, args, kwargs)
    return NotImplemented


# State that C code keeps.


def _use_variable(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    """Any method of a `ContextVar`."""
    state, variable = calls.state, args[0]
    if (older := state.find(variable)) is None:
        raise Uncapturable("it makes a context variable")
    if variable not in calls.variables:
        calls.variables[variable] = state.learn_part(older, _VALUE_OR_MISSING, ".get()")
        state.learn_part(older, _VALUE, ".get()")  # the default


def _reset_variable(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    calls.state.find_readable(args[-1])  # an older token is refused
    _use_variable(calls, args, kwargs)


def _warn(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    """A replay gives the warning again, under the same filters."""
    names = "message", "category", "stacklevel"
    given = dict(zip(names, args, strict=False)) | kwargs
    if type(given.get("message")) is not str or not given.keys() <= set(names):
        return NotImplemented
    calls.state.marks.pin(*given.values())
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    for _ in range(given.get("stacklevel", 1) - 1):
        frame = frame.f_back or frame
        if frame.f_globals.get("__package__") == __package__:
            raise Uncapturable("it gives a warning that names its caller's line")
    calls.containers.read_deeply(calls.state.ask(_FILTERS, "warnings.filters"))
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    calls.warnings.append(
        (given["message"], given.get("category") or UserWarning, *place, registry)
    )
    return OPAQUE


def _item(calls: Calls, args: Arguments, kwargs: Keywords) -> Any:
    return IN_C if len(args) == 1 and calls.state.counters.follow_item(args[0]) else NotImplemented


def _enter_device(calls: Calls, args: Arguments, kwargs: Keywords) -> Outcome:
    """`with torch.device(...)`, for which C++ makes a function mode."""
    calls.state.guard_class(internals.DeviceContext)
    return Outcome(hands_on=True, constructs=internals.DeviceContext)


# Autograd.


def _apply_function(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    """`autograd.Function.apply`. C++ calls that class's Python, with a new context."""
    for name in ("forward", "setup_context"):
        calls.attributes.load(args[0], name)
    calls.attributes.load(internals.context_class_of(args[0]), "apply")
    for argument in (*args[1:], *kwargs.values()):
        calls.state.guard_class(type(argument))


def _run_backward(calls: Calls, args: Arguments, kwargs: Keywords) -> None:
    """Autograd reads and sets the gradients of older leaves, and runs their hooks."""
    state = calls.state
    calls.containers.read_deeply(*args[1:], *kwargs.values())
    state.marks.pin_all()  # autograd's nodes have kept sizes and scalars as they were
    for older in list(state.objects.values()):
        if issubclass(type(older.value), Tensor) and internals.is_trained_leaf(older.value):
            if state.learn_part(older, binary.module.has_node_hooks, "'s hooks"):
                raise Uncapturable("C++ waits for a gradient, as in DistributedDataParallel")
            for name in internals.LEAF_SETTINGS:
                calls.containers.read_deeply(state.learn_attribute(older, name))
            calls.attributes.store_field(older, internals.GRADIENT, reads=True)


# By the owner and the name, as `functions.identify` gives them. An owner of None stands for any.
RULES: dict[tuple[Any, str], Rule] = {
    (None, "__call__"): _call_object,
    (None, "__getattribute__"): _get_by_default,
    (None, "__get__"): _bind,
    (None, "__setattr__"): lambda calls, args, _: calls.attributes.store_by_default(*args[:2]),
    (None, "__delattr__"): lambda calls, args, _: calls.attributes.store_by_default(
        args[0], args[1], True
    ),
    (object, "__reduce_ex__"): _take_apart,
    (object, "__getstate__"): _take_apart,
    ("builtins", "getattr"): _get_attribute,
    ("builtins", "hasattr"): _get_attribute,
    ("builtins", "setattr"): lambda calls, args, _: calls.attributes.store(*args[:2]),
    ("builtins", "delattr"): lambda calls, args, _: calls.attributes.store(args[0], args[1], True),
    ("builtins", "vars"): _vars,
    ("builtins", "isinstance"): _test_class,
    ("builtins", "issubclass"): _test_class,
    (None, "__instancecheck__"): lambda calls, args, _: _test_class(calls, args[::-1], {}),
    (None, "__subclasscheck__"): lambda calls, args, _: _test_class(calls, args[::-1], {}),
    ("_abc", "_abc_instancecheck"): _test_abstract_instance,
    ("_abc", "_abc_subclasscheck"): _test_abstract_subclass,
    ("builtins", "callable"): lambda calls, args, _: _test_class(calls, (args[0], ()), {}),
    ("builtins", "len"): _length,
    ("builtins", "sum"): _sum,
    ("builtins", "iter"): _iterate,
    ("builtins", "next"): _next,
    ("builtins", "id"): _take_address,
    ("builtins", "hash"): _hash,
    **{("builtins", name): _describe for name in ("repr", "ascii", "format")},
    **{(str, name): _format_fields for name in ("format", "format_map")},
    (str, "__mod__"): _describe,
    ("_operator", "getitem"): lambda calls, args, _: calls.subscript(*args),
    (itertools.chain, "from_iterable"): lambda calls, args, _: calls.read_and_call(*args[1:]),
    (contextvars.ContextVar, "get"): _use_variable,
    (contextvars.ContextVar, "set"): _use_variable,
    (contextvars.ContextVar, "reset"): _reset_variable,
    # Autograd hands a copy of the context to its threads. Looking into one is refused.
    ("_contextvars", "copy_context"): lambda *_: None,
    ("torch._C", "_stash_obj_in_tls"): lambda *_: None,
    (internals.TENSOR_BASE, "item"): _item,
    (torch.device, "__enter__"): _enter_device,
    ("_warnings", "warn"): _warn,
    (internals.FUNCTION_BASE, "apply"): _apply_function,
    (internals.AUTOGRAD_ENGINE, "run_backward"): _run_backward,
}
