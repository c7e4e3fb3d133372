"""What a `DistributedDataParallel` model needs before its forward pass runs in a context."""

import weakref
from typing import Any

from ruda_fusion.engine import binary

# For each model that has been prepared, a list with its present process group.
_groups: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def prepare(model: Any) -> None:
    if (group := _groups.get(model)) is None:
        group = _groups[model] = []
        _flush_at_each_gradient(model)
        _keep_beyond_the_reducer(model, group)
    group[:] = [model.process_group]


def _flush_at_each_gradient(model: Any) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_flush_gradient)


def _flush_gradient(parameter: Any) -> None:
    binary.module.flush_all("a gradient is reduced")


def _keep_beyond_the_reducer(model: Any, group: list[Any]) -> None:
    """Avoid a deadlock of PyTorch's, which a context makes likelier.

    A reducer that drops the last reference to a Gloo group waits for the group's threads with the
    GIL held. They need the GIL to drop any tensor that Python has seen, as the compiler does.
    Python's own reference is dropped without the GIL, so that one is made the last.
    """
    for name in ("reducer", "logger"):  # the logger owns the reducer too
        if (owner := getattr(model, name, None)) is not None:
            weakref.finalize(owner, id, group)
