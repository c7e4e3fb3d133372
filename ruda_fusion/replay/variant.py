"""A recording that has repeated, with the guards under which it stands for the function."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.budget import Account
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.guards.reach import Binding
from ruda_fusion.replay.guards.watch import Watch, followed
from ruda_fusion.replay.recording.arguments import CallArguments
from ruda_fusion.replay.recording.call_recorder import Recording
from ruda_fusion.replay.recording.graph import Uncapturable


def watch_over(earlier: Sequence[Recording]) -> Watch:
    """Taken before a call, it tells afterwards whether the call has changed its own state."""
    holders = [tensor for recording in earlier for tensor in recording.holders.values()]
    roots = [root for recording in earlier for root in recording.roots.values()]
    return Watch(roots, _holding_state(earlier[-1]) if earlier else (), holders)


def _holding_state(recording: Recording) -> list[Binding]:
    """Other variables may well change with each call: they count calls, or collect results."""
    return [
        variable
        for variable, watch in recording.variables
        if any(id(tensor) in recording.holders for tensor in watch.tensors)
    ]


class StateGuards:
    """Whether the state is still as a recording found it."""

    def __init__(self, recording: Recording, earlier: Recording) -> None:
        # A view that only one of the two calls made is no part of the state.
        holders = [t for key, t in recording.holders.items() if earlier.holders.get(key) is t]
        steady = [variable for variable, watch in earlier.variables if watch.holds()]
        variables = {variable.name: variable for variable in (*steady, *_holding_state(recording))}
        roots = [*recording.roots.values(), internals.GLOBAL_HOOKS]
        self._state = list(recording.state.values())
        state = followed(self._state)
        self.watch = Watch(roots, [*variables.values(), *recording.hooks], holders, state)
        self._known = {*map(id, state), *(id(storage_of(t)) for t in self.watch.tensors)}
        updated = {id(recording.state[s]()) for s in recording.graph.updated & {*recording.state}}
        self.updated = [weakref.ref(t) for t in holders if id(storage_of(t)) in updated]

    def state(self) -> list[UntypedStorage] | None:
        """In the order of the recording's, or None if anything has changed."""
        # First, so that no other thread can free them once the watch has found them in place.
        state = followed(self._state)
        return state if self.watch.holds() else None

    def is_lost(self) -> bool:
        """Whether they can never hold again."""
        return any(storage() is None for storage in self._state)

    def check_apart(self, call: CallArguments) -> None:
        """A recording cannot tell by which of two ways the function reached a storage."""
        if not self._known.isdisjoint([id(window.storage) for window in call.windows]):
            raise Uncapturable("an argument shares memory with the function's own state")


@dataclass(eq=False)
class Variant:
    """One way in which a function runs: its guards, and the compiled graph that they protect."""

    key: Hashable
    recording: Recording
    guards: StateGuards
    replayer: Replayer
    account: Account

    def verify(self, call: CallArguments, state: list[UntypedStorage]) -> None:
        self.guards.check_apart(call)
        self.replayer.verify(call, [*state, *self.recording.constants.values()])

    def replay(self, call: CallArguments, state: list[UntypedStorage]) -> Any:
        self.guards.check_apart(call)
        result, gradients = self.replayer(call, [*state, *self.recording.constants.values()])
        if self.guards.updated:
            torch.autograd.graph.increment_version(followed(self.guards.updated))
        for position, gradient in gradients.items():
            call.leaf(position).grad = gradient
        return result
