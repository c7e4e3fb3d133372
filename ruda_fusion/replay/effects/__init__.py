"""What a replay does in place of the call's Python: it builds the result, and writes the state.

`tensors.py` makes the tensors, `objects.py` the other new objects, and `writes.py` changes the
older ones. All are written down as the steps of a `Script`.
"""
