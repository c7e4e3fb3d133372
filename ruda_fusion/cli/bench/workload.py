"""Workloads: a function and the arguments of one call, built afresh from a seed."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch

import ruda_fusion
from ruda_fusion.cli.usage import UsageError

# A function and its arguments.
Built = tuple[Callable[..., Any], tuple[Any, ...]]
# Builds a function and its arguments on the named device.
Builder = Callable[[str], Built]


@dataclass(frozen=True)
class Workload:
    """A builder, and the device to build on."""

    build: Builder
    device: str

    def fresh(self) -> Built:
        """Build from a fixed seed, so that every first call starts from the same state."""
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        built = self.build(self.device)
        # Seed again, since a builder that caches its model draws fewer numbers the second time.
        torch.manual_seed(1)
        return built


def choose_device(name: str | None) -> str:
    """Return the named device and make it current. Without a name, return the best device."""
    if name is not None and name.startswith("wgpu"):
        try:
            return ruda_fusion.device(name).type
        except (ImportError, RuntimeError, ValueError) as error:
            raise UsageError(str(error)) from None
    usable = ["cpu"]
    if torch.cuda.is_available():
        usable += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        usable.append("mps")
    if name is None:
        return "cuda" if "cuda" in usable else "cpu"
    if name not in usable:
        raise UsageError(
            f"no device {name!r} here; use one of: {', '.join(usable)}, or a WebGPU adapter that "
            "`ruda-fusion doctor` lists"
        )
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return name


def leaves(value: Any) -> list[Any]:
    """Return everything inside nested lists, tuples, mappings and dataclasses, in order."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def one_line(error: BaseException) -> str:
    """Return an error's type and the first line of its message."""
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
