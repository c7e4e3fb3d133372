"""Draws one section as two SVG pictures: its ops before fusion, and its steps after fusion."""

import html
import itertools
import re
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

from ruda_fusion.report.document import Document, format_bytes, location
from ruda_fusion.report.viewer.layout import Point, lay_out

# Of a node's inputs from earlier sections, only the latest few are drawn.
MAX_EARLIER_INPUTS = 2
# The gaps between boxes, and the size of the text in them, in pixels.
_GAP_ACROSS, _GAP_DOWN, _LETTER_WIDTH, _LINE_HEIGHT = 8, 16, 6.7, 14
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class Picture(NamedTuple):
    """SVG elements, without an enclosing `<svg>`, and their extent in pixels."""

    width: float
    height: float
    markup: str


class _Box(NamedTuple):
    """A node to draw: the step that it belongs to, its CSS class, its text and its tooltip."""

    step: int
    style: str
    labels: list[str]
    tip: str


def asset(name: str) -> str:
    """Return the text of a CSS, HTML or JavaScript file in this folder."""
    return files("ruda_fusion.report.viewer").joinpath(name).read_text(encoding="utf-8")


def escaped(text: str) -> str:
    return html.escape(_NOT_IN_XML.sub("\ufffd", text))


class Artist:
    """Draws the sections of one document. A section is a list of positions among its steps."""

    def __init__(self, document: Document) -> None:
        self._document, self._steps, self._calls = document, document["steps"], document["calls"]
        # An op that several kernels compute is drawn with the first of them.
        steps = reversed(list(enumerate(self._steps)))
        self._step_of = {call: at for at, step in steps for call in step["calls"]}

    def before(self, section: list[int]) -> Picture:
        def box(at: int) -> _Box:
            call, step = self._calls[at], self._step_of[at]
            tip = call["name"] + location(self._document, call["line"])
            return _Box(step, self._steps[step]["kind"], [call["name"]], tip)

        calls = (c for at in section for c in self._steps[at]["calls"] if self._step_of[c] == at)
        return _draw(self._calls, list(calls), box, 74, 20)

    def after(self, section: list[int]) -> Picture:
        def box(at: int) -> _Box:
            step = self._steps[at]
            labels = [step["name"].removeprefix("fused_")]
            if step["kind"] == "kernel":
                ops = "1 op" if len(step["ops"]) == 1 else f"{len(step['ops'])} ops"
                labels.append(f"{ops}, {format_bytes(step['moved_bytes'])}")
            elif step["kind"] == "eager":
                labels.append(step["reason"])
            tip = f"{step['name']}: {step['reason']}{location(self._document, step['line'])}"
            return _Box(at, step["kind"], labels, tip)

        return _draw(self._steps, section, box, 134, 36)


def _draw(
    graph: list[Document], own: list[int], box: Callable[[int], _Box], width: int, height: int
) -> Picture:
    """Draw the `own` nodes of a graph and their inputs, as boxes of this size in pixels."""
    inside = set(own)
    edges = []
    for at in own:
        earlier = [source for source in graph[at]["inputs"] if source not in inside]
        sources = inside.intersection(graph[at]["inputs"]).union(earlier[-MAX_EARLIER_INPUTS:])
        edges += [(source, at) for source in sorted(sources)]
    layout = lay_out(own, edges)
    across, down = width + _GAP_ACROSS, height + _GAP_DOWN

    def centre(point: Point) -> tuple[int, int]:
        return round((point[0] + 0.5) * across), round((point[1] + 0.5) * down)

    paths = "".join(_path(list(map(centre, edge)), height // 2) for edge in layout.edges)
    marks = [f'<path class="edges" d="{paths}"/>']
    for at, point in sorted(layout.nodes.items()):
        step, style, labels, tip = box(at)
        if at not in inside:
            style, labels = "earlier", [f"\u2191 {labels[0]}"]
        marks.append(_node(_Box(step, style, labels, tip), *centre(point), width, height))
    return Picture(layout.columns * across, layout.rows * down, "".join(marks))


def _path(points: list[tuple[int, int]], half: int) -> str:
    """Return an edge's SVG path, which curves between rows and runs straight through each row."""
    curves = [
        f"V{top + half}C{x},{(top + bottom) // 2} {to},{(top + bottom) // 2} {to},{bottom - half}"
        for (x, top), (to, bottom) in itertools.pairwise(points)
    ]
    return f"M{points[0][0]},{points[0][1]}{''.join(curves)}"


def _node(box: _Box, x: int, y: int, width: int, height: int) -> str:
    room = int((width - 6) / _LETTER_WIDTH)
    first = y + 4 - _LINE_HEIGHT * (len(box.labels) - 1) // 2
    texts = "".join(
        f'<text x="{x}" y="{first + _LINE_HEIGHT * at}">{escaped(_truncate(label, room))}</text>'
        for at, label in enumerate(box.labels)
    )
    shape = f'x="{x - width // 2}" y="{y - height // 2}" width="{width}" height="{height}" rx="5"'
    return (
        f'<g class="node {box.style}" data-step="{box.step}">'
        f"<title>{escaped(box.tip)}</title><rect {shape}/>{texts}</g>"
    )


def _truncate(label: str, room: int) -> str:
    return label if len(label) <= room else label[: room - 1] + "\u2026"
