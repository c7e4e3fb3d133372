"""Draws the whole graph as one SVG picture: before fusion on the left, after it on the right."""

from collections.abc import Iterator, Sequence

from ruda_fusion.report.document import Document
from ruda_fusion.report.viewer.drawing import Artist, Picture, asset
from ruda_fusion.report.viewer.folding import Item, Repeat, fold, sections

# Lengths in pixels.
_MARGIN, _CAPTION, _INDENT, _MIN_WIDTH = 32, 26, 6, 160

# A horizontal band of the picture. A pair is a section, before and after fusion. An int opens a
# frame around a repeat of that many copies, and None closes the frame.
_Band = tuple[Picture, Picture] | int | None


def picture(document: Document) -> str:
    bands = list(_bands(fold(document["steps"]), document, Artist(document)))
    pairs = [band for band in bands if isinstance(band, tuple)]
    left, right = (max([_MIN_WIDTH, *(pair[side].width for pair in pairs)]) for side in (0, 1))
    width = left + right + 3 * _MARGIN
    middles = _MARGIN + left / 2, 2 * _MARGIN + left + right / 2
    marks = [
        f'<text class="caption" x="{x:.0f}" y="20" text-anchor="middle">{words} fusion</text>'
        for x, words in zip(middles, ("before", "after"), strict=True)
    ]
    y, frame_tops = float(_MARGIN), list[float]()
    for band in bands:
        x = _INDENT * (len(frame_tops) + 1)
        if isinstance(band, tuple):
            for middle, part in zip(middles, band, strict=True):
                shift = f"translate({middle - part.width / 2:.0f},{y:.0f})"
                marks.append(f'<g transform="{shift}">{part.markup}</g>')
            y += max(part.height for part in band) + _INDENT
        elif band is not None:
            marks.append(f'<text class="caption" x="{x + 8}" y="{y + 18:.0f}">{band} times</text>')
            frame_tops.append(y)
            y += _CAPTION
        else:
            x, top = x - _INDENT, frame_tops.pop()
            size = f'width="{width - 2 * x:.0f}" height="{y - top:.0f}"'
            marks.append(f'<rect class="frame" x="{x}" y="{top:.0f}" {size} rx="8"/>')
            y += _INDENT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{y:.0f}">'
        f'<style>{asset("graph.css")}</style><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(marks)
        + "\n</svg>\n"
    )


def _bands(items: Sequence[Item], document: Document, artist: Artist) -> Iterator[_Band]:
    for section in sections(items, document["steps"]):
        if isinstance(section, Repeat):
            yield len(section.copies)
            yield from _bands(section.copies[0], document, artist)
            yield None
        else:
            yield artist.before(section), artist.after(section)
