"""Walk and rebuild expressions. Nothing here recurses, since chains can be very long."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ruda_fusion.ir.node import Node, Reduction, Value, check, index, inside, load, where
from ruda_fusion.symbolic import Atom, Int, Lookup, Var, atoms, elements, substitute, variables

# Returns the replacement for a node, or None to keep the node.
Rule = Callable[[Node], Node | None]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node once, in post-order. The inputs of a node that `stop` accepts are skipped."""
    order: dict[Node, None] = {}
    # The nodes above the present one, each with its siblings that are still to come.
    path: list[tuple[Node, Iterator[Node]]] = []
    siblings = iter(roots)
    while True:
        for node in siblings:
            if node in order:
                continue
            if node.inputs and not (stop and stop(node)):
                path.append((node, siblings))
                siblings = iter(node.inputs)
                break
            order[node] = None
        else:
            if not path:
                return list(order)
            node, siblings = path.pop()
            order[node] = None


class Rewriter:
    """A memoized rewrite of expressions, from the leaves up.

    Loop variables are replaced as `axes` says, and `conditions` are added to the mask of every load
    and check. `rule` then sees each rebuilt node, and may replace it. The axes of a reduction are
    replaced too, so they may be renamed, split or merged, but not fixed at one position.
    """

    def __init__(
        self,
        rule: Rule | None = None,
        axes: Mapping[Var, Int] | None = None,
        conditions: Sequence[Int] = (),
    ) -> None:
        self._rule = rule
        self._axes = {var: new for var, new in (axes or {}).items() if new != var.expr}
        self._conditions = conditions
        self._moves_indices = bool(self._axes or conditions)
        self.is_identity = not (rule or self._moves_indices)
        self._done: dict[Node, Node] = {}
        self._indices: dict[Int, Int] = {}

    def node(self, root: Node) -> Node:
        if self.is_identity:
            return root
        done, rule, path = self._done, self._rule, [root]
        while root not in done:
            node = path[-1]
            for own in node.inputs:
                if own not in done:
                    path.append(own)
                    break
            else:
                rebuilt = self._rebuild(path.pop())
                replaced = rule(rebuilt) if rule else None
                done[node] = rebuilt if replaced is None else replaced
        return done[root]

    def index(self, value: Int) -> Int:
        if (known := self._indices.get(value)) is None:
            known = self._indices[value] = self._index(value)
        return known

    def _index(self, value: Int) -> Int:
        mapping: dict[Atom, Int] = {}
        for atom in atoms(value):
            if isinstance(atom, Lookup):
                source = self.node(atom.source)
                if source is not atom.source:
                    known = source.op == "const"
                    mapping[atom] = source.detail if known else Lookup(source, atom.size).expr
            elif isinstance(atom, Var) and atom in self._axes:
                mapping[atom] = self._axes[atom]
        return substitute(value, mapping)

    def axes(self, axes: Iterable[Var]) -> tuple[Var, ...]:
        """The loop variables that `axes` become. A split axis gives two, and a fixed one none."""
        found: list[Var] = []
        for axis in axes:
            new = self._axes.get(axis)
            found += [axis] if new is None else sorted(variables(new), key=_position)
        return tuple(dict.fromkeys(found))

    def _rebuild(self, node: Node) -> Node:
        # A rule alone changes a node only through its inputs.
        if not (node.inputs or self._moves_indices):
            return node
        args = tuple(map(self._done.__getitem__, node.args))
        if node.detail is None and node.op != "where":
            return node if args == node.args else Node(node.op, node.dtype, args)
        if node.op in ("reduce", "scan"):
            combine, axes = node.detail
            new = self.axes(axes)
            assert new == axes or elements(new) == elements(axes), "a reduction was cut short"
            return Node(node.op, node.dtype, args, Reduction(combine, new))
        if node.op == "where":
            return where(*args)
        indices = tuple(map(self.index, node.indices))
        masked = self._conditions and node.op in ("load", "check")
        if args == node.args and indices == node.indices and not masked:
            return node
        match node.op:
            case "index":
                return index(*indices)
            case "inside":
                return inside(indices)
            case "load":
                conditions = (*indices[1:], *self._conditions)
                return load(node.detail.value, node.dtype, indices[0], conditions)
            case "check":
                return check(args[0], indices[0], (*indices[1:], *self._conditions))
        return Node(node.op, node.dtype, args, node.detail)


def _position(var: Var) -> tuple[int, str]:
    """A sort key that puts `i2` before `i10`."""
    return len(var.name), var.name


def masked(conditions: Sequence[Int], node: Node) -> Node:
    """The node, touching memory only where the conditions hold. Elsewhere its value is junk."""
    return Rewriter(conditions=conditions).node(node)


def choose(conditions: Sequence[Int], yes: Node, no: Node) -> Node:
    """`yes` where the conditions hold, else `no`. Only the loads of `yes` gain a mask."""
    return where(inside(conditions), masked(conditions, yes), no)


def redirect(values: Mapping[Value, Value]) -> Rewriter:
    """A rewriter that makes each load of a key of `values` read the value it maps to."""

    def rule(node: Node) -> Node | None:
        if node.op == "load" and node.detail.value in values:
            return Node(
                "load", node.dtype, (), node.detail._replace(value=values[node.detail.value])
            )
        return None

    return Rewriter(rule if values else None)
