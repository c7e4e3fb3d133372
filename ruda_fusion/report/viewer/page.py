"""The viewer: one self-contained HTML file. Text from the user's program enters it only as data."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from string import Template
from typing import Any

from ruda_fusion.report.document import Document
from ruda_fusion.report.viewer.drawing import Artist, asset
from ruda_fusion.report.viewer.folding import Item, Repeat, fold, sections, stand_ins


def page(document: Document) -> str:
    """Return the viewer's HTML for a document."""
    items, script = fold(document["steps"]), asset("page.js")
    drawn = stand_ins(items)
    data = document | {
        "outline": _outline(items, document, Artist(document)),
        "drawn_as": [drawn.get(at) for at in range(len(document["steps"]))],
    }
    return Template(asset("page.html")).substitute(
        style=asset("graph.css") + asset("page.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def framed(document: Document) -> str:
    """Return the viewer for a notebook, in a sandbox that cannot see or restyle the notebook."""
    style = "width: 100%; height: 640px; border: 1px solid #ccc"
    source = html.escape(page(document))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def _outline(items: Sequence[Item], document: Document, artist: Artist) -> list[dict[str, Any]]:
    """Return the nested repeats and the pictures of each section, as page.js reads them."""
    return [
        {"times": len(part.copies), "body": _outline(part.copies[0], document, artist)}
        if isinstance(part, Repeat)
        else {"steps": part, "pictures": [artist.before(part), artist.after(part)]}
        for part in sections(items, document["steps"])
    ]
