"""`load()`: a saved function, which needs nothing of the code that it was captured from."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.context import engine
from ruda_fusion.devices import DEVICES
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import tensor_on
from ruda_fusion.modes import dry_run
from ruda_fusion.replay.base import Standalone, outside_contexts
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.recording.graph import EMPTY, TensorRef, Uncapturable
from ruda_fusion.replay.saved import files
from ruda_fusion.replay.saved.arguments import CallArguments
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.trees import Branch, Constant, Flattener, Tree, rebuild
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
        self._saved = saved
        self._replayers: dict[int, Replayer] = {}
        self._stats.variants = len(saved)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dry_run.current():
            raise dry_run.refusal("a saved graph")
        with outside_contexts(), self._lock:
            flatten = Flattener()
            tree = flatten((args, kwargs))
            if torch.is_grad_enabled() and any(t.requires_grad for t in flatten.tensors):
                raise ValueError("a saved graph has no backward; call it under torch.no_grad()")
            if torch.is_autocast_enabled(self._saved[0][0].device.type):
                raise ValueError("a saved graph has its types built in; call it outside autocast")
            miss = None
            for position, call in self._fitting(tree, flatten.tensors):
                graph, held = self._saved[position]
                if position not in self._replayers:
                    compiled, slots = (
                        self._compile(graph, Binding()),
                        range(1, len(call.windows) + 1),
                    )
                    self._replayers[position] = self._replayer(compiled, held, slots, slots)
                replayer = self._replayers[position]
                storages: Storages = [None] * len(graph.sizes)
                storages[1 : len(call.windows) + 1] = [window.memory for window in call.windows]
                try:
                    if self._options.verify:
                        replayer.verify(list(storages))
                    replayer.run(storages)
                except GuardFailed as failure:
                    miss = failure
                    continue
                self._count_replay(replayer)
                return _result(graph, call, storages)
        if miss is not None:
            raise miss.__cause__ or ValueError(f"no saved graph holds for these arguments: {miss}")
        taken = " or ".join(dict.fromkeys(_describe(graph) for graph, _ in self._saved))
        raise ValueError(f"this saved function takes {taken}, on {self._saved[0][0].device}")

    def _fitting(self, tree: Tree, tensors: list[Tensor]) -> Iterator[tuple[int, CallArguments]]:
        """The graphs that take these very layouts, or if there are none, those that take copies."""
        for may_copy in (False, True):
            calls = (_fit(graph, tree, tensors, may_copy) for graph, _ in self._saved)
            fitting = ((position, call) for position, call in enumerate(calls) if call)
            if first := next(fitting, None):
                return itertools.chain([first], fitting)
        return iter(())


def _result(graph: SavedGraph, call: CallArguments, storages: Storages) -> Any:
    """What the call returns. The arguments that it has written get new versions."""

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
    return rebuild(graph.result, list(map(tensor, graph.outputs)))


def _fit(
    graph: SavedGraph, tree: Tree, tensors: list[Tensor], may_copy: bool
) -> CallArguments | None:
    """The tensors in the graph's order and layouts, if the call is one that it stands for."""
    matched: dict[int, int] = {}
    if not _match(graph.arguments, tree, matched):
        return None
    ordered = []
    for position, ref in enumerate(graph.inputs):
        if position not in matched:
            return None
        tensor, (shape, _, dtype) = tensors[matched[position]], ref.layout
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, graph.device):
            return None
        ordered.append(tensor.detach() if tensor.layout is torch.strided else tensor)
    if may_copy:
        ordered = [_as_saved(*pair, graph) for pair in zip(ordered, graph.inputs, strict=True)]
    try:
        call = CallArguments(ordered)
    except Uncapturable:
        return None
    return call if call.refs == graph.inputs else None


def _as_saved(tensor: Tensor, ref: TensorRef, graph: SavedGraph) -> Tensor:
    """A copy in the saved layout will do for an argument that is only read."""
    spread = 0 not in (step for n, step in zip(*ref.layout[:2], strict=True) if n > 1)
    if ref.slot in graph.updated or not spread:
        return tensor
    return tensor.new_empty_strided(ref.layout.shape, ref.layout.strides).copy_(tensor)


def _match(saved: Tree, given: Tree, matched: dict[int, int]) -> bool:
    """Any mapping stands for a dict, in any order, and any sequence for another."""
    if isinstance(saved, int):
        return isinstance(given, int) and matched.setdefault(saved, given) == given
    if isinstance(saved, Constant) or not isinstance(given, Branch):
        return saved == given
    if len(saved.children) != len(given.children) or {*(saved.keys or ())} != {*(given.keys or ())}:
        return False
    children = given.children
    if saved.keys and given.keys:
        children = tuple(children[given.keys.index(key)] for key in saved.keys)
    return all(_match(a, b, matched) for a, b in zip(saved.children, children, strict=True))


class _Shown(str):
    """Text that `repr` shows without quotes."""

    __repr__ = str.__str__


def _describe(graph: SavedGraph) -> str:
    shown: Any = [_Shown(ref.layout) for ref in graph.inputs]
    args, kwargs = rebuild(graph.arguments, shown)
    return f"({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
