"""The geometry of each op's results, for symbolic sizes. It guards all that the op would check.

An op with a lowering rule has its shapes from that. The rules here are for the ops of libraries,
and for those that draw random numbers. The order of a result's axes in memory is the real one's.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import SplitCall
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.sizes.binding import hint_of
from ruda_fusion.replay.sizes.stand_ins import CannotFollow, require
from ruda_fusion.replay.sizes.symbols import Geometry
from ruda_fusion.replay.sizes.views import checked_size
from ruda_fusion.symbolic import Expr, Int, at_most, equal, floordiv, hint
from ruda_fusion.trace.call import TensorKey
from ruda_fusion.trace.options import Options

Shape = tuple[Any, ...]
# An op's arguments by name, with a `TensorKey` for each tensor.
Named = dict[str, Any]

# Besides those tagged as pointwise, these ops give their operands' shape.
_KEEPING_THE_SHAPE = re.compile(
    r"_to_copy|clone|copy_|fill_|zero_|(zeros|ones|full|rand|randn|randint)_like"
    r"|bernoulli_?|normal_|uniform_|exponential_|random_|native_dropout"
)


def _all_equal(*sizes: Int) -> Int:
    require(all(equal(size, sizes[0]) for size in sizes))
    return sizes[0]


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(_all_equal(*([n for n in column if n != 1] or [1])) for column in columns)[::-1]


def _matmul(named: Named) -> list[Shape]:
    *bias, left, right = (own.shape for own in named.values() if type(own) is TensorKey)
    batch = map(_all_equal, left[:-2], right[:-2])
    inner, *columns = right[-2:]
    _all_equal(left[-1], inner)
    shape = (*batch, *left[-2:-1], *columns)
    return [tuple(map(_all_equal, shape, _broadcast([shape, *bias])))]


def _convolution(named: Named) -> list[Shape]:
    (batch, channels, *sides), (filters, depth, *window) = (
        named[name].shape for name in ("input", "weight")
    )
    require(not named["transposed"] and equal(channels, depth * named["groups"]))
    require(all(equal(size, hint(size)) for size in (filters, *window)))
    steps, pads, gaps = (itertools.cycle(named[n]) for n in ("stride", "padding", "dilation"))
    rooms = [
        n + 2 * next(pads) - next(gaps) * (k - 1) - 1 for n, k in zip(sides, window, strict=True)
    ]
    require(all(at_most(0, room) for room in rooms))
    return [(batch, filters, *(floordiv(room, next(steps)) + 1 for room in rooms))]


def _attention(named: Named) -> list[Any]:
    """The result, its logarithmic sums, and for some kernels the two lengths."""
    query, key, value = (named[name].shape for name in ("query", "key", "value"))
    batch, rows, columns = _all_equal(query[0], key[0], value[0]), query[2], key[2]
    _all_equal(columns, value[2])
    require(all(equal(own[at], hint(own[at])) for own in (query, key, value) for at in (1, 3)))
    if bias := named.get("attn_mask") or named.get("attn_bias"):
        scores = batch, query[1], rows, columns
        tuple(map(_all_equal, scores, _broadcast([scores, bias.shape])))
    require(not named.get("compute_log_sumexp") and not named.get("return_debug_mask"))
    return [(batch, query[1], rows, value[3]), (batch, query[1], rows), None, None, rows, columns]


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


_RULES: list[tuple[str, Callable[[Named], list[Any]]]] = [
    (r"(add|b|baddb)?mm|(add)?mv|dot", _matmul),
    (r"convolution", _convolution),
    (r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?", _attention),
    (r"sort|topk|multinomial", _selection),
    (r"arange", _arange),
    (r"rand|randn|randint", lambda named: [tuple(named["size"])]),
]


def results_of(func: Any, args: Any, kwargs: Named, real: Sequence[Any]) -> list[Any]:
    """For each of the op's `real` results: a geometry, a symbolic integer, or None for no change.

    In the arguments each tensor is a `TensorKey`.
    """
    operands = list(_operands([*args, *kwargs.values()]))
    _guard_order_of_strides(operands)
    shapes = _shapes(func, args, kwargs, operands, real)
    found = []
    for shape, own in itertools.zip_longest(shapes[: len(real)], real):
        if isinstance(own, Tensor) and own.numel() and shape is not None:
            found.append(_laid_out(tuple(map(checked_size, shape)), own, operands))
        else:
            found.append(shape if type(own) is int else None)
    require(found and found[0] is not None)
    return found


def _shapes(
    func: Any, args: Any, kwargs: Named, operands: list[TensorKey], real: Sequence[Any]
) -> list[Any]:
    traits, schema = traits_of(func), dispatcher.schema_of(func)
    require(not any(argument.is_out for argument in schema.arguments))
    given = dict(zip((own.name for own in schema.arguments), args, strict=False)) | kwargs
    named = {own.name: given.get(own.name, own.default_value) for own in schema.arguments}
    if torch.Tag.pointwise in func.tags or _KEEPING_THE_SHAPE.fullmatch(traits.name):
        shape = _broadcast([own.shape for own in operands])
        return [tuple(map(_all_equal, shape, args[0].shape)) if traits.written else shape] * len(
            real
        )
    for pattern, rule in _RULES:
        if re.fullmatch(pattern, traits.name):
            return rule(named)
    if traits.kind is not OpKind.COMPUTES or (roles := compiler.roles_of(func)) is None:
        raise CannotFollow
    require(not roles.shaped_by_scalars)
    _guard_what_a_probe_would_check(traits.name, operands)

    def plain(place: int | str, arg: Any) -> Any:
        if isinstance(arg, list | tuple) and type(arg) is not TensorKey:
            return [plain(place, item) for item in arg]
        return arg if place in roles.sizes else hint_of(arg)

    args, kwargs = (
        [*itertools.starmap(plain, enumerate(args))],
        {n: plain(n, a) for n, a in kwargs.items()},
    )
    call = SplitCall(func, args, kwargs, roles, Options())
    require(call.op_call)
    dtypes = [own.dtype if isinstance(own, Tensor) else None for own in real]
    return compiler.result_shapes(call.op_call, call.scalars, dtypes)


def _operands(args: Any) -> Iterator[TensorKey]:
    for arg in args:
        if type(arg) is TensorKey:
            yield arg
        elif isinstance(arg, list | tuple):
            yield from _operands(arg)


def _guard_order_of_strides(operands: Sequence[TensorKey]) -> None:
    """PyTorch lays a result out by the order of its operands' strides."""
    for operand in operands:
        for a, b in itertools.pairwise(sorted([0, *operand.strides], key=hint)):
            require(equal(a, b) or at_most(a + 1, b))


def _guard_what_a_probe_would_check(name: str, operands: Sequence[TensorKey]) -> None:
    """A lowering rule leaves it to the probe to refuse operands whose sizes do not agree."""
    sizes = sorted({size: None for own in operands for size in own.shape}, key=hint)
    for a, b in itertools.pairwise(sizes if len(operands) > 1 else ()):
        equal(a, b)
    if re.search("gather|scatter", name):
        for column in zip(*(own.shape for own in operands), strict=False):
            for a, b in itertools.pairwise(sorted(column, key=hint)):
                at_most(a, b)


def _laid_out(shape: Shape, real: Tensor, operands: Sequence[TensorKey]) -> Geometry:
    """A dense geometry of this shape, with its axes in the order of the real result's."""
    model = Geometry.of(real)
    shape += (1,) * (len(model.shape) - len(shape))
    require(tuple(map(hint, shape)) == model.shape)
    # An axis of one element may have any stride: a step of this layout, or else an operand's.
    steps: dict[Int, Int] = {hint(step): step for own in operands for step in own.strides}
    step: Int = 1
    for axis in sorted(range(len(shape)), key=lambda axis: hint(model.strides[axis])):
        steps[hint(step)] = step
        require(shape[axis] == 1 or model.strides[axis] == hint(step))
        step *= shape[axis]
    steps[hint(step)] = step
    return Geometry(shape, tuple(steps.get(own, own) for own in model.strides), model.offset)
