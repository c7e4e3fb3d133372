"""The geometry of each op's results, for symbolic sizes. It guards all that the op would check.

An op has its shapes from its lowering rule, if that takes it. The rules here are for the ops of
libraries, and for those that draw random numbers. Any other op is left to `meta_functions.py`. The
order of a result's axes in memory is the real one's.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import SplitCall, arguments
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.recording.graph import HOST
from ruda_fusion.replay.sizes.binding import hint_of
from ruda_fusion.replay.sizes.layouts import guard_order, guard_strides, laid_out
from ruda_fusion.replay.sizes.meta_functions import shapes_by_meta_function
from ruda_fusion.replay.sizes.stand_ins import CannotFollow, require
from ruda_fusion.replay.sizes.symbols import MOST, CallSymbols
from ruda_fusion.replay.sizes.views import checked_size
from ruda_fusion.symbolic import Expr, Int, at_most, equal, floordiv, hint
from ruda_fusion.trace.call import TensorKey
from ruda_fusion.trace.options import Options

Shape = tuple[Any, ...]
# An op's arguments by name, with a `TensorKey` for each tensor.
Named = dict[str, Any]

# Besides those tagged as pointwise, these ops give their operands' shape.
_KEEPING_THE_SHAPE = re.compile(
    r"_to_copy|clone|copy_|fill_|zero_|(empty|zeros|ones|full|rand|randn)_like"
    r"|bernoulli_?|normal_|uniform_|exponential_|random_|native_dropout"
)


def _all_equal(*sizes: Int) -> Int:
    require(all(equal(size, sizes[0]) for size in sizes))
    return sizes[0]


def _same_shape(first: Sequence[Int], second: Sequence[Int]) -> None:
    require(len(first) == len(second) and all(map(equal, first, second)))


def _fix(*sizes: Int) -> None:
    for size in sizes:
        equal(size, hint(size))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(_all_equal(*([n for n in column if n != 1] or [1])) for column in columns)[::-1]


def _matmul(named: Named) -> list[Shape]:
    *bias, left, right = (own.shape for own in named.values() if type(own) is TensorKey)
    batch = map(_all_equal, left[:-2], right[:-2])
    inner, *columns = right[-2:]
    _all_equal(left[-1], inner)
    shape = (*batch, *left[-2:-1], *columns)
    return [tuple(map(_all_equal, shape, broadcast([shape, *bias])))]


def _grouped_matmul(named: Named) -> list[Shape]:
    """Only the form in which each group of rows has a matrix of its own."""
    (rows, inner), (groups, other_inner, columns) = named["self"].shape, named["mat2"].shape
    _fix(inner, other_inner, groups, columns, *named["offs"].shape)
    return [(rows, columns)]


def _fourier_transform(named: Named) -> list[Shape]:
    shape, axis = list(named["self"].shape), named["dim"][-1]
    if named.get("onesided"):
        shape[axis] = floordiv(shape[axis], 2) + 1
    elif "last_dim_size" in named:
        _all_equal(shape[axis], floordiv(named["last_dim_size"], 2) + 1)
        shape[axis] = named["last_dim_size"]
    return [tuple(shape)]


def _convolution(named: Named) -> list[Shape]:
    """Only the batch and the sides of the input may change."""
    batch, channels, *sides = named["input"].shape
    settings = [named[name] for name in ("stride", "padding", "dilation", "output_padding")]
    parameters = (named[name].shape for name in ("weight", "bias") if named[name])
    _fix(channels, named["groups"], *itertools.chain(*settings, *parameters))
    first, second, *window = named["weight"].shape
    shape = [batch, second * named["groups"] if named["transposed"] else first]
    for n, k, step, pad, gap, extra in zip(
        sides, window, *map(itertools.cycle, settings), strict=False
    ):
        if named["transposed"]:
            shape.append((n - 1) * step - 2 * pad + gap * (k - 1) + extra + 1)
        else:
            require(at_most(0, room := n + 2 * pad - gap * (k - 1) - 1))
            shape.append(floordiv(room, step) + 1)
    return [tuple(shape)]


def _attention(named: Named) -> list[Any]:
    """The result, its logarithmic sums, and for some kernels the two lengths."""
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    batch, rows, columns = _all_equal(query[0], key[0], value[0]), query[2], key[2]
    _all_equal(columns, value[2])
    _fix(*(own[at] for own in (query, key, value) for at in (1, 3)))
    if bias := named.get("attn_mask") or named.get("attn_bias"):
        scores = batch, query[1], rows, columns
        tuple(map(_all_equal, scores, broadcast([scores, bias.shape])))
    require(not named.get("return_debug_mask"))
    # The memory-efficient kernel pads its sums. It is the only one without that argument.
    is_padded = "compute_log_sumexp" in named and "return_debug_mask" not in named
    sums = batch, query[1], floordiv(rows + 31, 32) * 32 if is_padded else rows
    return [(batch, query[1], rows, value[3]), sums, None, None, rows, columns]


def _gradients_of(*names: str) -> Callable[[Named], list[Any]]:
    """The rule for a backward op whose forward op has checked these operands."""
    return lambda named: [named[name].shape if named.get(name) else None for name in names]


def _selection(named: Named) -> list[Shape]:
    """`sort`, `topk` and `multinomial`."""
    shape, axis = list(named["self"].shape), named.get("dim", -1)
    count = named.get("k", named.get("num_samples", shape[axis]))
    require(at_most(count, shape[axis]) and at_most(shape[axis], 2**24))
    shape[axis] = count
    return [tuple(shape)] * 2


def _arange(named: Named) -> list[Shape]:
    start, end, step = named.get("start", 0), named["end"], named.get("step", 1)
    require({type(start), type(end)} <= {int, Expr} and type(step) is int and step)
    span = end - start if step > 0 else start - end
    return [(floordiv(span + abs(step) - 1, abs(step)),)]


def _random_integers(named: Named) -> list[Shape]:
    """The range must not be empty, and must fit the type."""
    most = 2**24 if named["dtype"] == torch.float32 else MOST
    low, high = named.get("low", 0), named["high"]
    if named["dtype"] not in (torch.int64, torch.float32, torch.float64):
        _fix(low, high)
    require(at_most(low + 1, high) and at_most(-most, low) and at_most(high, most))
    return [tuple(named["size"])]


def _strided_allocation(named: Named) -> list[Shape]:
    shape = tuple(named["size"])
    guard_strides(TensorKey(shape, tuple(named["stride"]), named["dtype"], torch.device("meta")))
    return [shape]


def _permutation(named: Named) -> list[Shape]:
    require(named["dtype"] is torch.int64)
    return [(named["n"],)]


_RULES: list[tuple[str, Callable[[Named], list[Any]]]] = [
    (r"(add|b|baddb)?mm|(add)?mv|dot", _matmul),
    (r"_grouped_mm", _grouped_matmul),
    (r"_fft_(r2c|c2r|c2c)", _fourier_transform),
    (r"convolution", _convolution),
    (r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?", _attention),
    (r"_scaled_dot_product_fused_attention_overrideable", _attention),
    (r"convolution_backward", _gradients_of("input", "weight", "bias")),
    (r"_scaled_dot_product_\w+_backward", _gradients_of("query", "key", "value", "attn_bias")),
    (r"sort|topk|multinomial", _selection),
    (r"arange", _arange),
    (r"randint", _random_integers),
    (r"randperm", _permutation),
    (r"(new_)?empty_strided", _strided_allocation),
    (r"rand|randn|(new_)?empty", lambda named: [tuple(named["size"])]),
]


def results_of(
    func: Any, args: Any, kwargs: Named, real: Sequence[Any], symbols: CallSymbols
) -> list[Any]:
    """For each of the op's `real` results: a geometry, a symbolic integer, or None for no change.

    In the arguments each tensor is a `TensorKey`.
    """
    traits, operands = traits_of(func), list(_operands([*args, *kwargs.values()]))
    for operand in operands:
        guard_strides(operand)
    shapes = _shapes(func, args, kwargs, real) or shapes_by_meta_function(
        func, args, kwargs, symbols
    )
    schema = dispatcher.schema_of(func)
    if schema.returns and schema.returns[0].alias_info:  # it returns the operands that it writes
        written = (arg for at, arg in arguments(args, kwargs) if at in traits.written)
        for shape, destination in zip(shapes, written, strict=False):
            _same_shape(shape, destination.shape)
        return [None] * len(real)
    found: list[Any] = []
    for shape, own in itertools.zip_longest(shapes[: len(real)], real):
        if isinstance(own, Tensor) and own.numel() and shape is not None:
            found.append(laid_out(tuple(map(checked_size, shape)), own, operands))
        else:
            found.append(shape if type(own) is int else None)
    require(any(own is not None for own in found))
    return found


def _shapes(func: Any, args: Any, kwargs: Named, real: Sequence[Any]) -> list[Any] | None:
    """The shapes by a rule of ours, if there is one."""
    traits, schema = traits_of(func), dispatcher.schema_of(func)
    given = dict(zip(dispatcher.argument_names(func), args, strict=False)) | kwargs
    inputs = (own for own in schema.arguments if not own.is_out)
    named = {own.name: given.get(own.name, own.default_value) for own in inputs}
    operands = list(_operands(named.values()))
    if torch.Tag.pointwise in func.tags or _KEEPING_THE_SHAPE.fullmatch(traits.name):
        return [broadcast([own.shape for own in operands])] * len(real)
    for pattern, rule in _RULES:
        if re.fullmatch(pattern, traits.name):
            return rule(
                named | {"dtype": next(own.dtype for own in real if isinstance(own, Tensor))}
            )
    if traits.kind is not OpKind.COMPUTES or (roles := compiler.roles_of(func)) is None:
        return None
    require(not roles.shaped_by_scalars)
    _guard_what_a_probe_would_check(traits.name, operands)

    def plain(place: int | str, arg: Any) -> Any:
        if isinstance(arg, list | tuple) and type(arg) is not TensorKey:
            # A layout may depend on whether a padding or a shift is negative, zero or positive.
            for size in arg if place in roles.sizes else ():
                guard_order(0, size)
            return [plain(place, item) for item in arg]
        # A rule's shapes are the same on every device, and a lazy one has no features to ask.
        if type(arg) is TensorKey and device_for(arg.device).is_lazy:
            return arg._replace(device=HOST)
        if type(arg) is torch.device and device_for(arg).is_lazy:
            return HOST
        return arg if place in roles.sizes else hint_of(arg)

    args = [plain(at, arg) for at, arg in enumerate(args)]
    kwargs = {name: plain(name, arg) for name, arg in kwargs.items()}
    call = SplitCall(func, args, kwargs, roles, Options())
    if call.op_call is None:
        raise CannotFollow
    dtypes = [own.dtype if isinstance(own, Tensor) else None for own in real]
    return compiler.result_shapes(call.op_call, call.scalars, dtypes)


def _operands(args: Any) -> Iterator[TensorKey]:
    for arg in args:
        if type(arg) is TensorKey:
            yield arg
        elif isinstance(arg, list | tuple):
            yield from _operands(arg)


def _guard_what_a_probe_would_check(name: str, operands: Sequence[TensorKey]) -> None:
    """A lowering rule leaves it to the probe to refuse operands whose sizes do not agree."""
    sizes = sorted({size: None for own in operands for size in own.shape}, key=hint)
    for a, b in itertools.pairwise(sizes if len(operands) > 1 else ()):
        equal(a, b)
    if re.search("gather|scatter", name):
        for column in zip(*(own.shape for own in operands), strict=False):
            for a, b in itertools.pairwise(sorted(column, key=hint)):
                at_most(a, b)
