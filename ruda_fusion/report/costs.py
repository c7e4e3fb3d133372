"""Ranks the lines of a program by how much fusion they prevent, with advice for each."""

import re
from collections import defaultdict
from typing import Any

# One item of a document's "steps".
StepRecord = dict[str, Any]

# The causes of flushes that no line of the program asked for.
_ROUTINE_CAUSES = ("the end of the context", "many pending ops", "much memory held by pending ops")
# The reason that is shown for any other flush.
_FORCED_FLUSH = "pending ops had to run first"
# Advice by regular expression. The first that is found in the text "name: reason" applies.
_ADVICE = {
    r"too small|would not pay|found PyTorch faster": "Nothing: PyTorch is as fast here.",
    r"a small integer tensor": "Nothing: C++ may read these directly, so they cannot wait.",
    r"being compiled": "Nothing: its kernels were not ready yet.",
    r"not bit for bit": 'Leave out numerics="exact" if the last bits may differ.',
    r"mask index|^(nonzero|masked_select)": "Keep shapes fixed: use torch.where or masked_fill.",
    r"copy between devices": "Make the tensor on the device where it is used.",
    r"complex|conjugated": "Compute on real and imaginary parts, with torch.view_as_real.",
    r"overlaps": "Write to a new tensor, or clone the operand.",
    r"not an ATen op": "Everything pending runs before a custom op. Write it in PyTorch's own ops.",
    r"another thread": "Let each thread work on tensors of its own, or use enable().",
    r"profiler": "Profile without record_shapes.",
    r"compiling failed": "Run `ruda-fusion doctor`, and see the warning for the cause.",
    r"others can see": "Clone the tensor once, so that PyTorch owns its memory.",
    r"^(item|tolist|numpy|equal|is_nonzero|_local_scalar_dense|__(bool|int|index|float)__):": (
        "Keep the value in a tensor, as with torch.where in place of `if`, or read it later."
    ),
    r"^__(repr|format)__:": "Print less often, or after the context.",
    r"^(data_ptr|untyped_storage|__dlpack__):": "Hand out addresses after the context.",
    r"sync|stream|^(record|wait\w*):": "Synchronize, or change streams, less often.",
    r"start of a context": "Use one context, not one inside another.",
    r"dropout|bernoulli|^(rand|normal|uniform|multinomial)": (
        "Random draws run in PyTorch. Draw before the chain, or use eval() for inference."
    ),
    r"no lowering": "Write it with ops that fuse, or move it to an end of the chain.",
    r"": "Move it to an end of the chain, or call it in a more usual form.",
}


def ranked_costs(steps: list[StepRecord]) -> list[dict[str, Any]]:
    """Return the document's "costs": each op that ran eagerly and each forced flush, by line.

    They are ranked by the bytes that the kernels on either side move, since those kernels might
    otherwise have been one.
    """
    # The steps for each (line, op, reason), and the kernels beside each step.
    places: dict[tuple[int | None, str, str], list[int]] = defaultdict(list)
    beside: dict[int, set[int]] = defaultdict(set)
    # A flush is not listed if it is routine, or if the op that caused it has a step of its own.
    explained = {*_ROUTINE_CAUSES, *(s["name"] for s in steps if s["kind"] in ("eager", "library"))}
    for at, step in enumerate(steps):
        if step["kind"] == "eager":
            places[step["line"], step["name"], step["reason"]].append(at)
            beside[at].update(i for i in step["inputs"] if steps[i]["kind"] == "kernel")
        elif step["kind"] == "kernel":
            for source in step["inputs"]:
                if steps[source]["kind"] == "eager":
                    beside[source].add(at)
            if step["cause"] not in explained:
                places[step["line"], step["cause"], _FORCED_FLUSH].append(at)
                beside[at].add(at)
    costs: list[dict[str, Any]] = [
        {
            "line": line,
            "op": name,
            "reason": reason,
            "advice": next(_ADVICE[p] for p in _ADVICE if re.search(p, f"{name}: {reason}")),
            "count": len({steps[i].get("flush", i) for i in found}),
            "steps": found,
            "moved_bytes": sum(
                steps[i]["moved_bytes"] for i in set().union(*map(beside.__getitem__, found))
            ),
        }
        for (line, name, reason), found in places.items()
    ]
    return sorted(costs, key=lambda cost: (-cost["moved_bytes"], -cost["count"]))
