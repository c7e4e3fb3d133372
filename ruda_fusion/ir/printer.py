"""Print a graph as a readable program, for the debug log and for the tests of passes.

Each node is one line, `t0: float32 = x[i0]`, and each stage ends in its store. A stage starts with
`for` and its loops, and a kernel with `kernel` and its loops or its tile. Indices count elements.
"""

from collections.abc import Iterable
from textwrap import indent

from ruda_fusion.ir.graph import Dim, Graph, Kernel, Stage
from ruda_fusion.ir.library import LibraryCall
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, Mask, Var


def show(graph: Graph) -> str:
    """The graph as text. Before grouping, the library calls are listed after all the stages."""
    lines = [f"inputs {', '.join(value.name for value in graph.inputs.values())}".rstrip()]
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
    schedule = _axes(kernel.axes)
    if kernel.tile:
        schedule = "; ".join([*map(_dim, kernel.tile), f"{kernel.elements_per_thread} per thread"])
    boundary = [f"# {kernel.boundary}"] if kernel.boundary else []
    return "\n".join([*boundary, f"kernel {schedule}:", *_body(kernel.stages)])


def _dim(dim: Dim) -> str:
    text = f"{dim.mode} {_axes(dim.axes)} by {dim.block}"
    return f"{text} (any size)" if dim.any_size else text


def _call(call: LibraryCall) -> str:
    operands = (f"{x.value}{list(x.shape)} by {list(x.strides)}" for x in call.operands)
    text = f"{', '.join(map(str, call.written))} = {call.signature.func}({', '.join(operands)})"
    overwritten = ", ".join(map(str, call.updates.values()))
    return f"{text}  (in place of {overwritten})" if overwritten else text


def _axes(axes: Iterable[Var]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes) or "one element"


def _body(stages: Iterable[Stage]) -> list[str]:
    """The lines of some stages. A node that they share is printed once."""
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
        assign = f"{stage.combine}=" if stage.combine else "="
        lines.append(f"    {stage.value}[{at}] {assign} {names[stage.expr]}{over}")
    return lines


def _node(node: Node, names: dict[Node, str]) -> str:
    def index(value: Int) -> str:
        return _index(value, node.inputs, names)

    def mask(conditions: Mask) -> str:
        return " and ".join(f"{index(condition)} >= 0" for condition in conditions)

    def masked(text: str, conditions: Mask) -> str:
        return f"{text} if {mask(conditions)}" if conditions else text

    args = ", ".join(names[arg] for arg in node.args)
    detail = node.detail
    match node.op:
        case "scalar":
            scalar = f"scalars[{detail.position}]"
            return (scalar, f"1 / {scalar}", f"{scalar}.imag")[detail.form]
        case "index":
            return index(detail)
        case "inside":
            return mask(detail)
        case "load":
            return masked(f"{detail.value}[{index(detail.at)}]", detail.mask)
        case "check":
            return masked(f"check({args} < {detail.size})", detail.mask)
        case "reduce" | "scan":
            return f"{node.op}_{detail.combine}({args} for {_axes(detail.axes)})"
    return f"{node.op}({args})"


def _index(value: Int, sources: Iterable[Node], names: dict[Node, str]) -> str:
    """An index as text, with each lookup shown by the name of its node."""
    text = str(value)
    for source in sources:
        text = text.replace(f"[{source}]", names[source])
    return text
