"""Run one call under the tracer, and decide for each frame whether and how it is followed."""

import contextlib
import types
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from ruda_fusion import context, decorate
from ruda_fusion.engine import barriers, binary
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.engine.cpython.bytecode import arguments_of_wrapper, first_argument
from ruda_fusion.replay import internals, updates
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.guards.program import Load
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.recording.observer import TO_KERNELS
from ruda_fusion.replay.recording.refusal import Refusal
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.watching.calls import Calls
from ruda_fusion.replay.watching.listener import Listener
from ruda_fusion.replay.watching.special import RULES
from ruda_fusion.replay.watching.state import Older, OlderState

# The modules that intercept the program, and are no part of it.
_MUTED_MODULES = (
    "ruda_fusion.engine.",
    "ruda_fusion.modes.dry_run.",
    "ruda_fusion.replay.recording.",
    # These stand where other devices have C++.
    *(f"ruda_fusion.tensors.{name}" for name in ("autocast", "composites", "guard", "kernels")),
)
# These functions change nothing that the program can see, and the recording has all that they do.
_MUTED = (
    *(context.fuse, context.sync, context.Context.__enter__, context.is_in_a_recorded_call),
    *(decorate.replayable, updates.what_to_call),
    # A tensor's hash is its address, which only says which tensor it is.
    Tensor.__hash__,
    *internals.OPERATOR_LOOKUPS,
)
_MUTED_CODE = {id(function.__code__) for function in _MUTED}
_PASSING_ON, _TO_KERNELS = {*map(id, barriers.PASSING_ON)}, {*map(id, TO_KERNELS)}


class Watcher:
    """Watches one call. If that cannot be replayed, `refusal` is told why."""

    def __init__(self, slots: SlotTable, refusal: Refusal) -> None:
        self._tracer, self._refusal = binary.module.Tracer(), refusal
        self.state = OlderState(self._tracer, slots)
        self.calls = Calls(self.state, RULES)
        self._stack: list[Listener] = []
        # The ids of the code objects of the functions that the call has made, or has been seen to
        # run.
        self._known: set[int] = {id(_call.__code__)}
        self._while_watching = contextlib.ExitStack()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = torch_state.snapshot()
        try:
            marked = self._learn_roots(function, args, kwargs)
        except Uncapturable as reason:
            self._refusal.note(str(reason))
        if self._refusal.reason:
            return function(*args, **kwargs)
        # In Python 3.12, code that a profiler has silenced reports again once it has run unwatched.
        _call(int, (), {})
        # Hooks and custom functions are seen only if autograd runs them on this thread.
        with self._while_watching, torch.autograd.set_multithreading_enabled(False):
            # A collection would run the finalizers of objects that are nothing to this call.
            self._while_watching.enter_context(collector_pause)
            result = self._tracer.run(self, _call, (function, *marked), {})
        if not self._tracer.was_whole:
            self._refusal.note("another tracer is in the place of ours")
        if (after := torch_state.snapshot()) != before:
            self._refusal.note(
                f"it leaves PyTorch's {torch_state.difference(before, after)} changed"
            )
        return result

    def restore_numbers(self, result: Any) -> None:
        """Leave no marked number in the call's result, or in the state that it has written."""
        written = self.calls.containers.written + self.calls.attributes.written
        self.state.marks.restore([result, *(own.value for own in written)], self.state.is_new)

    def close(self) -> None:
        """Let go of the program's objects now, and not when the collector finds our cycles."""
        self._stack.clear()
        vars(self.calls).clear()

    def _learn_roots(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        """Returns the arguments, with their symbolic numbers marked.

        Their guards come first, since they are the likeliest to differ.
        """
        state, marked = self.state, []
        for position, root, name in ((1, args, "args"), (2, kwargs, "kwargs")):
            state.learn(root, Load.ROOT, 0, position, name)
            marked.append(self.calls.containers.read_arguments(root))
        state.learn(function, Load.ROOT, 0, 0, "self")
        for position in range(len(torch_state.function_modes())):
            state.ask(torch_state.function_mode_getter(position), "the default device")
        return marked

    # The tracer calls these.

    def enter(self, frame: types.FrameType) -> Listener | bool:
        """The frame's listener.

        True passes over the frame, and False over all that it calls too.
        """
        code, state, stack = frame.f_code, self.state, self._stack
        if self._refusal.reason:
            self.refuse(self._refusal.reason)
        if stack and stack[-1].outcome.is_opaque:
            return False
        kernels = stack[-1].outcome.kernels if stack else None
        if id(code) in (_PASSING_ON | _TO_KERNELS if kernels else _PASSING_ON):
            return True
        module = str(frame.f_globals.get("__name__"))
        if id(code) in _MUTED_CODE or module.startswith(_MUTED_MODULES):
            return False
        if (module, code.co_name) == internals.MODULE_TAGGING:
            return False
        if kernels and id(code) in kernels:
            for argument in arguments_of_wrapper(frame):
                if type(argument) is list:  # the dispatcher has made it
                    state.note_new(argument)
        elif kernels is not None and code.co_name != "__torch_function__":
            return module.startswith("torch.")
        own = first_argument(frame)
        if waiting := state.functions.pop(id(code), None):
            self._known.add(id(code))
            for function in waiting:
                self._guard_function(function)
        elif id(code) not in self._known:
            # A callback for an object that has died comes by itself in a replay, if at all.
            if _is_dead_reference(own):
                return False
            self.refuse(f"C code calls {code.co_name}")
        if code.co_name == "__del__" and not state.is_new(own):  # a replay would run it twice
            self.refuse("it drops an older object that has a __del__")
        self._refusal.note_frame(frame)
        is_handed_over = code.co_name == "__torch_function__" and state.shadows.hand_over()
        state.shadows.abandon()  # a shadow run would run this code a second time
        if stack and id(own) not in state.objects and self._is_being_made(own, code):
            state.note_new(own)
        listener = Listener(frame, self.calls, stack, self._known)
        listener.is_handed_on |= is_handed_over
        return listener

    def refuse(self, reason: str) -> NoReturn:
        raise Uncapturable(reason)

    def fail(self, error: BaseException, frames: Any) -> None:
        """The watch has ended with this error. One from a signal handler is the program's."""
        self._while_watching.close()
        is_ours = isinstance(error, Exception)
        while frames:
            module = str(frames.tb_frame.f_globals.get("__name__"))
            is_ours &= module.startswith(("ruda_fusion.", "torch.")) or module in _HELPERS
            frames = frames.tb_next
        self._refusal.note(
            str(error) if type(error) is Uncapturable else f"watching it raised {error!r}"
        )
        if not is_ours:
            raise error

    def _is_being_made(self, value: Any, code: types.CodeType) -> bool:
        """Whether C code has just made this object: an instance, or a custom function's context."""
        if issubclass(type(value), internals.FUNCTION_BASE):
            return True
        return code.co_name == "__init__" and type(value) is self._stack[-1].outcome.constructs

    def _guard_function(self, function: Older) -> None:
        """A frame with this function's code is about to run."""
        state, containers = self.state, self.calls.containers
        for name in ("__code__", "__globals__", "__builtins__"):
            state.learn_attribute(function, name)
        for name in ("__defaults__", "__kwdefaults__", "__closure__"):
            containers.read_shallowly(state.learn_attribute(function, name))


# The modules of the standard library that the watcher itself calls.
_HELPERS = "dis", "weakref", "importlib.util", "importlib._bootstrap", "enum", "abc"


def _is_dead_reference(value: Any) -> bool:
    return type(value) in (weakref.ref, weakref.KeyedRef) and value() is None


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outermost frame, so that the call itself is an instruction like any other."""
    return function(*args, **kwargs)
