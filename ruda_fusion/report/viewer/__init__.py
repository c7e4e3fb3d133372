"""Draws a document, as an HTML page (`page.py`) or as one SVG picture (`svg.py`).

`folding.py` folds repeated layers and cuts the rest into sections. `layout.py` places the nodes of
each section, and `drawing.py` gives them their pixels and their labels. The page's script is in the
`.js` files, which `page.py` lists.
"""
