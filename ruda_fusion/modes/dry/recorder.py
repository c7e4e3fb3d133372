"""The portable recorder, with nothing run. It flushes where a real run would."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ruda_fusion.devices.memory import has_memory, storage_of
from ruda_fusion.engine import dispatcher, limits
from ruda_fusion.engine.barriers import Remedy
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.engine.engine import Exposure, Oracle
from ruda_fusion.engine.kinds import Kind, Traits
from ruda_fusion.engine.portable.recorder import PortableRecorder, RecordingMode
from ruda_fusion.modes.dry.calls import is_followed, refusal, skip
from ruda_fusion.modes.dry.contents import Contents, Viewer
from ruda_fusion.modes.dry.plans import DryPlans
from ruda_fusion.trace.events import Listener
from ruda_fusion.trace.trace import Options

# These launch kernels of their own on the program's memory, or would trace what stands in for ops.
_REFUSED = {
    "CompiledFxGraph.__call__": "code that torch.compile's Inductor made",
    "CUDAGraph.replay": "a CUDA graph",
    "trace": "torch.jit.trace",
    "trace_module": "torch.jit.trace",
}
# After these, ops may run that no mode sees.
_UNSEEN = ("start", "start_new_thread", "put", "__enter__", "_pop_mode")
_MAY_WRITE = (Remedy.WRITES, Remedy.HANDS_OUT, Remedy.SHARES)


class DryRecorder(PortableRecorder):
    def __init__(self, oracle: Oracle, hands_over: bool) -> None:
        """With `hands_over`, results take the memory of dying inputs, as in the real run."""
        self.contents = Contents()
        plans: Any = DryPlans(oracle.plans, self.contents, aside)
        super().__init__(oracle._replace(plans=plans))
        self.flusher.reusable.can_hand_over |= hands_over
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def make_mode(self, options: Options | None, listeners: Sequence[Listener]) -> "DryMode":
        return DryMode(self, options, listeners)

    def handle(self, mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a subclass then calls ops on the tensors that it wraps
        if func is torch.ops.aten.set_.source_Tensor:
            self._check_replacement(*args)
        result = super().handle(mode, func, types, args, kwargs)
        traits = self._known[func][0]
        if traits.kind is Kind.FREE and not traits.written and is_followed(result):
            if "empty" in traits.name and not mode.is_paused:
                self.contents.note_blank(storage_of(result))
            elif re.search("empty|lift_fresh", traits.name) and storage_of(result).resizable():
                self.contents.made.add(storage_of(result))
        return result

    def at_barrier(
        self, is_paused: bool, remedy: Remedy, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if what := _REFUSED.get(getattr(original, "__qualname__", "")):
            raise refusal(what)
        if remedy is Remedy.REPLACES:
            self._check_replacement(*args)
            return original(*args)

        def shown(arg: Any) -> Any:
            return self.contents.shown(arg, remedy in _MAY_WRITE) if is_followed(arg) else arg

        if original.__name__ == "numpy" and is_followed(args[0]):
            self.exposed.add(storage_of(args[0]), Exposure.SHARED)  # PyTorch marks only the copy
        with aside():
            if tensors_in([*args, *kwargs.values()]):
                args, kwargs = pytree.tree_map(shown, (args, kwargs))
            elif remedy is Remedy.PAUSES or (original.__name__ in _UNSEEN and not is_paused):
                self.contents.fill_all()
        reads = remedy is Remedy.READS or remedy in _MAY_WRITE
        with _under(self.make_mode(None, [])) if reads else contextlib.nullcontext():
            result = original(*args, **kwargs)
        if original.__name__ == "__deepcopy__" and is_followed(result):
            self.contents.made.add(storage_of(result))  # it was allocated out of sight
        return result

    def restore_generators(self) -> None:
        for generator, state in self._generators.values():
            generator.set_state(state)

    def _check_replacement(self, tensor: Tensor, data: Tensor) -> None:
        if self._is_older(tensor) and not self._is_older(data):
            raise refusal("replacing the data of an older tensor, as `Module.to` does")

    def _is_older(self, tensor: Tensor) -> bool:
        if not is_followed(tensor):
            return False
        storage = storage_of(tensor)
        return has_memory(storage) and storage not in self.contents.made

    def _value_of(self, tensor: Tensor) -> Tensor:
        return self.contents.shown(tensor)

    def _other_thread(self) -> None:
        """They see none of this, and the native recorder would not mind them."""

    def _record(self, mode: Any, call: Any) -> Any:
        return super()._record(mode, call) if mode.records else "fusion is off"

    def _execute(self, mode: Any, traits: Traits, func: Any, args: Any, kwargs: Any) -> Any:
        if traits.name == "set_" or traits.kind is Kind.FREE:
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise refusal("what other processes take part in")
        if dispatcher.modes_beneath():
            raise refusal("ops that are being traced")
        if traits.kind is Kind.OPAQUE:
            self.contents.fill_all()
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self._save_generator(pytree.tree_leaves((args, kwargs)))
        # Another library's op may read any tensor, and do anything.
        now = mode.is_paused or traits.kind is Kind.OPAQUE
        result = skip(self.contents, traits, func, args, kwargs, now)
        # C++ reads what it has fetched from a device, and lengths, past any barrier.
        fetches = not all(tensor.is_cpu for tensor in tensors_in(args))
        for tensor in filter(is_followed, tensors_in(result)):
            is_read = tensor.is_cpu and (fetches or limits.is_bookkeeping(Viewer(tensor).layout))
            if mode.is_paused or is_read:
                self.contents.fill(storage_of(tensor))
        return result

    def _save_generator(self, leaves: list[Any]) -> None:
        generators: list[Any] = [torch.default_generator, *torch.cuda.default_generators]
        generators += [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        for generator in generators:
            if generator._cdata not in self._generators:
                with aside():
                    self._generators[generator._cdata] = generator, generator.get_state()


class DryMode(RecordingMode):
    """Without options it records nothing, and still no op may run."""

    def __init__(
        self, recorder: DryRecorder, options: Options | None, listeners: Sequence[Listener]
    ) -> None:
        # Neither option changes a kernel, and each would keep it from being compiled now.
        plain = (options or Options())._replace(verify=False, background=False)
        super().__init__(recorder, plain, listeners if options else ())
        self.recorder, self.records = recorder, options is not None
        # Only a barrier asks for no listener. Its C++ touches each result at once.
        self.is_paused = not listeners

    def at_barrier(self, remedy: Remedy, original: Any) -> tuple[Any, Callable[..., Any]]:
        return self.recorder, partial(self.recorder.at_barrier, self.is_paused, remedy, original)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Ops really run here."""
    with _under(None), dispatcher.without_torch_function(), dispatcher.bare():
        yield


@contextlib.contextmanager
def _under(mode: DryMode | None) -> Iterator[None]:
    before = dispatcher.swap_mode(mode)
    try:
        yield
    finally:
        dispatcher.swap_mode(before)
