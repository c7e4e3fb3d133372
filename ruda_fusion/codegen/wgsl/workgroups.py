"""What the writers of all kernels share. Their code runs in a function of `group` and `lane`.

A lane may take several points, one in each *turn*. The turns are unrolled, with all of their loads
before any store, so that the loads are in flight together.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ruda_fusion.codegen.wgsl.values import IS_LIVE, Names, Statements
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import is_negligible
from ruda_fusion.symbolic import Int, floordiv, power_below

# The lanes of a workgroup. Every adapter has this many.
LANES = 256
# Some drivers silently end a lane's loops after 65,535 iterations in all.
MAX_ITERATIONS = 60_000
# The turns that are unrolled, and the nodes that they may have in all.
MAX_TURNS, MAX_UNROLLED_NODES = 8, 1200


class TooLarge(RuntimeError):
    """A kernel is beyond a limit of WebGPU."""


class Abilities(NamedTuple):
    """What an adapter has beyond WebGPU's core."""

    has_subgroups: bool = False
    # The helpers whose forms in `shortcuts.wgsl` it computes rightly.
    shortcuts: frozenset[str] = frozenset()


class Writer(Protocol):
    """Maps one kernel onto workgroups."""

    # The loads that the code will make.
    loads: Sequence[Node]

    def write(self, code: Statements) -> Int:
        """Returns the number of workgroups."""


def groups_for(count: Int, per_group: int) -> Int:
    return floordiv(count + per_group - 1, per_group)


def busy_lanes(target: Target) -> int:
    """The lanes that keep the machine busy. Each multiprocessor runs several workgroups at once."""
    return 4 * target.parallel_tiles * LANES


def most_turns(kernel: Kernel, target: Target) -> int:
    """The turns that are worth their time to compile."""
    if is_negligible(kernel.axes, target):
        return 1
    return min(MAX_TURNS, power_below(max(1, MAX_UNROLLED_NODES // len(kernel.nodes))))


def hoist(code: Statements, kernel: Kernel, varying: Sequence[object]) -> None:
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
