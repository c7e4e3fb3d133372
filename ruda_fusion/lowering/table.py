"""The table of lowering rules, and the mapping from an ATen overload's schema to its rule.

To add an elementwise op, write its formula for one element in a file of `ops/`:

    @pointwise("softplus")
    def softplus(x: Node, beta: Operand, threshold: Operand) -> Node:
        return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)

The name is ATen's. `pointwise` does the broadcasting and the type promotion, and computes 16-bit
floats in fp32. A formula may use any primitive of `ir/node.py`. Other rules use `lowers`. They take
a `LoweringCall` first, get tensors as `Array`s, and return an `Array` or a list of them:

    @lowers("count_nonzero", exact=True)
    def count_nonzero(call: LoweringCall, x: Array, dim: Dims) -> Array:
        return sum_(call, x.to(BOOL), dim, dtype=None)

A rule is called with the schema's arguments, with defaults filled in and without `out`. It serves
every overload whose arguments fit its parameters, including the in-place and `out=` variants. An
elementwise rule also serves each item of the `_foreach_` op of the same name.

tests/differential/test_opinfo.py compares a new rule with eager, if PyTorch has samples for the op.
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ruda_fusion.ir.node import Node
from ruda_fusion.lowering.array import Array, Scalar, Scatter, Slabs, Unfusible, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.trace.call import ArgumentRoles
from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.ops import OWN_NAMESPACE

Function = TypeVar("Function", bound=Callable[..., Any])
# The schema types that have one entry for each item of a `_foreach_` op.
_LISTS = ("List[Tensor]", "List[number]")


@dataclass(frozen=True)
class LoweringRule:
    """The function that lowers an op, and the options that `lowers` was given for it."""

    build: Callable[..., Any]
    # Whether floating results equal eager's bit for bit. A rule may still call `approximate`.
    exact: bool = False
    # Whether each element of the result depends only on the same element of each operand.
    elementwise: bool = False
    # The scalar arguments that are compiled in when their value is one of `SPECIAL_SCALARS`.
    literal: tuple[str, ...] = ()
    # Whether the scalars' values decide the result's shape, as in `arange`.
    shaped_by_scalars: bool = False
    # Integer arguments that are sizes, though the schema does not say so.
    sizes: tuple[str, ...] = ()
    # A "shrinker", which edits the dict of named arguments so that they fit the probe tensors.
    # It must treat all size arguments from 3 up alike, and all from -3 down, as they share a probe.
    shrink: Callable[[dict[str, Any]], None] | None = None
    # Each size of a probe tensor, other than 0 and 1, is a multiple of this.
    size_multiple: int = 1
    # Whether the rule compares all sizes itself. Its probes then have one size other than 0 and 1,
    # and so are few. That matters where a library makes a plan for each new shape.
    checks_sizes: bool = False
    # Whether the probe takes so long on this device that its outcome is kept on disk. The shrinker
    # must then leave arguments that show every choice of layout that the library makes.
    is_slow_to_probe: Callable[[DeviceFeatures], bool] = lambda features: False
    # Whether the op is a library's, such as a matmul. Its numbers are constants, not `Scalar`s.
    library: bool = False
    # A cheap test of whether the call is worth a probe. It gets the arguments by name, with a
    # `TensorKey` for each tensor.
    admits: Callable[[dict[str, Any], DeviceFeatures], bool] | None = None
    # For each integer that the op returns: its position, and the operand and axis whose size it is.
    integers: tuple[tuple[int, int, int], ...] = ()
    # The rule for a call with a complex operand or result. Only its `build` and `exact` count.
    for_complex: "LoweringRule | None" = None
    # Whether it is in the table `GENERATED`.
    is_generated: bool = False
    # Whether its stages take the place of a call of a library, such as a matmul.
    replaces_call: bool = False


# By ATen name, such as "add", or by the name of one overload, such as "mm.default".
RULES: dict[str, LoweringRule] = {}
# The rules that come before those on a device without libraries. See `generated/`.
GENERATED: dict[str, LoweringRule] = {}


def lowers(*names: str, **options: Any) -> Callable[[Function], Function]:
    """A decorator that registers a rule for these ATen ops. `options` are `LoweringRule`'s fields.

    A name of the form `name.overload` picks a single overload.
    """

    def register(build: Function) -> Function:
        RULES.update(dict.fromkeys(names, LoweringRule(build, **options)))
        return build

    return register


def generates(*names: str, **options: Any) -> Callable[[Function], Function]:
    """Like `lowers`, for the table `GENERATED`. Such a rule refuses complex numbers by itself."""

    def register(build: Function) -> Function:
        rule = LoweringRule(build, is_generated=True, for_complex=LoweringRule(build), **options)
        GENERATED.update(dict.fromkeys(names, rule))
        return build

    return register


def lowers_complex(*names: str, exact: bool = False) -> Callable[[Function], Function]:
    """A decorator that gives ops which have a rule another one for complex numbers."""

    def register(build: Function) -> Function:
        for name in names:
            RULES[name] = replace(RULES[name], for_complex=LoweringRule(build, exact))
        return build

    return register


def admit_complex(*names: str, exact: bool = False) -> None:
    """Let the rules of these ops serve complex numbers too."""
    for name in names:
        lowers_complex(name, exact=exact)(RULES[name].build)


def pointwise(
    *names: str, floating: bool = False, exact: bool = False, **conversion: bool
) -> Callable[[Function], Function]:
    """A decorator that registers an elementwise rule, given the formula for one element.

    A `floating` op turns integers into floats. `conversion` may hold `rounded` and `wraps`, which
    say how scalar arguments are converted, as `LoweringCall.map` explains.
    """

    def register(formula: Function) -> Function:
        def build(call: LoweringCall, *args: Any, **kwargs: Any) -> Array:
            # Keyword scalars, such as `alpha`, take no part in promotion.
            dtype = call.floating(*args) if floating else call.promoted(*args)
            return call.map(formula, dtype, *args, *kwargs.values(), **conversion)

        build.__signature__ = _rule_signature(formula)  # type: ignore[attr-defined]
        lowers(*names, exact=exact, elementwise=True)(build)
        return formula

    return register


def _rule_signature(formula: Callable[..., Node]) -> inspect.Signature:
    """The formula's signature with `call` in front, which `overload_of` matches schemas against."""
    own = inspect.signature(formula)
    call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_ONLY)
    return own.replace(parameters=[call, *own.parameters.values()])


@dataclass(frozen=True)
class Overload:
    """One overload of an ATen op: its rule, and how its schema maps onto that rule."""

    rule: LoweringRule
    arguments: tuple[Any, ...]
    # The names of the arguments that the op writes and returns, such as `self` or `out`.
    destinations: tuple[str, ...]
    # The names of the arguments that hold sizes.
    sizes: frozenset[str]
    # For a `_foreach_` op, the names and positions of the arguments that have an entry per item.
    lists: dict[str, int]

    @functools.cached_property
    def roles(self) -> ArgumentRoles:
        """Which arguments the engine should read as scalars, and which as sizes."""
        numbers = [
            (at, argument.name)
            for at, argument in enumerate(self.arguments)
            if re.fullmatch(
                r"(Optional\[)?(number|float|Tensor)\]?|List\[number\]", str(argument.type)
            )
        ]
        return ArgumentRoles(
            frozenset(key for pair in numbers for key in pair if not self.rule.library),
            self.rule.shaped_by_scalars,
            self.sizes.union(at for at, a in enumerate(self.arguments) if a.name in self.sizes),
        )

    def items(self, args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """The positional arguments of each item of a `_foreach_` op. Any other op is one item."""
        lists = self.lists.values()
        lengths = {len(args[at]) for at in lists} or {1}
        require(len(lengths) == 1 and 0 not in lengths)
        return [
            tuple(arg[item] if at in lists else arg for at, arg in enumerate(args))
            for item in range(lengths.pop())
        ]

    def run(self, func: Any, named: dict[str, Any]) -> tuple[Any, ...]:
        """Run one item in PyTorch, and return its results."""
        args, kwargs = self.split(named | {name: [named[name]] for name in self.lists}, outs=True)
        returned = func(*args, **kwargs)
        if self.lists:
            return tuple(returned or [named["self"]])
        return returned if isinstance(returned, tuple) else (returned,)

    def named(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name, with defaults filled in."""
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Each argument's default by its name, in the schema's order."""
        return {argument.name: argument.default_value for argument in self.arguments}

    def split(self, named: dict[str, Any], outs: bool = False) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of `named`. It leaves off the `out` arguments unless `outs` is set."""
        used = [argument for argument in self.arguments if outs or not argument.is_out]
        args = [named[argument.name] for argument in used if not argument.kwarg_only]
        return args, {
            argument.name: named[argument.name] for argument in used if argument.kwarg_only
        }

    def build(
        self, call: LoweringCall, named: dict[str, Any], undefined: tuple[int, ...]
    ) -> tuple[Any, ...]:
        """Run the rule, for its `Array`s, `Scatter`s or `Slabs`, but for those at `undefined`."""
        args, kwargs = self.split(named)
        dtypes = [*call.dtypes, *(a.dtype for a in args if isinstance(a, Array | Scalar))]
        rule = self.rule.for_complex if any(dtype.is_complex for dtype in dtypes) else self.rule
        if rule is None:
            raise Unfusible("no lowering for complex numbers")
        built = rule.build(call, *args, **kwargs)
        results = (built,) if isinstance(built, Array | Scatter | Slabs) else tuple(built)
        results = tuple(result for at, result in enumerate(results) if at not in undefined)
        if not rule.exact and not all(dtype.is_integral for dtype in dtypes):
            call.approximate()
        require(len(results) == len(call.dtypes) and None not in results, "unexpected results")
        return results


@functools.cache
def overload_of(func: Any, has_libraries: bool = True) -> Overload | None:
    """The `Overload` for a PyTorch op, or None if no rule serves it."""
    if func.namespace not in ("aten", OWN_NAMESPACE):
        return None
    schema = func._schema
    name = func.overloadpacket.__name__
    # An in-place op has its plain op's rule: `add_` that of `add`, `__ior__` that of `__or__`.
    name = (
        re.sub(r"^__i(\w+)__$", r"__\1__", name) if name.endswith("__") else name.removesuffix("_")
    )
    names = f"{name}.{schema.overload_name or 'default'}", name
    tables = (RULES,) if has_libraries else (GENERATED, RULES)
    rule = next((table[own] for table in tables for own in names if own in table), None)
    arguments = tuple(schema.arguments)
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    returns = [str(r.type) for r in schema.returns]
    lists = {}
    if name.startswith("_foreach_"):
        single = RULES.get(name.removeprefix("_foreach_"))
        rule = rule or (single if single and single.elementwise else None)
        lists = {a.name: at for at, a in enumerate(arguments) if str(a.type) in _LISTS}
        is_supported = (written, returns) in ((("self",), []), ((), ["List[Tensor]"]))
    else:
        integers = {"int"} if rule and rule.integers else set()
        is_supported = set(returns) - integers == {"Tensor"} and len(written) in (0, len(returns))
    if rule is None or not is_supported or (rule.library and written):
        return None
    sizes = frozenset(re.findall(r"SymInt\S* (\w+)", str(schema))).union(rule.sizes)
    overload = Overload(rule, arguments, written, sizes, lists)
    args, kwargs = overload.split(overload.named([], {}))
    try:
        inspect.signature(rule.build).bind(None, *args, **kwargs)
    except TypeError:
        return None
    return overload
