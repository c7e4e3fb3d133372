"""What a call reads and writes. Python code is watched in its turn, so the rules here are for C."""

import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ruda_fusion.engine import dispatcher, lifecycle
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import MISSING
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.recording.torchscript import ScriptFunction
from ruda_fusion.replay.sizes.arguments import leaves
from ruda_fusion.replay.sizes.marks import NUMBERS
from ruda_fusion.replay.watching import functions, kinds
from ruda_fusion.replay.watching.attributes import Attributes
from ruda_fusion.replay.watching.containers import Containers, is_plain_key, items_of
from ruda_fusion.replay.watching.kinds import ATOMS, container_of, lookup
from ruda_fusion.replay.watching.outcome import HANDS_ON, IN_C, OPAQUE, Outcome
from ruda_fusion.replay.watching.state import OlderState

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
# It gets the `Calls`, and the arguments with `self` in front. None is `IN_C`, and NotImplemented
# passes the call on to the general rules.
Rule = Callable[["Calls", Arguments, Keywords], Any]


class Calls:
    """Follows the calls of one watched call. `rules` are those of `special.py`."""

    def __init__(self, state: OlderState, rules: Mapping[tuple[Any, str], Rule]) -> None:
        self.state, self._rules = state, rules
        self.containers = Containers(state)
        self.attributes = Attributes(state, self.containers, self.call)
        # Each context variable that was used, with its value from before the call.
        self.variables: dict[Any, Any] = {}
        # The arguments of `warnings.warn_explicit` for each warning that was given.
        self.warnings: list[Arguments] = []
        self._asked: set[Any] = set()

    def call(self, function: Any, args: Arguments, kwargs: Keywords | None = None) -> Outcome:
        kind, kwargs = type(function), kwargs or {}
        if kind is types.FunctionType:
            self.state.find(function)
            return HANDS_ON
        if kind is types.MethodType:
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if kind in kinds.FUNCTIONS_IN_C:
            return self._call_c(function, args, kwargs)
        if kind is kinds.INSTANCE_METHOD:
            return self.call(function.__func__, args, kwargs)
        if function is lifecycle.leave:  # the end of a context
            return IN_C
        if dispatcher.is_operator(function) or dispatcher.is_operator_packet(function):
            return self._call_op(function, args, kwargs)
        if kind is ScriptFunction and (older := self.state.find(function)):
            self.state.ask(weakref.ref(older.value), function.name)  # it must be this very one
            self.call_operator(function, args, kwargs)
            return OPAQUE
        self.state.guard_class(kind)
        special = lookup(kind, "__call__")
        if type(special) is types.FunctionType:
            return HANDS_ON
        if special is MISSING:
            return IN_C
        self.state.find_readable(function)
        if type(special) in kinds.METHODS_IN_C:
            return self._call_c(special, (function, *args), kwargs)
        raise Uncapturable(f"it calls a {kinds.name_of(kind)}")

    def call_operator(self, function: Any, args: Arguments, kwargs: Keywords) -> None:
        """A function of PyTorch's that comes to ops, and does nothing else."""
        self.containers.read_operands(*args, *kwargs.values())
        self.state.shadows.follow(function, args, kwargs)

    def _call_op(self, op: Any, args: Arguments, kwargs: Keywords) -> Outcome:
        """A call through `torch.ops`. The kernel of a custom op is Python, and is watched."""
        is_built_in = dispatcher.namespace_of(op) in functions.BUILT_IN_NAMESPACES
        if is_built_in and functions.is_recorded_as_op(dispatcher.name_of(op), args):
            self.call_operator(op, args, kwargs)
            return Outcome(hands_on=True, kernels=frozenset())
        if (definition := internals.definition_of(op)) is None:
            raise Uncapturable(f"it calls {op}")
        operands = self.containers.read_deeply(*args, *kwargs.values()).values()
        if torch.is_grad_enabled() and any(map(internals.requires_grad, operands)):
            raise Uncapturable(f"it needs the gradient of {op}")
        self.state.ask(weakref.ref(definition), str(op))
        for name in (internals.CUSTOM_KERNELS, *internals.CUSTOM_CASTS):
            self.attributes.load(definition, name)
        self.containers.read_deeply(kernels := getattr(definition, internals.CUSTOM_KERNELS))
        return Outcome(kernels=frozenset(id(kernel.__code__) for kernel in kernels.values()))

    def call_unseen(self, function: Any) -> Outcome:
        """A call with arguments that have been read in full, and that only C code has in hand."""
        self.check_callback(function)
        return Outcome(constructs=function if isinstance(function, type) else None)

    def describe(self, *values: Any) -> None:
        """`repr(value)` and its like. The default text of an object has its address in it."""
        for own in self.containers.read_deeply(*values).values():
            kind = type(own)
            has_text = container_of(kind) or issubclass(
                kind, type | BaseException | slice | int | str
            )
            if not has_text and type(lookup(kind, "__repr__")) is not types.FunctionType:
                raise Uncapturable(f"it turns a {kinds.name_of(kind)} into text")

    def subscript(self, container: Any, key: Any) -> Outcome:
        """`container[key]`. A defaultdict may call its factory, and then writes."""
        if issubclass(type(container), torch.Tensor):
            self.call_operator(operator.getitem, (container, key), {})
            return IN_C
        self.containers.look_up(container, key)
        # C code may call the key's `__index__` or `__hash__`.
        outcome = HANDS_ON if is_plain_key(key) else Outcome(hands_on=True, reads_numbers=True)
        if not issubclass(type(container), collections.defaultdict):
            return outcome
        state = self.state
        older = state.find(container)
        factory = (
            state.learn_attribute(older, "default_factory") if older else container.default_factory
        )
        # Looking the key up here would run its `__hash__` once more, unseen.
        size = dict.__len__(container)

        def note_default(result: Any) -> None:
            if dict.__len__(container) > size:
                self.check_callback(factory)
                self.containers.note_added(container, key)
                if isinstance(factory, type) and id(result) not in state.objects:
                    state.note_new(result)

        constructs = factory if isinstance(factory, type) else None
        return outcome._replace(constructs=constructs, on_result=note_default)

    def read_pairs(self, sources: Sequence[Any]) -> None:
        """The arguments of `dict` or `update`.

        C reads a mapping of Python's through its methods.
        """
        for source in sources:
            self.containers.read_shallowly(source)
            if issubclass(type(source), dict):
                self.containers.read_deeply(*items_of(source))
            if type(source) is not dict:
                self.attributes.load(source, "keys")
                self.attributes.load(source, "items")
                self.containers.read_deeply(source)

    def read_and_call(self, *values: Any) -> None:
        """C code looks into these arguments, and may call any that can be called."""
        self.containers.read_deeply(*values)
        for value in filter(callable, values):
            self.check_callback(value)

    def check_callback(self, function: Any) -> None:
        """C will call this, unseen, on values that have been read in full."""
        kind = type(function)
        if kind is types.MethodType:
            return self.check_callback(function.__func__)
        if kind is functools.partial:
            self.read_and_call(*function.args, *function.keywords.values())
            self.containers.read_deeply(function.args, function.keywords)
            return self.check_callback(function.func)
        if function is None or type(lookup(kind, "__call__")) is types.FunctionType:
            return None
        if kind in (types.FunctionType, operator.itemgetter) or function in (len, type):
            return None
        if isinstance(function, type):
            self.state.guard_class(function)
            base = kinds.base_in_c(function)
            if base is not str and (base in functions.PURE_CLASSES or _is_harmless_to_make(base)):
                return None
        elif kind in kinds.FUNCTIONS_IN_C:
            owner, name, bound = functions.identify(function, ())
            is_known = functions.is_operator(owner, name, ()) or functions.is_pure(owner, name)
            is_text = name in ("format", "format_map", "__mod__")
            if functions.is_operator(owner, name, ()):  # it may learn the size of any tensor
                self.state.marks.pin_all()
                self.state.marks.symbols.make_no_more()
            if is_known and not is_text and all(type(own) in ATOMS for own in bound):
                return self.state.marks.pin(*bound)
        raise Uncapturable(f"it has C code call {getattr(function, '__name__', kind.__name__)}")

    def ask_again(self, function: Any, args: Arguments, kwargs: Keywords) -> None:
        """Guard the answer of a function that only reads."""
        if not all(type(own) in ATOMS for own in (*args, *kwargs.values())):
            raise Uncapturable(f"it calls {function.__name__} on an object")
        self.state.marks.pin(*args, *kwargs.values())
        if (key := (id(function), args, *kwargs.items())) not in self._asked:
            self._asked.add(key)
            self.state.ask(functools.partial(function, *args, **kwargs), f"{function.__name__}()")

    def _call_c(self, function: Any, args: Arguments, kwargs: Keywords) -> Outcome:
        given, marks = args, self.state.marks
        owner, name, args = functions.identify(function, args)
        rule = self._rules.get((owner, name)) or self._rules.get((None, name))
        if rule and (outcome := rule(self, args, kwargs)) is not NotImplemented:
            return outcome or IN_C
        if marks and not kwargs and self._follow_numbers(function, owner, name, args):
            return IN_C
        if isinstance(owner, type):
            if name in ("__new__", "__init__"):
                return self._make(owner, args[1:], kwargs, args[0] if name == "__init__" else None)
            if container_of(owner):
                return self._call_container(owner, name, args, kwargs)
        everything = [*args, *kwargs.values()]
        is_on_new = bool(args) and id(args[0]) not in self.state.objects
        is_operator = functions.is_operator(owner, name, args)
        is_pytorchs = is_operator or functions.is_helper(function, owner, name)
        if is_pytorchs and functions.SIZE_BLIND.fullmatch(name):
            self.containers.read_operands(*everything)
        elif is_operator:
            is_bound = len(args) > len(given)
            self.call_operator(getattr(owner, name) if is_bound else function, args, kwargs)
        elif is_pytorchs:
            self.containers.read_deeply(*everything)
            self.state.shadows.pin(everything)
        elif (owner, name) in functions.QUESTIONS:
            self.ask_again(function, args, kwargs)
        elif functions.is_pure(owner, name) or (is_on_new and functions.is_local(owner, name)):
            self.read_and_call(*everything)
        else:
            prefix = owner if isinstance(owner, str) else kinds.name_of(owner)
            raise Uncapturable(f"it calls {prefix}.{name}".replace("builtins.", ""))
        return IN_C

    def _follow_numbers(self, function: Any, owner: Any, name: str, args: Arguments) -> bool:
        """Whether it is a pure function of marked numbers, such as `min(x.shape)`."""
        if (owner, name) == (torch.Size, "numel"):
            function = torch.Size.numel
        elif isinstance(owner, type) or not functions.is_pure(owner, name):
            return False
        if len(args) == 1 and container_of(type(args[0])):
            self.containers.read_shallowly(args[0])
        return self.state.marks.follow(function, args)

    def _call_container(self, owner: type, name: str, args: Arguments, kwargs: Keywords) -> Outcome:
        containers, is_mapping = self.containers, issubclass(owner, dict)
        if not args or isinstance(args[0], type):  # such as `fromkeys`
            containers.read_deeply(*args)
            return Outcome(constructs=args[0] if args else None)
        own, *others = args
        if name == "__getitem__":
            return self.subscript(*args)
        if name == "__len__":
            containers.read_length(own)
        elif name in ("keys", "values", "items", "copy", "__copy__", "__iter__", "__reversed__"):
            containers.read_shallowly(own)
        elif name == "__repr__":
            self.describe(own)
        elif is_mapping and others and name in ("get", "__contains__"):
            containers.look_up(own, others[0])
        elif is_mapping and others and name in ("__setitem__", "setdefault"):
            containers.write_item(own, others[0], reads=name == "setdefault")
        elif is_mapping and others and name in ("__delitem__", "pop"):
            containers.remove_item(own, others[0])
        elif owner is list and name in ("append", "extend"):
            containers.append_to(own)
            for other in others if name == "extend" else ():
                containers.read_shallowly(other)
        elif name in ("append", "appendleft", "insert", "pop", "popleft", "clear", "reverse"):
            self.state.marks.pin(*others[: name in ("insert", "pop")])  # the position
            containers.rewrite(own)
        elif is_mapping and name in ("update", "__ior__"):
            containers.rewrite(own)
            self.read_pairs(others)
        else:
            containers.read_deeply(*args)
            self.read_and_call(*kwargs.values())  # the key of `sort`
            if not functions.READING_METHODS.fullmatch(name):
                containers.rewrite(own)
        return IN_C

    # Making objects.

    def construct(self, args: Arguments, kwargs: Keywords) -> Outcome:
        """`type.__call__`: `__new__`, and then `__init__`."""
        kind, *rest = args
        self.state.guard_class(kind)
        if kind is type and len(rest) == 1:
            self.state.guard_class(type(rest[0]))
            return IN_C
        if kind in NUMBERS and not kwargs and self.state.marks.follow(kind, rest):
            return IN_C
        base = kinds.base_in_c(kind)
        # Python's own methods are watched, and with them any call that they make of the base's.
        filler = "__init__" if base is object or base.__init__ is not object.__init__ else "__new__"  # type: ignore[misc]
        is_new_harmless = kinds.is_in_python(kind, "__new__") or _is_harmless_to_make(base)
        if not (kinds.is_in_python(kind, filler) and is_new_harmless):
            self._make(base, tuple(rest), kwargs, None)
        if kind in (tuple, list) and rest and type(rest[0]) is types.GeneratorType:
            return Outcome(collects=rest[0].gi_frame)
        return Outcome(hands_on=True, constructs=kind, reads_numbers=True)

    def _make(self, base: type, args: Arguments, kwargs: Keywords, own: Any) -> Outcome:
        """The `__new__` or the `__init__` of a class written in C."""
        containers = self.containers
        if own is not None and base is not object and id(own) in self.state.objects:
            raise Uncapturable(f"it initialises an older {kinds.name_of(base)} again")
        if base in kinds.MAPPINGS or base is types.SimpleNamespace:
            self.read_pairs(args[1:] if base is collections.defaultdict else args)
        elif base in functions.SHALLOW or issubclass(base, tuple):
            for value in (*args, *kwargs.values()):
                containers.read_shallowly(value)
        elif base is str:
            self.describe(*args, *kwargs.values())
        elif base is bool and args:
            containers.read_length(args[0])
        elif base is slice:
            containers.read_operands(*args)
        elif base is operator.itemgetter:
            self.state.marks.pin(*leaves(args))
        elif base in functions.PURE_CLASSES or base is torch._C.TensorBase:
            containers.read_deeply(*args, *kwargs.values())
        elif base in functions.CALLING:
            self.read_and_call(*args, *kwargs.values())
        elif base is weakref.ref and len(args) > 1:
            raise Uncapturable("it makes a weak reference with a callback")
        elif not _is_harmless_to_make(base):
            raise Uncapturable(f"it makes a {kinds.name_of(base)}")
        return IN_C


def _is_harmless_to_make(base: type) -> bool:
    """Whether making an instance changes nothing, and reads no more than its arguments."""
    is_listed = base in functions.KEEPING or base in functions.TORCH_GUARDS or base is weakref.ref
    return is_listed or base in kinds.CONTAINERS or issubclass(base, BaseException)
