"""Random draws inside generated kernels, with the numbers that PyTorch's own kernels would give.

A GPU's generator is a counter. Each of its numbers is a function of a seed, an offset and the
element's position, so a draw splits into two ops of our own:

    before:  y = randn(n)
    after:   key = next_key(increment);  y = drawn_normal(key, n, ...)

`next_key` runs in the program's order. It reads the seed and the offset, and advances the generator
as eager would. The second op has no effects, so it fuses, and may be computed again later.

- `operators.py` defines those ops, and runs them in PyTorch where no kernel does.
- `calls.py` says which of them stands for which call of PyTorch's.
- `check.py` compares their kernels with eager's, once for each build of torch and each card.
- `lazy.py` splits a call that the engine has met, and `replay/recording/draws.py` a recorded one.
- `lowering/ops/draws.py` has their formulas.
"""
