"""Split each node of a complex type into its two parts (type legalization).

    before:  y[i] = x[i] * x[i]
    after:   y[2*i + c] = x[2*i]**2 - x[2*i + 1]**2 if c == 0 else 2 * x[2*i] * x[2*i + 1]

The result is what `stack([re, im], -1)` would give. So `scalarize_tiny_axes` takes it apart again,
and it fuses with real views of the same memory.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.graph import Stage, extent
from ruda_fusion.ir.node import Node, Value, const, inside, load, where
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.lowering.complex import formulas
from ruda_fusion.lowering.complex.formulas import Parts
from ruda_fusion.symbolic import Var, affine, flatten, hint

# The loop over the two parts.
_PART = Var("part", 2)
# The primitives that apply to each part alone. A reduction or a scan must be a sum.
_LINEAR = ("add", "sub", "neg", "reduce", "scan")
_FORMULAS: dict[str, Callable[..., Parts]] = {
    "mul": formulas.multiply,
    "div": formulas.divide,
    "exp": formulas.exp,
    "log": formulas.log,
    "sqrt": formulas.sqrt,
}


def expand_complex(stages: Iterable[Stage]) -> Iterator[Stage]:
    for stage in stages:
        if not any(node.dtype.is_complex for node in stage.nodes):
            yield stage
        elif stage.expr.op == "load":
            # A plain copy moves the two parts together.
            value, at, mask = stage.expr.detail
            yield _over_parts(stage, load(value, stage.expr.dtype.part, 2 * at + _PART.expr, mask))
        else:
            stage = stage.rewrite(Rewriter(_expanded))
            yield from _stored_in_parts(stage) if stage.expr.dtype.is_complex else [stage]


def _expanded(node: Node) -> Node | None:
    """The node without complex operands. A complex result has the form `complex(re, im)`."""
    if node.op == "complex" or not any(own.dtype.is_complex for own in (node, *node.args)):
        return None
    args = [Parts(*arg.args) for arg in node.args if arg.dtype.is_complex]
    match node.op:
        case "real" | "imag":
            return args[0][node.op == "imag"]
        case "eq" | "ne":
            is_equal = args[0].re.eq(args[1].re) & args[0].im.eq(args[1].im)
            return is_equal if node.op == "eq" else ~is_equal
    return Node("complex", node.dtype, tuple(_parts_of(node, args, node.dtype.part)))


def _parts_of(node: Node, args: list[Parts], dtype: DType) -> Iterable[Node]:
    match node.op:
        case "const":
            return const(node.detail.real, dtype), const(node.detail.imag, dtype)
        case "load":
            value, at, mask = node.detail
            return (load(value, dtype, 2 * at + part, mask) for part in (0, 1))
        case "cast":
            parts = args[0] if args else (node.args[0], const(0, dtype))
            return (part.to(dtype) for part in parts)
        case "where":
            return (where(node.args[0], yes, no) for yes, no in zip(*args, strict=True))
    if node.op in _LINEAR:
        return (Node(node.op, dtype, own, node.detail) for own in zip(*args, strict=True))
    return _FORMULAS[node.op](*args)


def _stored_in_parts(stage: Stage) -> Iterator[Stage]:
    """The stages that store a complex result as pairs of reals."""
    parts = list(stage.expr.args)
    # A reduction needs a stage of its own. So does a part that reads what the other overwrites.
    reads_its_base = any(node.detail.value is stage.base for node in stage.loads)
    if stage.reductions or reads_its_base:
        strides = affine(stage.at)
        axes = sorted(stage.axes, key=lambda axis: -hint(strides.get(axis, 0)))
        at = flatten([axis.expr for axis in axes], [axis.size for axis in axes])
        for position, (name, part) in enumerate(zip(Parts._fields, parts, strict=True)):
            value = Value(f"{stage.value}.{name}", extent(axes) * part.dtype.itemsize)
            yield Stage(value, stage.axes, at, part, None, stage.source_ops)
            parts[position] = load(value, part.dtype, at)
    yield _over_parts(stage, where(inside([-_PART.expr]), *parts))


def _over_parts(stage: Stage, expr: Node) -> Stage:
    return replace(stage, axes=(*stage.axes, _PART), at=2 * stage.at + _PART.expr, expr=expr)
