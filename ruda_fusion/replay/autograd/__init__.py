"""Replay calls whose results require grad, and their backward passes.

- `tape.py` notes the differentiable ops of a recorded call, and `entries.py` can give any one of
  them its autograd node again, without computing anything.
- `saving.py` finds what autograd saves, and which of that is computed again instead.
- `parts.py` cuts the tape into *parts*, and `writer.py` puts all that together.
- In a replay, `history.py` gives each part one autograd node (`nodes.py`), which holds its saved
  tensors (`kept.py`). `late_hooks.py` watches the hooks that came too late for a cut.
- When such a node runs, `gradients.py` applies PyTorch's own formulas to the part's entries.
  `backward.py` records those ops the first time, and replays them afterwards.

So no derivative is written here, and whatever a recorded backward pass cannot serve, such as a
second derivative, falls back to the formulas (`linked.py`).
"""
