"""Take the calls that the engine offers, and hand each to the site of its module or function.

`engine/cpp/calls.h` offers the calls, and runs those that are neither recorded nor replayed.
"""

import functools
import weakref
from types import MethodType
from typing import Any

from torch import nn

from ruda_fusion.caching.lru import Lru
from ruda_fusion.context import engine
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.modes import dry_run, tiering
from ruda_fusion.replay import internals, temporaries, updates
from ruda_fusion.replay.automatic import AutomaticSite, Call, Decision, RehearsedSite
from ruda_fusion.replay.base import callee_of

# A module or a function has a site for each of its methods and each set of options, up to this.
MAX_SITES = 16

# By the id of each living owner: its sites, by their method's id, options and class.
_sites: dict[int, Lru[tuple[int, int, type], AutomaticSite]] = {}
_owners: dict[int, weakref.ref[Any]] = {}


def _site_of(call: Call) -> AutomaticSite | None:
    """The call's site. There is none if nothing would tell when its owner dies."""
    target = call.target
    owner, method = (
        (target.__self__, target.__func__) if type(target) is MethodType else (target, None)
    )
    if (sites := _sites.get(id(owner))) is None:
        if not type(owner).__weakrefoffset__:
            return None
        _owners[id(owner)] = weakref.ref(owner, functools.partial(_forget, id(owner)))
        sites = _sites[id(owner)] = Lru(MAX_SITES)
    run = dry_run.current()
    kind = RehearsedSite if run and run.rehearses_replays else AutomaticSite
    key = id(method), call.options, kind
    if (site := sites.get(key)) is None and (options := engine.options_of(call.options)):
        is_module = issubclass(type(owner), nn.Module)
        is_forward = is_module and getattr(method, "__name__", "forward") == "forward"
        family = id(type(owner) if is_module else owner)
        site = sites[key] = kind(options, family, is_forward, callee_of(target, options))
    return site


def _forget(address: int, _: Any) -> None:
    binary.module.forget_rest(address)
    del _owners[address]
    for site in _sites.pop(address).values():
        site.note_death()


def decide(*offered: Any) -> Decision:
    call = Call(*offered)
    if not call.is_held_back:
        tiering.note_call()
    site = _site_of(call)
    return site.decide(call) if site else Decision(function=call.function)


class _ModuleHook:
    """The default for the attribute in which `Module.compile()` leaves its compiled call.

    The engine puts its own C function in the slot of `__get__`. The method is left for
    torch.compile and the watcher, which read it, and for which the attribute is always None.
    """

    def __get__(self, module: Any, owner: Any = None) -> None:
        return None


def install(module: Any) -> None:
    """Have every call of a module or of an optimizer offered, if a context may replay it."""
    module.hook_calls(decide, _ModuleHook, internals.MODULE_CALL.__code__)
    setattr(nn.Module, internals.COMPILED_CALL, _ModuleHook())
    updates.install()
    temporaries.install()


for _function in (decide, _forget):
    dispatcher.hide_from_torch_compile(_function)
