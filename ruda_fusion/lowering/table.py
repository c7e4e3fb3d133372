"""The table from PyTorch's ops to their lowerings.

One rule serves an op's overloads and its in-place and `out=` forms. It is called with the
schema's arguments, defaults filled in and `out` left off. An elementwise rule also serves each item
of the `_foreach_` op of its name.
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ruda_fusion.ir.node import Node
from ruda_fusion.lowering.array import Array, Scalar, Scatter, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.trace.call import ArgumentRoles
from ruda_fusion.trace.features import DeviceFeatures

Function = TypeVar("Function", bound=Callable[..., Any])
_LISTS = ("List[Tensor]", "List[number]")


@dataclass(frozen=True)
class LoweringRule:
    build: Callable[..., Any]
    # Whether floating results equal eager's bit for bit. A rule may still call `approximate`.
    exact: bool = False
    elementwise: bool = False
    # Scalar arguments whose special values are compiled in.
    literal: tuple[str, ...] = ()
    shaped_by_scalars: bool = False
    # Integer arguments that are sizes, though the schema does not say so.
    sizes: tuple[str, ...] = ()
    # Makes the other arguments fit miniature tensors, by name and in place; see `probe`.
    shrink: Callable[[dict[str, Any]], None] | None = None
    # Each miniature size above 1 is a multiple of this.
    size_multiple: int = 1
    # Whether a library does its work, whenever that runs. All of its numbers are constants.
    library: bool = False
    # From the arguments by name, with keys for tensors: whether the call is worth a probe.
    admits: Callable[[dict[str, Any], DeviceFeatures], bool] | None = None
    # For each integer that it returns: the position, and the operand and axis whose size it is.
    integers: tuple[tuple[int, int, int], ...] = ()


RULES: dict[str, LoweringRule] = {}


def lowers(*names: str, **options: Any) -> Callable[[Function], Function]:
    """Add a rule for the ATen ops with these names. `name.overload` picks a single overload."""

    def register(build: Function) -> Function:
        RULES.update(dict.fromkeys(names, LoweringRule(build, **options)))
        return build

    return register


def pointwise(
    *names: str, floating: bool = False, exact: bool = False, **conversion: bool
) -> Callable[[Function], Function]:
    """Add a rule from a formula on one element. `floating` ops turn integers into floats."""

    def register(formula: Function) -> Function:
        def build(call: LoweringCall, *args: Any, **kwargs: Any) -> Array:
            # Keyword scalars, such as `alpha`, take no part in promotion.
            dtype = call.floating(*args) if floating else call.promoted(*args)
            return call.map(formula, dtype, *args, *kwargs.values(), **conversion)

        build.__signature__ = _with_any_keywords(formula)  # type: ignore[attr-defined]
        lowers(*names, exact=exact, elementwise=True)(build)
        return formula

    return register


def _with_any_keywords(formula: Callable[..., Node]) -> inspect.Signature:
    own = inspect.signature(formula)
    call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_ONLY)
    return own.replace(parameters=[call, *own.parameters.values()])


@dataclass(frozen=True)
class Overload:
    """A rule, and how one overload's schema maps onto it."""

    rule: LoweringRule
    arguments: tuple[Any, ...]
    # Names of the arguments that it writes and returns, and of those that hold sizes.
    destinations: tuple[str, ...]
    sizes: frozenset[str]
    # For a `_foreach_` op, the names and positions of the arguments that have an entry per item.
    lists: dict[str, int]

    @functools.cached_property
    def roles(self) -> ArgumentRoles:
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
        """The positional arguments of each item. Most ops are one item."""
        lists = self.lists.values()
        lengths = {len(args[at]) for at in lists} or {1}
        require(len(lengths) == 1 and 0 not in lengths)
        return [
            tuple(arg[item] if at in lists else arg for at, arg in enumerate(args))
            for item in range(lengths.pop())
        ]

    def run(self, func: Any, named: dict[str, Any]) -> tuple[Any, ...]:
        """What PyTorch makes of one item."""
        args, kwargs = self.split(named | {name: [named[name]] for name in self.lists}, outs=True)
        returned = func(*args, **kwargs)
        if self.lists:
            return tuple(returned or [named["self"]])
        return returned if isinstance(returned, tuple) else (returned,)

    def named(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip((argument.name for argument in self.arguments), args, strict=False))
        return {a.name: (given | kwargs).get(a.name, a.default_value) for a in self.arguments}

    def split(self, named: dict[str, Any], outs: bool = False) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments again."""
        used = [argument for argument in self.arguments if outs or not argument.is_out]
        args = [named[argument.name] for argument in used if not argument.kwarg_only]
        return args, {
            argument.name: named[argument.name] for argument in used if argument.kwarg_only
        }

    def build(
        self, call: LoweringCall, named: dict[str, Any], undefined: tuple[int, ...]
    ) -> tuple[Array | Scatter, ...]:
        args, kwargs = self.split(named)
        built = self.rule.build(call, *args, **kwargs)
        results = (built,) if isinstance(built, Array | Scatter) else tuple(built)
        results = tuple(result for at, result in enumerate(results) if at not in undefined)
        dtypes = [*call.dtypes, *(a.dtype for a in args if isinstance(a, Array | Scalar))]
        if not self.rule.exact and any(dtype.is_float for dtype in dtypes):
            call.approximate()
        require(len(results) == len(call.dtypes) and None not in results, "unexpected results")
        return results


@functools.cache
def overload_of(func: Any) -> Overload | None:
    if func.namespace != "aten":
        return None
    schema = func._schema
    name = func.overloadpacket.__name__
    name = (
        re.sub(r"^__i(\w+)__$", r"__\1__", name) if name.endswith("__") else name.removesuffix("_")
    )
    rule = RULES.get(f"{name}.{schema.overload_name or 'default'}") or RULES.get(name)
    arguments = tuple(schema.arguments)
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    returns = [str(r.type) for r in schema.returns]
    lists = {}
    if name.startswith("_foreach_"):
        single = RULES.get(name.removeprefix("_foreach_"))
        rule = rule or (single if single and single.elementwise else None)
        lists = {a.name: at for at, a in enumerate(arguments) if str(a.type) in _LISTS}
        usual = (written, returns) in ((("self",), []), ((), ["List[Tensor]"]))
    else:
        integers = {"int"} if rule and rule.integers else set()
        usual = set(returns) - integers == {"Tensor"} and len(written) in (0, len(returns))
    if rule is None or not usual or (rule.library and written):
        return None
    sizes = frozenset(re.findall(r"SymInt\S* (\w+)", str(schema))).union(rule.sizes)
    overload = Overload(rule, arguments, written, sizes, lists)
    args, kwargs = overload.split(overload.named([], {}))
    try:
        inspect.signature(rule.build).bind(None, *args, **kwargs)
    except TypeError:
        return None
    return overload
