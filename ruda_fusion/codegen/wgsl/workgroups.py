"""What the writers of all kernels share. Their code runs in a function of `group` and `lane`.

A tile is one workgroup, as `passes/tiles/workgroups.py` has chosen it. A lane takes one point in
each of its turns. Those are unrolled, with all loads before any store, so that the loads overlap.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import WORKGROUP
from ruda_fusion.symbolic import Int, Var, floordiv

# The lanes of a workgroup. Every adapter has this many.
LANES = WORKGROUP
# Some drivers silently end a lane's loops after 65,535 iterations in all.
MAX_ITERATIONS = 60_000


def hidden_iterations(kernel: Kernel) -> int:
    """The most iterations that the loops of long divisions make for one element."""
    divisions = (node for node in kernel.nodes if node.op in ("quot", "rem"))
    return sum(32 if own.dtype.is_float else 64 * (own.dtype is INT64) for own in divisions)


class TooLarge(RuntimeError):
    """A kernel is beyond a limit of WebGPU."""


class Abilities(NamedTuple):
    """How an adapter differs from a GPU with only WebGPU's core."""

    has_subgroups: bool = False
    # The helpers whose forms in `shortcuts.wgsl` it computes rightly.
    shortcuts: frozenset[str] = frozenset()
    # Whether it runs on the CPU, which few workgroups keep busy.
    is_software: bool = False


class Writer(Protocol):
    """Maps one kernel onto workgroups."""

    # The loads that the code will make.
    loads: list[Node]

    def write(self, code: Statements) -> Int:
        """Returns the number of workgroups."""


def groups_for(count: Int, per_group: int) -> Int:
    return floordiv(count + per_group - 1, per_group)


def hoist(code: Statements, kernel: Kernel, varying: Sequence[Var]) -> None:
    """Compute all that is known by now, and does not depend on these axes."""
    for node in kernel.nodes:
        is_ready = node.op != "reduce" and all(source in code.names for source in node.inputs)
        if is_ready and node.axes.isdisjoint(varying):
            code.value(node)


def store_turns(code: Statements, turns: Sequence[Names], stages: Sequence[Stage]) -> None:
    """Compute the stages for every turn, and then store them for each that is live."""
    for turn in turns:
        with code.scope(turn):
            code.compute(stages)
    for turn in turns:
        with code.scope(turn), code.block(f"if ({code.names[IS_LIVE]})"):
            code.store(stages)
