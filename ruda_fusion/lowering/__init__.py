"""Trace in, graph out. Each PyTorch op is one row of a table, or one short decomposition."""

# Importing a module of rows adds them to the table.
from ruda_fusion.lowering.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    counting,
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
    placement,
    pooling,
    reductions,
    resampling,
    warping,
)
