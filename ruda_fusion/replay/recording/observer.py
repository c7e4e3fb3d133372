"""Write down each op of a call as it runs in PyTorch, or the first reason not to replay it."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.context import is_in_a_recorded_call
from ruda_fusion.devices import device_for
from ruda_fusion.engine import barriers, binary, dispatcher
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.dispatcher import TensorKind, kind_of
from ruda_fusion.engine.kinds import OpKind, OpTraits, traits_of
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.modes import dry_run
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.tape import GradientTape
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.recording import formulas, torchscript
from ruda_fusion.replay.recording.graph import RecordedOp, RecordedRead, Uncapturable
from ruda_fusion.replay.recording.refusal import Refusal
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.shadow import Shadows
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.call import HostScalar
from ruda_fusion.trace.lines import Line, current_line
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.origins import current_origin

aten = torch.ops.aten
# Every replay brings a value that was read to the host, to compare it.
MAX_READ_BYTES = 2**16

# They take only the layout of their operand.
_LIKE = re.compile(r"\w+_like|new_\w+")
# For each op that returns a Python value: the tensor that holds that value.
_VALUES: dict[str, Callable[..., Tensor]] = {
    "_local_scalar_dense": lambda x: x,
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_empty(0),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
# The ops whose names begin like this may reach any part of their operand's storage.
_REACHING = "as_strided"
_HARMLESS = ("synchronize", "_cuda_synchronize", "_cuda_emptyCache", "is_pinned", "record_stream")


def is_recording(options: Options) -> bool:
    """Whether a call is being recorded. If so, a captured function with these options joins it."""
    return bool(dispatcher.count_modes()) and is_in_a_recorded_call(options)


class Observer(dispatcher.TracingMode):
    """The dispatch mode under which a call is recorded."""

    def __init__(
        self,
        slots: SlotTable,
        shadows: Shadows,
        refusal: Refusal,
        options: Options,
        tape: GradientTape | None = None,
    ) -> None:
        super().__init__()
        self._shadows, self._tape = shadows, tape
        # It goes on after the watcher has given up, since a first call that only imports a module
        # or fills a cache still shows which ops will repeat.
        self.is_whole = True
        self.ran_backward = False
        # If it is set, the ops that follow get this line, and not the one that is running.
        self.line: Line | None = None
        # The autograd nodes that a backward pass has used up.
        self.spent: set[Any] = set()
        self._slots, self._refusal, self._options = slots, refusal, options
        # Results that lie on another device than their op's first: attention's seed and offset.
        self._strays: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return binary.module.call_unreported(self._dispatch, func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._slots.is_reading_a_counter and func is aten._local_scalar_dense.default:
            with dispatcher.without_torch_function():
                return func(*args)
        traits = traits_of(func)
        if (gradient := formulas.as_in_eager(self, func, args)) is not None:
            return gradient
        if formulas.widens_a_linear_layer(func, args):
            self._refuse("the bias of a linear layer has a wider type than its input")
            with dispatcher.without_torch_function():
                return args[0].clone().add_(args[1])
        with dispatcher.without_torch_function():
            tensors = tensors_in([*args, *kwargs.values()])
            opaque = traits.kind is OpKind.OPAQUE or TensorKind.HIDDEN in map(kind_of, tensors)
            if traits.kind is OpKind.COMPOSITE and not opaque:
                return dispatcher.decompose(self, func, args, kwargs)
            device = opaque and _device_of_kernel(func, tensors)
        if device:
            return dispatcher.run_kernel(self, func, device, args, kwargs)
        with dispatcher.without_torch_function():
            self._attempt(self._before, func, traits, args, kwargs, tensors)
            try:
                with internals.as_without_a_mode(func, opaque):
                    result = func(*args, **kwargs)
            except Exception:
                self._refuse(f"it catches an error of {traits.name}")
                raise
            self._attempt(self._after, func, traits, args, kwargs, tensors, result)
            return result

    def at_barrier(self, action: Any, name: str, tensors: list[Tensor]) -> None:
        self._shadows.abandon()
        if action is barriers.READ:
            for tensor in tensors:
                self._attempt(self._read, tensor)
        elif action not in (barriers.HOOK_NEW_OPS, barriers.REPLACE_DATA) and name not in _HARMLESS:
            self._refuse(f"it calls {name}, which goes around the dispatcher")

    def at_script(self, args: Any, kwargs: Any) -> Callable[[], Any] | None:
        # TorchScript's fuser rounds otherwise than its ops do.
        if self.is_whole and self._options.numerics != "exact":
            return torchscript.op_by_op(args[0], args[1:], kwargs)
        return None

    def at_context(self, options: Options | None) -> None:
        if options is None or options.numerics != self._options.numerics:
            self._refuse("it has a region with other numerics, or one that must not be fused")
        elif not options.replay or options.verify > self._options.verify:
            self._refuse("it has a region that must not be replayed, or must be verified")

    def _refuse(self, reason: str) -> None:
        self.is_whole = False
        self._refusal.note(reason)

    def _attempt(self, note: Callable[..., None], *args: Any) -> None:
        """The function must run to its end whatever becomes of the recording."""
        if self.is_whole:
            try:
                note(*args)
            except Uncapturable as reason:
                self._refuse(str(reason))

    def _before(self, func: Any, traits: OpTraits, args: Any, kwargs: Any, tensors: Any) -> None:
        slots, name = self._slots, traits.name
        if traits.kind is OpKind.OPAQUE:
            raise Uncapturable(f"it calls {func}, which may do anything")
        if func is aten.lift_fresh.default:
            return
        for tensor in tensors:
            slots.meet(tensor)
        if self._tape:
            self._tape.expect(func, args)
        node, freed = internals.node_in_backward()
        self.ran_backward |= node is not None
        if freed:
            self.spent.add(node)
        if name.startswith(_REACHING) and not slots.is_new(args[0]):
            slots.inputs.fixed.add(storage_of(args[0]))
        if kwargs.get("pin_memory"):
            raise Uncapturable("it pins memory")
        if traits.touches_no_element or name in _HARMLESS or name.startswith("resize"):
            return
        if formulas.has_other_gradient(name, tensors):
            raise Uncapturable(f"the formula for the gradient of {name} depends on the data")
        if _shaped_by_data(func, traits, args):
            raise Uncapturable(f"the shape of the result of {name} depends on the data")
        if any(isinstance(arg, torch.Generator) for _, arg in arguments(args, kwargs)):
            raise Uncapturable("it draws from a generator of its own")
        if slots.has_blanks and not _LIKE.fullmatch(name):
            read = [arg for at, arg in arguments(args, kwargs) if at not in traits.written]
            if any(own.numel() and slots.is_blank(own) for own in tensors_in(read)):
                raise Uncapturable("it reads memory that no op has written")

    def _after(
        self, func: Any, traits: OpTraits, args: Any, kwargs: Any, tensors: Any, result: Any
    ) -> None:
        slots, name, position = self._slots, traits.name, None
        if func is aten.lift_fresh.default:
            position = self._lift(result)
        elif traits.touches_no_element:
            for tensor in tensors_in(result):
                if not is_plain(tensor):
                    raise Uncapturable("it makes a view that is conjugated or negated")
                if traits.kind is OpKind.ALLOCATES:
                    slots.allocated(tensor)
        elif name in _VALUES:
            with self:
                value = _VALUES[name](*args, **kwargs)
            self._read(value)
        elif result is not None and not isinstance(result, Tensor | tuple | list):
            if name not in _HARMLESS:
                raise Uncapturable(f"{name} returns a Python value")
        elif not name.startswith("resize") and name not in _HARMLESS:
            self._add(func, traits, args, kwargs, tensors, result)
            position = len(slots.steps) - 1
        tape = self._tape
        view = tape.note(func, args, kwargs, tensors, result, position) if tape else None
        self._shadows.note(func, tensors, result, position, view)

    def _add(
        self, func: Any, traits: OpTraits, args: Any, kwargs: Any, tensors: Any, result: Any
    ) -> None:
        slots = self._slots
        changed = tensors_in([arg for at, arg in arguments(args, kwargs) if at in traits.written])
        made = tensors_in(result)
        device = next((t.device for t in (*made, *changed, *tensors)), None)
        convert = functools.partial(self._convert, device, traits)

        def outcome(value: Any) -> Any:
            if isinstance(value, Tensor) and value.device != device:
                self._strays.add(storage_of(value))
            elif isinstance(value, Tensor):
                return slots.made(value)
            return None

        given = convert(args), tuple((name, convert(arg)) for name, arg in kwargs.items())
        returned = result if isinstance(result, tuple | list) else [result]
        in_place = {*map(id, made)} <= {*map(id, changed)}
        line = (self.line or current_origin()) if self._options.lines else None
        step = RecordedOp(func, *given, () if in_place else tuple(map(outcome, returned)), line)
        if step.is_random and any(storage_of(tensor) in self._strays for tensor in tensors):
            raise Uncapturable(f"{traits.name} keeps its seed on the host")
        slots.add(step, reads_elements=not _LIKE.fullmatch(traits.name))

    def _convert(self, device: Any, traits: OpTraits, arg: Any) -> Any:
        if isinstance(arg, (list, tuple)):
            return tuple([self._convert(device, traits, item) for item in arg])
        if not isinstance(arg, Tensor):
            return device if isinstance(arg, torch.device) else arg
        if arg.device != device:
            return self._cross(arg, device, traits)
        # A shadow run is about to find the symbolic numbers, also of the views that C++ has made.
        is_unknown = self._shadows.is_following and not self._slots.symbols.find(arg)
        return self._slots.real_ref(arg) if is_unknown else self._slots.ref(arg)

    def _cross(self, tensor: Tensor, device: Any, traits: OpTraits) -> Any:
        """An operand from another device is a value that was read, and so a constant."""
        if storage_of(tensor) in self._strays:
            return HostScalar(0, tensor.dtype)
        is_scalar = tensor.is_cpu and not tensor.dim() and "copy" not in traits.name
        if not is_scalar or _LIKE.fullmatch(traits.name):
            self._shadows.abandon()
        if _LIKE.fullmatch(traits.name):
            with dispatcher.BelowDispatch():
                return self._slots.constant(torch.zeros_like(tensor, device=device))
        self._read(tensor)
        tensor = dry_run.in_memory(tensor)
        with dispatcher.BelowDispatch():
            if is_scalar:
                return HostScalar(tensor.item(), tensor.dtype)
            return self._slots.constant(tensor.to(device))

    def _lift(self, tensor: Tensor) -> int | None:
        """`torch.tensor` and its like fill a tensor out of sight, and then show it here."""
        # No storage of a lazy device is resizable, and none is shared.
        is_lazy = device_for(tensor.device).is_lazy
        if not is_plain(tensor) or not (is_lazy or storage_of(tensor).resizable()):
            raise Uncapturable("it shares memory with numpy or a buffer")
        if not self._slots.is_known(tensor):
            with dispatcher.BelowDispatch():
                copy = tensor.clone()
            self._slots.from_constant(tensor, copy)
            return len(self._slots.steps) - 1
        return None

    def _read(self, tensor: Tensor) -> None:
        if (slots := self._slots).is_reading_a_counter:
            return
        with dispatcher.without_torch_function():
            slots.symbols.pin((ref := slots.ref(tensor)).numbers)
            ref = ref.with_numbers(hint)
            if not slots.slots[ref.slot].varies:
                return
            if tensor.numel() * tensor.itemsize > MAX_READ_BYTES:
                raise Uncapturable("it reads a large tensor in Python, or moves it between devices")
        line = current_origin() if self._options.lines else current_line()
        tensor = dry_run.in_memory(tensor)
        with dispatcher.BelowDispatch():
            read = RecordedRead(ref, internals.bytes_of(tensor), line)
        # `item()` passes a barrier, and then the dispatcher.
        if slots.steps[-1:] != [read]:
            slots.steps.append(read)


def _device_of_kernel(func: Any, tensors: list[Tensor]) -> str | None:
    """The type of device whose kernel a custom op calls, if that is Python, which is watched."""
    if not dispatcher.is_operator(func) or not internals.definition_of(func):
        return None
    devices = {tensor.device.type for tensor in tensors}
    return devices.pop() if len(devices) == 1 and all(map(is_plain, tensors)) else None


def _shaped_by_data(func: Any, traits: OpTraits, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return "dynamic_output_shape" in traits.tags or traits.name == "_pack_padded_sequence"


dispatcher.hide_from_torch_compile(Observer.__torch_dispatch__)
# The code that lies between a custom op's caller and its kernel.
TO_KERNELS = [
    own.__code__ for own in (Observer.__torch_dispatch__, Observer._dispatch, dispatcher.run_kernel)
]
