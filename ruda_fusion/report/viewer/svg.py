"""The whole graph as one picture: before fusion on the left, after it on the right."""

from collections.abc import Iterator, Sequence

from ruda_fusion.report.document import Document
from ruda_fusion.report.viewer.drawing import Artist, Picture, asset
from ruda_fusion.report.viewer.folding import Item, Repeat, fold, sections

_MARGIN, _CAPTION, _INDENT, _NARROWEST = 32, 26, 6, 160

# Two pictures side by side, the start of a repeat with its count, or with None its end.
_Row = tuple[Picture, Picture] | int | None


def picture(document: Document) -> str:
    rows = list(_rows(fold(document["steps"]), document, Artist(document)))
    pairs = [row for row in rows if isinstance(row, tuple)]
    left, right = (max([_NARROWEST, *(pair[side].width for pair in pairs)]) for side in (0, 1))
    width, middles = (
        left + right + 3 * _MARGIN,
        (_MARGIN + left / 2, 2 * _MARGIN + left + right / 2),
    )
    marks = [
        f'<text class="caption" x="{x:.0f}" y="20" text-anchor="middle">{words} fusion</text>'
        for x, words in zip(middles, ("before", "after"), strict=True)
    ]
    y, begun = float(_MARGIN), list[float]()
    for row in rows:
        x = _INDENT * (len(begun) + 1)
        if isinstance(row, tuple):
            for middle, part in zip(middles, row, strict=True):
                shift = f"translate({middle - part.width / 2:.0f},{y:.0f})"
                marks.append(f'<g transform="{shift}">{part.markup}</g>')
            y += max(part.height for part in row) + _INDENT
        elif row is not None:
            marks.append(f'<text class="caption" x="{x + 8}" y="{y + 18:.0f}">{row} times</text>')
            begun.append(y)
            y += _CAPTION
        else:
            x, top = x - _INDENT, begun.pop()
            size = f'width="{width - 2 * x:.0f}" height="{y - top:.0f}"'
            marks.append(f'<rect class="frame" x="{x}" y="{top:.0f}" {size} rx="8"/>')
            y += _INDENT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{y:.0f}">'
        f'<style>{asset("graph.css")}</style><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )


def _rows(items: Sequence[Item], document: Document, artist: Artist) -> Iterator[_Row]:
    for section in sections(items, document["steps"]):
        if isinstance(section, Repeat):
            yield len(section.copies)
            yield from _rows(section.copies[0], document, artist)
            yield None
        else:
            yield artist.before(section), artist.after(section)
