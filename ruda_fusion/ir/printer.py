"""A graph as a readable program."""

from collections.abc import Iterable
from textwrap import indent

from ruda_fusion.ir.graph import Graph, Kernel, Stage
from ruda_fusion.ir.library import LibraryCall
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, Mask, Var


def show(graph: Graph) -> str:
    lines = [f"inputs {', '.join(value.name for value in graph.inputs.values())}"]
    for stage in graph.stages:
        lines += [f"for {_axes(stage.axes)}:", *_body([stage])]
    lines += map(show_kernel, graph.kernels) if graph.kernels else map(_call, graph.calls)
    lines.append(f"outputs {', '.join(value.name for value in graph.outputs.values())}")
    return "\n".join(lines)


def show_kernel(kernel: Kernel) -> str:
    if kernel.call:
        return _call(kernel.call)
    if kernel.parts:
        return "\n".join(["in one launch:", *(indent(show_kernel(p), "  ") for p in kernel.parts)])
    dims = (f"{dim.mode} {_axes(dim.axes)} by {dim.block}" for dim in kernel.tile)
    return "\n".join([f"kernel {'; '.join(dims) or _axes(kernel.axes)}:", *_body(kernel.stages)])


def _call(call: LibraryCall) -> str:
    operands = (f"{x.value}{list(x.shape)} by {list(x.strides)}" for x in call.operands)
    return f"{', '.join(map(str, call.written))} = {call.signature.func}({', '.join(operands)})"


def _axes(axes: Iterable[Var]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes) or "one element"


def _body(stages: Iterable[Stage]) -> list[str]:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for stage in stages:
        for node in walk([*stage.lookups, stage.expr], names.__contains__):
            if node.op == "const":
                names[node] = repr(node.detail)
            elif node not in names:
                text = _node(node, names)
                names[node] = f"t{len(lines)}"
                lines.append(f"    {names[node]}: {node.dtype} = {text}")
        over = f"  (in place of {stage.base})" if stage.base else ""
        at = _index(stage.at, stage.lookups, names)
        lines.append(f"    {stage.value}[{at}] = {names[stage.expr]}{over}")
    return lines


def _node(node: Node, names: dict[Node, str]) -> str:
    def index(value: Int) -> str:
        return _index(value, node.inputs, names)

    def mask(conditions: Mask) -> str:
        return " and ".join(f"{index(condition)} >= 0" for condition in conditions)

    args = ", ".join(names[arg] for arg in node.args)
    detail = node.detail
    match node.op:
        case "scalar":
            return f"{'1 / ' * detail.inverted}scalars[{detail.position}]"
        case "index":
            return index(detail)
        case "inside":
            return mask(detail)
        case "load":
            condition = f" if {mask(detail.mask)}" if detail.mask else ""
            return f"{detail.value}[{index(detail.at)}]{condition}"
        case "check":
            return f"check({args} < {detail.size})"
        case "reduce" | "scan":
            return f"{node.op}_{detail.combine}({args} for {_axes(detail.axes)})"
    return f"{node.op}({args})"


def _index(value: Int, sources: Iterable[Node], names: dict[Node, str]) -> str:
    text = str(value)
    for source in sources:
        text = text.replace(f"[{source}]", names[source])
    return text
