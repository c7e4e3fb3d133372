"""Watch the hooks that a leaf has got since its forward pass, for which no part has been cut.

Such a hook runs when its part is done, and so after formulas that eager runs later. If it writes
through `data`, where no version counter sees it, to a tensor that one of those has saved, eager's
gradients depend on the write and ours do not. The pass then raises. The next forward pass cuts a
part at the hook, so this watch is kept for one step only.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.base import outside_contexts

_CHANGED = (
    "a hook that was registered after a replayed forward pass has changed a tensor which that pass "
    "saved, and some gradients have missed the change; register the hook before the forward pass, "
    "or use fuse(replay=False)"
)


class LateHooks:
    """Checks the `saved` tensors after the hooks of some leaves, until this backward pass ends.

    A place is a position in the tape. Each saved tensor comes with the first at which it is saved.
    """

    def __init__(self, saved: Sequence[tuple[int, Tensor]]) -> None:
        self._saved, self.backward_pass = saved, internals.backward_pass()
        self._states = self._look()
        self._handles: list[Any] = []
        internals.after_backward(self._stop)

    def watch(self, leaf: Tensor, place: int) -> None:
        """The leaf's hooks may change only what is first saved at this place or after it."""
        check = functools.partial(self._check, place)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        # The first serves `autograd.grad`, and the second runs after all the hooks of `backward`.
        self._handles += leaf.register_hook(check), node.register_hook(check)

    def _check(self, place: int, *_: Any) -> None:
        # A pass that raised has left this hook behind.
        if internals.backward_pass() != self.backward_pass:
            return self._stop()
        before, self._states = self._states, self._look()
        for (saved_at, _own), old, new in zip(self._saved, before, self._states, strict=True):
            if saved_at < place and old[0] == new[0] and old != new:
                self._stop()
                raise RuntimeError(_CHANGED)

    def _look(self) -> list[tuple[int, str]]:
        # PyTorch adds in the same order each time, which a kernel that takes over does not.
        with outside_contexts(), torch.no_grad(), dispatcher.without_torch_function():
            return [_state_of(own) for _, own in self._saved]

    def _stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        # A saved tensor may be a result, whose node keeps this object alive.
        self._saved, self._states = [], []


def _state_of(tensor: Tensor) -> tuple[int, str]:
    """Its version, and totals that any write changes unless it is lost in rounding."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    totals = [tensor.sum(dtype=wide)] if storage_of(tensor).nbytes() else []
    if totals and tensor.is_floating_point():
        totals.append(torch.linalg.vector_norm(tensor, dtype=wide))
    return internals.versions_of([tensor])[0], repr([own.item() for own in totals])
