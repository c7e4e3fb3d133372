"""Draws a document, as an HTML page (`page.py`) or as one SVG picture (`svg.py`).

`folding.py` folds repeated layers and cuts the rest into sections. `layout.py` places the nodes of
each section, and `drawing.py` draws them.
"""
