"""Describes one section as two pictures: its ops before fusion, and its steps after fusion."""

import itertools
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

from ruda_fusion.report.document import Document
from ruda_fusion.report.steps import Record
from ruda_fusion.report.text import format_bytes, format_seconds
from ruda_fusion.report.viewer.layout import Point, lay_out

# Of a node's inputs from earlier sections, only the latest few are drawn.
MAX_EARLIER_INPUTS = 2
# What each style of box stands for.
LEGEND = {
    "kernel": "generated kernel",
    "library": "library call",
    "eager": "ran in PyTorch",
    "recorded": "recorded for replay",
    "earlier": "earlier input",
}
# In pixels: the boxes of an op and of a step, the gaps between boxes, and the size of their text.
_OP_BOX, _STEP_BOX = (86, 22), (158, 50)
_GAP_ACROSS, _GAP_DOWN, _LETTER_WIDTH, LINE_HEIGHT = 8, 16, 7.25, 14


class Scaffold(NamedTuple):
    """A picture without its labels, in pixels. Sections with the same edges share one."""

    width: int
    height: int
    box_width: int
    box_height: int
    centres: list[tuple[int, int]]
    # The edges, as one SVG path.
    path: str


class Box(NamedTuple):
    """A node to draw: the step that it belongs to, a key of `LEGEND`, and its lines of text."""

    step: int
    style: str
    labels: list[str]


class Picture(NamedTuple):
    """The position of a scaffold among the artist's, and a box for each of its centres."""

    scaffold: int
    boxes: list[Box]


def asset(name: str) -> str:
    """Return the text of a CSS, HTML or JavaScript file in this folder."""
    return files("ruda_fusion.report.viewer").joinpath(name).read_text(encoding="utf-8")


class Artist:
    """Draws the sections of one document. A section is a list of positions among its steps."""

    def __init__(self, document: Document) -> None:
        self._steps, self._calls = document["steps"], document["calls"]
        self._modules = document["modules"]
        # An op that several kernels compute is drawn with the first of them.
        steps = reversed(list(enumerate(self._steps)))
        self._step_of = {call: at for at, step in steps for call in step["calls"]}
        self.scaffolds: list[Scaffold] = []
        self._known: dict[tuple[object, ...], int] = {}

    def pictures(self, section: list[int]) -> tuple[Picture, Picture]:
        own = [c for at in section for c in self._steps[at]["calls"] if self._step_of[c] == at]
        return (
            self._draw(self._calls, own, self._op_box, _OP_BOX),
            self._draw(self._steps, section, self._step_box, _STEP_BOX),
        )

    def _op_box(self, at: int) -> Box:
        step = self._step_of[at]
        return Box(step, _style(self._steps[step]), [self._calls[at]["name"].strip("_")])

    def _step_box(self, at: int) -> Box:
        step = self._steps[at]
        if step["kind"] == "kernel":
            work = "1 op" if len(step["calls"]) == 1 else f"{len(step['calls'])} ops"
            figures = [work, format_bytes(step["moved_bytes"])]
        else:
            figures = [format_bytes(step["moved_bytes"])] if "moved_bytes" in step else []
        if "seconds" in step:
            figures = [*figures[-1:], format_seconds(step["seconds"])]
        if step["kind"] == "eager":
            note = "recorded for replay" if step.get("recorded") else step["reason"]
        else:
            note = (
                "" if step.get("module") is None else _tail(self._modules[step["module"]]["path"])
            )
        labels = [step["name"].removeprefix("fused_").lstrip("_"), ", ".join(figures), note]
        return Box(at, _style(step), [label for label in labels if label])

    def _draw(
        self, graph: list[Record], own: list[int], box: Callable[[int], Box], size: tuple[int, int]
    ) -> Picture:
        """Draw the `own` nodes of a graph and their inputs, as boxes of this size."""
        inside, edges = set(own), list[tuple[int, int]]()
        for at in own:
            earlier = [source for source in graph[at]["inputs"] if source not in inside]
            sources = inside.intersection(graph[at]["inputs"]).union(earlier[-MAX_EARLIER_INPUTS:])
            edges += [(source, at) for source in sorted(sources)]
        nodes = sorted(inside.union(source for source, _ in edges))
        rank = {at: position for position, at in enumerate(nodes)}
        edges = [(rank[source], rank[target]) for source, target in edges]
        if (key := (size, len(nodes), *edges)) not in self._known:
            self._known[key] = len(self.scaffolds)
            self.scaffolds.append(_scaffold(len(nodes), edges, *size))
        boxes = []
        for at in nodes:
            step, style, labels = box(at)
            if at not in inside:
                style, labels = "earlier", [f"\u2191 {labels[0]}"]
            boxes.append(Box(step, style, [_truncate(label, size[0]) for label in labels]))
        return Picture(self._known[key], boxes)


def _style(step: Record) -> str:
    return "recorded" if step.get("recorded") else step["kind"]


def _scaffold(count: int, edges: Sequence[tuple[int, int]], width: int, height: int) -> Scaffold:
    layout = lay_out(range(count), edges)
    across, down = width + _GAP_ACROSS, height + _GAP_DOWN

    def centre(point: Point) -> tuple[int, int]:
        return round((point[0] + 0.5) * across), round((point[1] + 0.5) * down)

    centres = [centre(layout.nodes[at]) for at in range(count)]
    path = "".join(_path(list(map(centre, edge)), height // 2) for edge in layout.edges)
    extent = round(layout.columns * across), round(layout.rows * down)
    return Scaffold(*extent, width, height, centres, path)


def _path(points: list[tuple[int, int]], half: int) -> str:
    """Return an edge's SVG path, which curves between rows and runs straight through each row."""
    curves = [
        f"V{top + half}C{x},{(top + bottom) // 2} {to},{(top + bottom) // 2} {to},{bottom - half}"
        for (x, top), (to, bottom) in itertools.pairwise(points)
    ]
    return f"M{points[0][0]},{points[0][1]}{''.join(curves)}"


def _room(width: int) -> int:
    return int((width - 4) / _LETTER_WIDTH)


def _truncate(label: str, width: int) -> str:
    return label if len(label) <= _room(width) else label[: _room(width) - 1] + "\u2026"


def _tail(path: str) -> str:
    """As many of a module path's last names as fit in a step's box."""
    while len(path) > _room(_STEP_BOX[0]) and "." in path:
        path = path.partition(".")[2]
    return path
