"""What a context tells its user: counts of ops and kernels, and dumps of what was fused.

`journal.py` keeps a context's counts and its `history.py`. `document.py` turns those into the JSON
document, with the help of `steps.py`, `timing.py` and `costs.py`. Every other format is drawn from
that document.
"""
