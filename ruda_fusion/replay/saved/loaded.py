"""`load()`: a saved function, which needs nothing of the code that it was captured from."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.context import engine
from ruda_fusion.devices import DEVICES
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import tensor_on
from ruda_fusion.modes import dry_run
from ruda_fusion.replay.base import Standalone, outside_contexts
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.recording.graph import EMPTY, TensorRef
from ruda_fusion.replay.saved import files
from ruda_fusion.replay.saved.descriptions import describe
from ruda_fusion.replay.saved.errors import InvalidFile
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.trees import Flattener, Tree, rebuild
from ruda_fusion.replay.saved.variants import Fit, LoadedVariant
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.trace.options import EAGER


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    backend: str | None = None,
    numerics: str | None = None,
) -> "Loaded":
    """Read what `capture(fn).save(path)` wrote, for the CPU unless another `device` is given.

    A file that is damaged, too new, too large or unfit for the device raises `ValueError`.
    """
    device = torch.device(device or "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("cannot load a graph for cuda: there is no such device here")
    if device.type not in DEVICES:
        raise ValueError(f"a saved graph runs on {' or '.join(DEVICES)}, not on {device.type}")
    with outside_contexts(), torch.inference_mode(False):
        # As the tensors on it will report it.
        device = torch.empty(0, device=device).device
        return Loaded(files.load(path, device), backend, numerics)


class Loaded(Standalone):
    """What `load()` returns. It keeps the state that its calls update."""

    def __init__(self, saved: list[Saved], backend: str | None, numerics: str | None) -> None:
        super().__init__(backend, numerics, verify=None)
        if not engine.is_available():
            self._options = self._options._replace(backend=EAGER, verify=False)
        self._device = saved[0][0].device
        self._variants = [
            LoadedVariant(graph, functools.partial(self._build, held)) for graph, held in saved
        ]
        self._stats.variants = len(saved)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dry_run.current():
            raise dry_run.refusal("a saved graph")
        with outside_contexts(), self._lock:
            flatten = Flattener()
            tree = flatten((args, kwargs))
            if torch.is_grad_enabled() and any(t.requires_grad for t in flatten.tensors):
                raise ValueError("a saved graph has no backward; call it under torch.no_grad()")
            if torch.is_autocast_enabled(self._device.type):
                raise ValueError("a saved graph has its types built in; call it outside autocast")
            miss, invalid = None, list[InvalidFile]()
            for variant, fit in self._fitting(tree, flatten.tensors, invalid):
                replayer, windows = variant.replayer(fit.instance), fit.call.windows
                storages: Storages = [None] * len(variant.graph.sizes)
                storages[1 : len(windows) + 1] = [window.memory for window in windows]
                try:
                    if self._options.verify:
                        replayer.verify(list(storages))
                    replayer.run(storages)
                except GuardFailed as failure:
                    miss = failure
                    continue
                self._count_replay(replayer)
                return _result(variant.graph, fit, storages)
        if miss is not None:
            raise miss.__cause__ or ValueError(f"no saved graph holds for these arguments: {miss}")
        if invalid:
            raise ValueError(str(invalid[0]))
        taken = " or ".join(dict.fromkeys(describe(own.graph) for own in self._variants))
        raise ValueError(f"this saved function takes {taken}, on {self._device}")

    def _fitting(
        self, tree: Tree, tensors: list[Tensor], invalid: list[InvalidFile]
    ) -> Iterator[tuple[LoadedVariant, Fit]]:
        """The variants that take these very layouts, or if there are none, those that take copies.

        A variant that is not valid at these sizes adds its complaint to `invalid`.
        """
        for may_copy in (False, True):
            has_found = False
            for variant in self._variants:
                try:
                    fit = variant.fit(tree, tensors, may_copy)
                except InvalidFile as error:
                    invalid.append(error)
                    continue
                if fit:
                    has_found = True
                    yield variant, fit
            if has_found:
                return

    def _build(
        self, held: Mapping[int, UntypedStorage], graph: SavedGraph, binding: Binding
    ) -> Replayer:
        slots = {ref.slot for ref in graph.inputs} - {EMPTY}
        return self._replayer(self._compile(graph, binding), held, slots, slots)


def _result(graph: SavedGraph, fit: Fit, storages: Storages) -> Any:
    """What the call returns. The arguments that it has written get new versions."""
    outline, call = fit.instance.outline, fit.call

    def tensor(ref: TensorRef) -> Tensor:
        shape, strides, dtype = ref.layout
        if ref.slot == EMPTY:
            return torch.empty_strided(shape, strides, dtype=dtype, device=graph.device)
        if ref.slot > len(call.windows):
            return tensor_on(storages[ref.slot], ref.layout, ref.offset)
        storage, start, _ = call.windows[ref.slot - 1]
        return tensor_on(storage, ref.layout, ref.offset + start // dtype.itemsize)

    given = zip(call.tensors, graph.inputs, strict=True)
    torch.autograd.graph.increment_version([own for own, ref in given if ref.slot in graph.updated])
    return rebuild(outline.result, list(map(tensor, outline.outputs)))
