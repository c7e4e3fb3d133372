"""The ops that a draw splits into. The engine has the kernel of `next_key` (`cpp/draws.h`)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.trace.ops import OWN_NAMESPACE

# Each op gives the `count` elements of a tensor of that type, in the order of their addresses. Its
# layout depends on the number of `threads` that PyTorch's kernel has on this card.
_ARGUMENTS = "Tensor key, SymInt count, ScalarType dtype, int threads, float first, float second"


def _kept_by_dropout(x: Tensor, chance: float, generator: torch.Generator) -> Tensor:
    """Only this form of dropout takes a generator. It shares its kernel with the usual one."""
    return torch._fused_dropout(x, chance, generator)[1].bool()


# How eager makes each op's result of an empty tensor, the op's two numbers, and a generator.
EAGER_DRAWS: dict[str, Callable[..., Tensor]] = {
    "drawn_uniform": lambda x, low, high, source: x.uniform_(low, high, generator=source),
    "drawn_normal": lambda x, mean, spread, source: x.normal_(mean, spread, generator=source),
    "drawn_exponential": lambda x, rate, _, source: x.exponential_(rate, generator=source),
    "drawn_bernoulli": lambda x, chance, _, source: x.bernoulli_(chance, generator=source),
    "drawn_dropout_mask": lambda x, kept, _, source: _kept_by_dropout(x, kept, source),
}


def generator_at(key: Tensor) -> torch.Generator:
    """A generator in the state that the key has. It waits for the device."""
    seed, offset = key.tolist()[:2]
    generator = torch.Generator(key.device).manual_seed(seed % 2**64)
    generator.set_offset(offset % 2**64)
    return generator


def _run(name: str, key: Tensor, count: int, dtype: torch.dtype, _: int, *numbers: float) -> Tensor:
    empty = key.new_empty(count, dtype=dtype)
    return EAGER_DRAWS[name](empty, *numbers, generator_at(key))


def _run_trials(key: Tensor, chances: Tensor) -> Tensor:
    return torch.bernoulli(chances, generator=generator_at(key))


def _shape_only(name: str, key: Tensor, count: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return key.new_empty(count, dtype=torch.bool if name == "drawn_dropout_mask" else dtype)


def _blank_key(_: int, *, device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.int64, device=device)


_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define(
    "next_key(SymInt increment, *, Device device) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)
_library.impl("next_key", _blank_key, "Meta")
_library.define("drawn_trials(Tensor key, Tensor chances) -> Tensor")
_library.impl("drawn_trials", _run_trials, "CompositeExplicitAutograd")
for _name in EAGER_DRAWS:
    _library.define(f"{_name}({_ARGUMENTS}) -> Tensor")
    _library.impl(_name, functools.partial(_run, _name), "CompositeExplicitAutograd")
    _library.impl(_name, functools.partial(_shape_only, _name), "Meta")

ops: Any = getattr(torch.ops, OWN_NAMESPACE)
