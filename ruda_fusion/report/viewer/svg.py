"""Draws the whole graph as one SVG picture: before fusion on the left, after it on the right."""

import html
import re
from collections.abc import Iterator, Sequence

from ruda_fusion.report.document import Document
from ruda_fusion.report.text import location
from ruda_fusion.report.viewer.drawing import LEGEND, LINE_HEIGHT, Artist, Box, Picture, asset
from ruda_fusion.report.viewer.folding import Item, Repeat, caption, flatten, fold, sections

# Lengths in pixels.
_MARGIN, _CAPTION, _INDENT, _MIN_WIDTH, _LEGEND_WIDTH, _LEGEND_HEIGHT = 32, 26, 6, 400, 164, 22
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")

# A horizontal band of the picture. A pair is a section, before and after fusion. A text opens a
# frame with that caption, and None closes the frame.
_Band = tuple[Picture, Picture] | str | None


def picture(document: Document) -> str:
    artist = Artist(document)
    bands = list(_bands(fold(document["steps"]), document, artist))
    pairs = [band for band in bands if isinstance(band, tuple)]
    left, right = (
        max([_MIN_WIDTH, *(artist.scaffolds[pair[side].scaffold].width for pair in pairs)])
        for side in (0, 1)
    )
    width = left + right + 3 * _MARGIN
    middles = _MARGIN + left / 2, 2 * _MARGIN + left + right / 2
    marks = [
        _node(Box(0, style, [words]), words, x, _LEGEND_HEIGHT, _LEGEND_WIDTH, _LEGEND_HEIGHT)
        for at, (style, words) in enumerate(LEGEND.items())
        for x in [round((at + 0.5) * width / len(LEGEND))]
    ]
    y, frame_tops = 2 * _MARGIN, list[int]()
    marks += [
        f'<text class="caption" x="{x:.0f}" y="{y - 8}" text-anchor="middle">{words} fusion</text>'
        for x, words in zip(middles, ("before", "after"), strict=True)
    ]
    for band in bands:
        x = _INDENT * (len(frame_tops) + 1)
        if isinstance(band, tuple):
            marks += [_group(*own, y, document, artist) for own in zip(band, middles, strict=True)]
            y += max(artist.scaffolds[part.scaffold].height for part in band) + _INDENT
        elif band is not None:
            marks.append(f'<text class="caption" x="{x + 8}" y="{y + 18}">{_escaped(band)}</text>')
            frame_tops.append(y)
            y += _CAPTION
        else:
            x, top = x - _INDENT, frame_tops.pop()
            size = f'width="{width - 2 * x}" height="{y - top}"'
            marks.append(f'<rect class="frame" x="{x}" y="{top}" {size} rx="8"/>')
            y += _INDENT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}">'
        f'<style>{asset("graph.css")}</style><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )


def _bands(items: Sequence[Item], document: Document, artist: Artist) -> Iterator[_Band]:
    for section in sections(items, document["steps"]):
        if isinstance(section, Repeat):
            sizes = {
                tuple(document["steps"][at].get("moved_bytes") for at in flatten(copy))
                for copy in section.copies
            }
            note = "; the sizes differ, and these are the first" if len(sizes) > 1 else ""
            yield caption(section, document) + note
            yield from _bands(section.copies[0], document, artist)
            yield None
        else:
            yield artist.pictures(section)


def _group(part: Picture, middle: float, top: int, document: Document, artist: Artist) -> str:
    scaffold = artist.scaffolds[part.scaffold]
    marks = [f'<path class="edges" d="{scaffold.path}"/>']
    for box, centre in zip(part.boxes, scaffold.centres, strict=True):
        step = document["steps"][box.step]
        where = location(document["lines"], step.get("main_line", step["line"]))
        tip = f"{step['name']}{where}: {step['reason']}"
        marks.append(_node(box, tip, *centre, scaffold.box_width, scaffold.box_height))
    return f'<g transform="translate({middle - scaffold.width / 2:.0f},{top})">{"".join(marks)}</g>'


def _node(box: Box, tip: str, x: int, y: int, width: int, height: int) -> str:
    first = y + 4 - LINE_HEIGHT * (len(box.labels) - 1) // 2
    texts = "".join(
        f'<text x="{x}" y="{first + LINE_HEIGHT * at}">{_escaped(label)}</text>'
        for at, label in enumerate(box.labels)
    )
    shape = f'x="{x - width // 2}" y="{y - height // 2}" width="{width}" height="{height}" rx="5"'
    return f'<g class="node {box.style}"><title>{_escaped(tip)}</title><rect {shape}/>{texts}</g>'


def _escaped(text: str) -> str:
    return html.escape(_NOT_IN_XML.sub("\ufffd", text))
