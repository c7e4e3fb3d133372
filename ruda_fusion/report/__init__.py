"""What a context tells its user: counts of ops and kernels, and dumps of what was fused.

`journal.py` collects a context's events, and `document.py` turns them into the JSON document. Every
other format is drawn from that document.
"""
