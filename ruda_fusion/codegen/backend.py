"""What a backend provides, and the bookkeeping that all of them share."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Int, linear
from ruda_fusion.trace.plan import Code

# A smaller size stays a constant, since it may let a loop be unrolled or a stride be a shuffle.
MIN_VARIED_SIZE = 64


@dataclass
class KernelArguments:
    """A kernel's parameters, named in the order of first use so that like kernels read alike."""

    backing_buffer: Callable[[Value], Value]
    buffers: dict[tuple[Value, DType], str] = field(default_factory=dict)
    numbers: dict[Int, str] = field(default_factory=dict)
    scalars: dict[Node, str] = field(default_factory=dict)
    # The constants that `size` has been asked for, and the positions among them of those that are
    # to be parameters. With None the text is only for `sharing.py` to compare, and has no sizes.
    sizes: list[int] = field(default_factory=list)
    varied: Collection[int] | None = ()

    def buffer(self, value: Value, dtype: DType) -> str:
        return self.buffers.setdefault(
            (self.backing_buffer(value), dtype), f"buf{len(self.buffers)}"
        )

    def number(self, size: Int) -> str:
        return str(size) if isinstance(size, int) else self.variable(size)

    def size(self, size: Int, least: int = MIN_VARIED_SIZE) -> str:
        """Like `number`, for a size that gains little from being a constant, from `least` on."""
        if isinstance(size, int) and size >= least:
            self.sizes.append(size)
            if self.varied is None:
                return "size"
            if len(self.sizes) - 1 in self.varied:
                return self.variable(size)
        return self.number(size)

    def variable(self, size: Int) -> str:
        """The name of a parameter, even for a constant, so that the same code serves others."""
        return self.numbers.setdefault(size, f"n{len(self.numbers)}")

    def scalar(self, node: Node) -> str:
        return self.scalars.setdefault(node, f"c{len(self.scalars)}")

    def polynomial(self, index: Int, name: Callable[[Any], str]) -> str:
        """An index as source text, given the names of the atoms that vary."""
        parts, offset = linear(index)
        terms = []
        for monomial, stride in parts.items():
            factors = [] if stride == 1 else [self.number(stride)]
            terms.append(" * ".join(factors + [name(atom) for atom in monomial]))
        if offset != 0 or not terms:
            terms.append(self.number(offset))
        return " + ".join(terms).replace("+ -", "- ")


@dataclass(frozen=True)
class Source:
    """A kernel's source text, with all that is needed to compile and launch it."""

    name: str
    text: str
    arguments: KernelArguments
    # How many programs to launch.
    grid: Int = 1
    # Whatever else the backend needs to compile the text, as JSON data.
    options: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored source has only what compiling needs. Its plan has all the rest."""
        # Pickle writes the text of a layer's kernel once if all layers have the same object.
        return Source, (self.name, sys.intern(self.text), None, 1, self.options)


class Obstacle(NamedTuple):
    """Why a backend does not work, and what the user can do about it."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class Backend(Protocol):
    """A code generator for one type of device."""

    device_type: str
    # With no backend named, an op on fewer bytes gains too little to begin a chain.
    min_op_bytes: int
    target: Target

    def unavailable(self, device: torch.device | None = None) -> Obstacle | None:
        """Why it cannot run on this device, or with none given on any of this machine's."""

    def for_device(self, device: torch.device) -> "Backend":
        """The form of it that serves this device, where not all devices of its type are alike."""
        return self

    def fingerprint(self, device: torch.device) -> str | None:
        """All that its plans depend on, besides its target. With None, none is kept on disk."""

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        """Whether the kernels beat eager, which writes these bytes, to new memory or not."""

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source: ...

    def expect(self, kernels: int, device: torch.device) -> None:
        """Get ready to compile about this many kernels."""
        return None

    def compile_ahead(self, sources: Sequence[Source], device: torch.device) -> None:
        """Begin what `build` will need for these sources, if that can go on beside the caller."""
        return None

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        """The kernels, ready to run, and how many of them no cache held."""
