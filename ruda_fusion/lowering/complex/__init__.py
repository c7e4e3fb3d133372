"""Complex numbers, which are lowered to pairs of reals.

A rule may build nodes of a complex type. So one rule serves real and complex tensors wherever its
formula is the same for both, as for `cat` or `sum`. `rules.py` lists those, and has the others.
`expansion.py` then splits each such node into its two parts, with the formulas of `formulas.py`.
No node of a complex type reaches the passes.
"""
