"""Places the nodes and edges of a small graph, by fast-sugiyama's layered layout."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

Point = tuple[float, float]

# Connected components stand side by side up to this width. The next then starts a new shelf.
MAX_SHELF_COLUMNS = 4
# The library's distance between neighbouring nodes, which is one column or row to us.
_SPACING = 100
# An edge that passes through a row takes this much of a column.
_BEND_WIDTH = 0.12


class GraphPlacement(NamedTuple):
    """The positions of a graph's nodes and edges, and its extent, in columns and rows."""

    nodes: dict[int, Point]
    # Each edge's points: its source, its bends, and its target.
    edges: list[list[Point]]
    columns: float
    rows: float


def layout_library() -> Any:
    """Import and return the optional layout library, or raise with a remedy."""
    try:
        import fast_sugiyama
    except ImportError as error:
        remedy = "pip install fast-sugiyama, with Python 3.11 or later"
        raise ImportError(f"drawing a graph needs a layout library: {remedy}") from error
    return fast_sugiyama


def lay_out(nodes: Sequence[int], edges: Sequence[tuple[int, int]]) -> GraphPlacement:
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    parts = sorted(map(sorted, nx.weakly_connected_components(graph)), key=max)
    return _side_by_side([_connected(part, list(graph.edges(part))) for part in parts])


def _connected(joined: list[int], given: list[tuple[int, int]]) -> GraphPlacement:
    """Lay out one connected component.

    The library gets one at a time, since it numbers a component's bends from its count of nodes.
    """
    if not given:
        return GraphPlacement({joined[0]: (0, 0)}, [], 1, 1)
    number = {node: at for at, node in enumerate(joined)}
    ((places, _, _, links),) = layout_library().from_edges(
        [(number[source], number[target]) for source, target in given],
        vertex_spacing=_SPACING,
        dummy_vertices=True,
        transpose=False,
        check_layout=False,
    )
    left, top = min(x for _, (x, _) in places), max(y for _, (_, y) in places)
    points = {at: ((x - left) / _SPACING, (top - y) / _SPACING) for at, (x, y) in places}
    points = _squeezed(points, {at: 1 if at < len(joined) else _BEND_WIDTH for at in points})
    after_bend = {source: target for source, target in links if source >= len(joined)}
    edges = []
    for way in ([source, target] for source, target in links if source < len(joined)):
        while way[-1] in after_bend:
            way.append(after_bend[way[-1]])
        edges.append([points[at] for at in way])
    nodes = {joined[at]: point for at, point in points.items() if at < len(joined)}
    columns, rows = (max(along) + 1 for along in zip(*points.values(), strict=True))
    return GraphPlacement(nodes, edges, columns, rows)


def _squeezed(points: dict[int, Point], widths: dict[int, float]) -> dict[int, Point]:
    """Close the gaps, since the library gives a bend a whole column. What is in line stays so."""

    def packed(direction: int) -> dict[float, float]:
        """The new place of each x, with everything pushed as far as it goes to one side."""
        places, ends = dict[float, float](), dict[float, float]()
        order = sorted(points, key=lambda at: direction * points[at][0])
        for x, column in itertools.groupby(order, lambda at: points[at][0]):
            halves = {points[at][1]: widths[at] / 2 for at in column}
            places[x] = max(ends.get(row, 0) + half for row, half in halves.items())
            ends |= {row: places[x] + half for row, half in halves.items()}
        return places

    from_left, from_right = packed(1), packed(-1)
    middles = {x: (from_left[x] - from_right[x]) / 2 for x in from_left}
    left = min(middles.values())
    return {at: (middles[x] - left, y) for at, (x, y) in points.items()}


def _side_by_side(parts: list[GraphPlacement]) -> GraphPlacement:
    """Pack the components' placements into one, in shelves from top to bottom."""
    nodes: dict[int, Point] = {}
    edges: list[list[Point]] = []
    left = top = columns = rows = 0.0
    for part in parts:
        if left and left + part.columns > MAX_SHELF_COLUMNS:
            left, top = 0, rows
        nodes.update({node: (x + left, y + top) for node, (x, y) in part.nodes.items()})
        edges += [[(x + left, y + top) for x, y in edge] for edge in part.edges]
        left += part.columns
        columns, rows = max(columns, left), max(rows, top + part.rows)
    return GraphPlacement(nodes, edges, columns, rows)
