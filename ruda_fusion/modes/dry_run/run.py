"""What the engine and the barriers call during a dry run, in place of running anything."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree

from ruda_fusion.devices import device_for
from ruda_fusion.engine import barriers, binary, dispatcher, exports, limits
from ruda_fusion.engine.barriers import Barrier, MemoryUse, Pause
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.engine.memory import has_memory, layout_of, storage_of
from ruda_fusion.modes.autotune.tuner import HOT_RUNS
from ruda_fusion.modes.dry_run.calls import is_followed, refusal, skip_call
from ruda_fusion.modes.dry_run.contents import Contents
from ruda_fusion.modes.dry_run.plans import skip_trace
from ruda_fusion.trace.ops import OWN_NAMESPACE
from ruda_fusion.trace.plan import Plan, Template
from ruda_fusion.trace.trace import Trace

NO_RESULT = "it was made in a dry run, which only compiles"

# These launch kernels of their own on the program's memory, or would trace what stands in for ops.
_REFUSED = {
    ("CompiledFxGraph", "__call__"): "code that torch.compile's Inductor made",
    ("CUDAGraph", "replay"): "a CUDA graph",
    ("", "trace"): "torch.jit.trace",
    ("", "trace_module"): "torch.jit.trace",
}
# These write tensors to the path among their arguments.
_SAVING = ("_open_zipfile_writer", "serialize_file", "save")
# After these, another thread or process may read any result.
_HANDING_OVER = ("start", "start_new_thread", "put")


class DryRun:
    """One dry run. It serves the thread that begins it, in the contexts inside it too."""

    # Whether calls that repeat are recorded, and compiled as for a replay, as `warm` asks.
    rehearses_replays = False

    def __init__(self) -> None:
        _hook_allocations()
        for mode in dispatcher.tracing_modes():
            mode.at_barrier(barriers.PAUSE, "a dry run", [])
        self._contents = Contents()
        # Each generator that a random op may have used, with its state from before that.
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def end(self) -> None:
        """Put the generators back, and make every result raise when it is read."""
        binary.module.fail(self._contents.results(), NO_RESULT)
        with dispatcher.BelowDispatch():
            for generator, state in self._generators.values():
                generator.set_state(state)

    # The engine calls these. Ops really run inside them.

    def note_allocation(self, storage: UntypedStorage) -> None:
        self._contents.made.add(storage)

    def value_of(self, tensor: Tensor) -> Tensor:
        return self._contents.in_memory(tensor)

    def before_run(self, plan: Plan, trace: Trace, storages: Sequence[Any]) -> Template | None:
        """Tune a plan at once. That takes real values, since a kernel trusts its indices."""
        inputs: list[Any] = [None] * len(storages)
        for slot in trace.inputs():
            inputs[slot] = self._contents.read(storages[slot]).computed()
        hook = plan.template.before_run
        assert hook is not None
        return next(filter(None, (hook(plan, trace, inputs) for _ in range(HOT_RUNS))), None)

    def skip_trace(self, trace: Trace, storages: list[Any]) -> None:
        skip_trace(self._contents, trace, storages)

    def skip_op(self, func: Any, args: Any, kwargs: Any, is_paused: bool) -> Any:
        """What an op that is not recorded would return."""
        traits = traits_of(func)
        if traits.name == "set_":
            if isinstance(args[1] if len(args) > 1 else None, Tensor):
                self._check_replacement(*args[:2])
                self._contents.fill(storage_of(args[1]))
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise refusal("what other processes take part in")
        places = (getattr(leaf, "device", leaf) for leaf in pytree.tree_leaves((args, kwargs)))
        for place in places:
            if isinstance(place, torch.device) and device_for(place).is_lazy:
                raise refusal(f"ops on {place}")
        # Another library's op may read any tensor, and do anything.
        is_opaque = traits.kind is OpKind.OPAQUE or func.namespace not in ("aten", OWN_NAMESPACE)
        if is_opaque:
            self._contents.fill_all()
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._save_generators(pytree.tree_leaves((args, kwargs)))
        result = skip_call(self._contents, func, args, kwargs, run_now=is_paused or is_opaque)
        # C++ reads what it has fetched from a device, and lengths, past any barrier.
        fetches = not all(tensor.is_cpu for tensor in tensors_in(args))
        for tensor in filter(is_followed, tensors_in(result)):
            is_read = tensor.is_cpu and (fetches or limits.is_bookkeeping(layout_of(tensor)))
            if is_paused or is_read:
                self._contents.fill(storage_of(tensor))
        return result

    # A barrier calls these, once it has flushed.

    def at_barrier(
        self, barrier: Barrier, original: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Call the barrier's function, on tensors that have their values in memory."""
        action, owner, name = barrier
        if what := _REFUSED.get((owner, name)):
            raise refusal(what)
        is_saving = name in _SAVING or (name == "_open_file_like" and args[1] == "wb")
        if is_saving and owner != barriers.EXTENSION:
            _check_save([*args, *kwargs.values()])
        if action is barriers.REPLACE_DATA:
            self._check_replacement(*args)
            return original(*args)
        if owner == "StorageBase":
            with dispatcher.BelowDispatch():
                self._contents.fill_all()
                return original(*args, **kwargs)
        uses_memory = isinstance(action, MemoryUse) or action is barriers.EXPORT
        may_write = (uses_memory and action is not MemoryUse.READ) or owner == barriers.EXTENSION

        def in_memory(arg: Any) -> Any:
            return self._contents.in_memory(arg, may_write) if is_followed(arg) else arg

        if action is barriers.EXPORT and is_followed(args[0]):
            exports.lend(storage_of(args[0]))  # the export will note only the stand-in
        with dispatcher.BelowDispatch():
            if tensors_in([*args, *kwargs.values()]):
                args, kwargs = pytree.tree_map(in_memory, (args, kwargs))
            elif action is barriers.PAUSE or name in _HANDING_OVER:
                self._contents.fill_all()
        pauses = uses_memory or action is barriers.PAUSE
        result = Pause.call(original, args, kwargs) if pauses else original(*args, **kwargs)
        if name == "__deepcopy__" and is_followed(result):
            self._contents.made.add(storage_of(result))  # no op allocated it
        return result

    def before_fork(self) -> None:
        """A worker, such as a data loader's, is no part of the run, and needs real values."""
        with dispatcher.BelowDispatch():
            for storage in self._contents.results():
                if storage.device.type == "cpu":
                    self._contents.fill(storage)

    def _check_replacement(self, tensor: Tensor, data: Tensor) -> None:
        if self._is_older(tensor) and not self._is_older(data):
            raise refusal("replacing the data of an older tensor, as `Module.to` does")

    def _is_older(self, tensor: Tensor) -> bool:
        if not is_followed(tensor):
            return False
        storage = storage_of(tensor)
        return has_memory(storage) and storage not in self._contents.made

    def _save_generators(self, leaves: list[Any]) -> None:
        generators: list[Any] = [torch.default_generator, *torch.cuda.default_generators]
        generators += [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        for generator in generators:
            if generator._cdata not in self._generators:
                self._generators[generator._cdata] = generator, generator.get_state()


def _check_save(arguments: list[Any]) -> None:
    """Refuse to put rehearsed values in place of a file's contents, which may be a checkpoint."""
    path = next((arg for arg in arguments if isinstance(arg, str | os.PathLike)), "")
    if os.path.isfile(path) and os.path.getsize(path):
        raise refusal(f"saving over {os.fspath(path)}, whose contents would be lost")


@functools.cache
def _hook_allocations() -> None:
    """Every other allocating op comes to one of these two.

    Each kernel calls them, and a hook costs them a little, so only a dry run brings it about.
    """
    binary.module.install_hook("aten::empty", "memory_format", False)
    binary.module.install_hook("aten::empty_strided", "", False)
