"""Write docs/ops.md from the lowering rules: `python -m tests.lowering.ops_page`."""

import inspect
from collections import defaultdict
from pathlib import Path

from ruda_fusion.lowering.table import RULES

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
# The title of each row, and the files of `lowering/` whose rules it lists.
ROWS = {
    "arithmetic": "arithmetic complex",
    "functions": "functions",
    "special functions": "special",
    "comparisons and logic": "logic",
    "activations": "activations",
    "factories": "factories",
    "layout": "layout placement",
    "indexing": "indexing",
    "scatters that accumulate": "accumulation",
    "searches and running extremes": "ordering",
    "reductions and scans": "reductions counting geometry",
    "norms, softmax and losses": "norms losses",
    "pooling and resampling": "pooling resampling warping",
    "gradients": "gradients",
    "the ops into which [random draws](usage.md#random-numbers) are split": "draws",
    "lists": "foreach",
    "[library calls](usage.md#matmul-convolution-and-attention)": "libraries convolution attention",
}
INTRODUCTION = """\
# The ops that fuse

<!-- Written by `python -m tests.lowering.ops_page`. -->

This table lists every op that has a lowering rule, by its name in ATen. An op that PyTorch builds
from others, such as `F.cross_entropy`, fuses if those do. Each op fuses with its in-place, scalar
and `out=` forms, and an elementwise one with its `_foreach_` form too. The types are bool, the
signed integers, uint8, fp16, bf16, fp32 and fp64. **Bold** ops also fuse in complex64 and
complex128. `attend`, which is attention for decoding, and the `drawn_` ops are ruda-fusion's own.

A rule may still leave a call to PyTorch. [usage.md](usage.md#what-fuses) has the common cases, and
`stats.eager_reasons` gives the reason for each call.

| kind | ops |
| --- | --- |
"""


def home_of(rule):
    """The file or folder of `lowering/` that has the rule."""
    function = getattr(rule.build, "func", rule.build)
    formula = inspect.getclosurevars(function).nonlocals.get("formula", function)
    module = getattr(formula, "func", formula).__module__
    # Only comparisons use a function from elsewhere as their formula.
    return module.replace("ops.", "").split(".")[2] if ".lowering." in module else "logic"


def text():
    titles = {home: title for title, homes in ROWS.items() for home in homes.split()}
    rows = defaultdict(dict)
    for full_name, rule in RULES.items():
        name = full_name.partition(".")[0]
        title = "lists" if name.startswith("_foreach_") else titles[home_of(rule)]
        rows[title][name] = f"**`{name}`**" if rule.for_complex else f"`{name}`"
    lines = (f"| {t} | {', '.join(rows[t][name] for name in sorted(rows[t]))} |\n" for t in ROWS)
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text())
