"""The viewer: one self-contained HTML file. Text from the user's program enters it only as data."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Sequence
from string import Template

from ruda_fusion.report.document import Document
from ruda_fusion.report.steps import Record
from ruda_fusion.report.totals import totals_by_line, totals_by_step
from ruda_fusion.report.viewer.drawing import LEGEND, LINE_HEIGHT, Artist, asset
from ruda_fusion.report.viewer.folding import Item, Repeat, caption, flatten, fold, sections

# They make one script, and share its scope.
_SCRIPTS = ("common.js", "graph.js", "camera.js", "panel.js", "tables.js", "search.js", "main.js")
# The last numbered name on a module's path, as in `layers.3`.
_LAYER = re.compile(r".*?([^.]+(?:\.\d+)+)(?:\.[^.\d][^.]*)*")


def page(document: Document) -> str:
    """Return the viewer's HTML for a document."""
    artist, script = Artist(document), "\n".join(map(asset, _SCRIPTS))
    view = {
        "outline": _outline(fold(document["steps"]), document, artist),
        "scaffolds": [scaffold._asdict() for scaffold in artist.scaffolds],
        "legend": LEGEND,
        "line_height": LINE_HEIGHT,
        "by_step": totals_by_step(document),
        "by_line": totals_by_line(document),
    }
    return Template(asset("page.html")).substitute(
        style=asset("graph.css") + asset("page.css"),
        data=json.dumps(document | {"view": view}, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def framed(document: Document) -> str:
    """Return the viewer for a notebook, in a sandbox that cannot see or restyle the notebook."""
    style = "width: 100%; height: 720px; border: 1px solid #ccc"
    source = html.escape(page(document))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def _outline(items: Sequence[Item], document: Document, artist: Artist) -> list[Record]:
    """Return the frames and the sections, as graph.js reads them. Each has its steps, in order."""
    parts = []
    for part in sections(items, document["steps"]):
        if not isinstance(part, Repeat):
            parts.append({"steps": part, "pictures": artist.pictures(part)})
            continue
        copies = [
            {"layer": _layer_of(copy, document), "parts": _outline(copy, document, artist)}
            for copy in part.copies
        ]
        style = "repeat" if part.plan is None else "replay"
        parts.append({"caption": caption(part, document), "style": style, "copies": copies})
    return parts


def _layer_of(items: Sequence[Item], document: Document) -> str:
    """The numbered layer in which these steps begin, or "" if they have none."""
    modules = (document["steps"][at].get("module") for at in flatten(items))
    found = (_LAYER.fullmatch(document["modules"][at]["path"]) for at in modules if at is not None)
    return next((match[1] for match in found if match), "")
