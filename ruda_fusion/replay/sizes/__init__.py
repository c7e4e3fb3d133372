"""Let one recording serve many sizes, and other numbers that change from call to call.

A number that differs from an earlier recording's becomes a *symbol*. The recorded call still runs
on real tensors and plain numbers, and all that it derives from a symbol is followed beside it. A
use that cannot be followed *pins* the symbol: the recording then serves only its present value.

- `history.py` says which numbers change, and `symbols.py` holds one call's symbols.
- `marks.py` follows numbers through Python, and `formulas.py` has the arithmetic on floats.
- `shadow.py` follows them through a call of PyTorch's. It repeats the call under `shadow_run.py`'s
  mode, on the tensors of `stand_ins.py`. `arguments.py` finds the operands.
- `views.py` and `results.py` have the sizes that each op gives there, and `layouts.py` the strides.
  `meta_functions.py` asks PyTorch about ops without a rule, and `composites.py` stands in for C++
  that takes no symbolic sizes.
- `binding.py` has the symbols' values in one replay.
"""
