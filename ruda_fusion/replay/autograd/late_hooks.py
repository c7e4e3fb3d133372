"""Watch the hooks that a leaf has got since its forward pass, for which no part has been cut.

Such a hook runs when its part is done, which is later than in eager. That matters only if it writes
to another saved tensor through `data`, where no version counter sees it. Eager's gradients would
then depend on the write, and ours would not, so the pass raises. The next forward pass cuts a part
at the hook, so this watch is kept for one step only.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals

_CHANGED = (
    "a hook that was registered after a replayed forward pass has changed a tensor which that pass "
    "saved, and some gradients have missed the change; register the hook before the forward pass, "
    "or use fuse(replay=False)"
)


class LateHooks:
    """Checks the `saved` tensors after the hooks of some leaves, until this backward pass ends."""

    def __init__(self, saved: Sequence[Tensor]) -> None:
        self._saved, self.backward_pass = saved, internals.backward_pass()
        self._states = [_state_of(own) for own in saved]
        self._handles: list[Any] = []
        internals.after_backward(self._stop)

    def watch(self, leaf: Tensor, is_late: bool) -> None:
        """A hook that is not late may change anything."""
        check = functools.partial(self._check, leaf, is_late)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        # The first serves `autograd.grad`, and the second runs after all the hooks of `backward`.
        self._handles += leaf.register_hook(check), node.register_hook(check)

    def _check(self, leaf: Tensor, is_late: bool, *_: Any) -> None:
        # A pass that raised has left this hook behind.
        if internals.backward_pass() != self.backward_pass:
            return self._stop()
        before, self._states = self._states, [_state_of(own) for own in self._saved]
        for own, old, new in zip(self._saved, before, self._states, strict=True):
            if is_late and own is not leaf and old[0] == new[0] and old != new:
                self._stop()
                raise RuntimeError(_CHANGED)

    def _stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        # A saved tensor may be a result, whose node keeps this object alive.
        self._saved, self._states = [], []


def _state_of(tensor: Tensor) -> tuple[int, str]:
    """Its version, and totals that any write changes unless it is lost in rounding."""
    with torch.no_grad(), dispatcher.without_torch_function():
        wide = torch.promote_types(tensor.dtype, torch.float32)
        totals = [tensor.sum(dtype=wide)] if storage_of(tensor).nbytes() else []
        if totals and tensor.is_floating_point():
            totals.append(torch.linalg.vector_norm(tensor, dtype=wide))
        return internals.versions_of([tensor])[0], repr([own.item() for own in totals])
