"""Lowering turns PyTorch's ATen ops into the IR. Each op has one lowering rule.

A rule is a function from the op's arguments to a formula for each element of its results.
`table.py` shows how to write one. Every rule is run in two ways:

1. The inference run (`inference.py`) happens when the program calls the op. It decides whether the
   op can be deferred, and gives the results' shapes. The IR that it builds is thrown away. If the
   rule raises `Unfusible`, the op runs eagerly. The results' types and stride order, and PyTorch's
   own errors, come from trying the real op on tiny probe tensors (`probe.py`).
2. The build run (`build.py`) happens when a trace is compiled, and its IR is kept. By then the op
   has been deferred, so the rule must accept whatever it accepted in the first run.

In both runs sizes may be symbolic, and each question about one leaves a guard. Most rules need not
know which run they are in. A check that only decides whether to defer goes in `call.defer_only_if`.

Rules compute with the `Array` and `Scalar` of `array.py`, and ask the `LoweringCall` of `call.py`
for everything else. Where devices round differently, they ask `call.features`. They are in `ops/`:

    arithmetic    add, mul, div, pow, lerp      functions     exp, sin, sqrt, round, logit
    logic         comparisons, bits, where      activations   relu, gelu, sigmoid, glu
    factories     full, arange, linspace        foreach       the unusual `_foreach_` ops
    layout        copy, cat, pad, flip, roll    placement     slice_scatter, eye, im2col
    indexing      index, gather, scatter        geometry      cross
    reductions    sum, max, var, norm, cumsum   counting      nansum, count_nonzero
    norms         norms, softmax, NLL and MSE   losses        the other losses
    pooling       max and average pooling       resampling    upsampling
    warping       grid_sample                   gradients/    backward ops
    libraries     matmul                        attention     decoding, and short windows
    convolution   convolution and its layouts   depthwise     generated filters (helpers)
    accumulation  index_add, scatter_reduce     ordering      searchsorted, isin, cummax
    special/      lgamma, erfinv, Bessel        draws         a GPU's random numbers
    grouped       filters of a few channels (helpers)
    products      generated matmuls (helpers)   gaussian      16-bit gelu (helpers)

`complex/` extends some of those rules to complex numbers. `generated/` has rules for a device that
has no libraries.
"""

# Importing a module registers its rules.
from ruda_fusion.lowering.ops import (  # noqa: F401
    accumulation,
    activations,
    arithmetic,
    attention,
    convolution,
    counting,
    draws,
    factories,
    foreach,
    functions,
    geometry,
    gradients,
    indexing,
    layout,
    libraries,
    logic,
    losses,
    norms,
    ordering,
    placement,
    pooling,
    reductions,
    resampling,
    special,
    warping,
)

# isort: split
from ruda_fusion.lowering import generated  # noqa: F401
from ruda_fusion.lowering.complex import rules  # noqa: F401
