"""Whether a plan's results are eager's, as far as is promised.

The promise is for each op, and a chain may blow a last bit up: by cancelling, or by comparing. So
results that are not close are held against runs in PyTorch in which each inexact op errs as much as
it may. An element is wrong if it is further off than those runs get.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.compiler import is_exact
from ruda_fusion.engine import reference
from ruda_fusion.engine.executor import PlanRunner
from ruda_fusion.engine.memory import copy_of, flat_tensor, tensor_on
from ruda_fusion.modes.verify.parts import Case
from ruda_fusion.planning.rematerialize import with_operands_alive
from ruda_fusion.trace.plan import Plan
from ruda_fusion.trace.trace import Entry, SlotState, Trace

# The default tolerances of `torch.testing.assert_close`: relative, and absolute.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}
# The relative error of TF32 in a GPU's libraries, and of the short cuts of `numerics="fast"`.
COARSE = 2**-10
# A near tie has even odds of flipping in each trial. A large tensor has many, so trials go on
# until this many in a row have explained nothing.
IDLE_TRIALS = 24
MAX_TRIALS = 100
# An element is wrong if it is this many times as far off as any trial got.
SLACK = 2


class Difference(NamedTuple):
    """A wrong result: the ops that lead to it, the step that made it, and how it is wrong."""

    # Its last entry is the last to write the wrong result.
    case: Case
    step: str
    detail: str


class Unchecked(Exception):
    """One side could not be run."""


@contextlib.contextmanager
def if_it_can_run() -> Iterator[None]:
    """Warn if a check cannot be made. The real run needs less memory, and has its own errors."""
    try:
        yield
    except (Unchecked, torch.OutOfMemoryError) as why:
        cause = re.split(r"\n|\. ", str(why))[0]
        warnings.warn(f"ruda_fusion could not verify some kernels: {cause}", stacklevel=1)


@contextlib.contextmanager
def _as_unchecked() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unchecked(error) from None


def first_difference(plan: Plan, case: Case) -> Difference | None:
    """Run a plan on copies of the case's inputs, and find its first result that is not eager's."""
    template = plan.template
    case = case._replace(trace=with_operands_alive(case.trace, template.rematerialized))
    fused = case.scratch({buffer for step in template.steps for buffer in step.written})
    with _as_unchecked():
        if not PlanRunner(plan, case.trace).run(fused):
            raise torch.OutOfMemoryError("too little memory for the fused plan")
    if not (found := difference_from_pytorch(case, fused, template.rematerialized)):
        return None
    position, detail = found
    names = (step.code.name for step in template.kernel_steps if position in step.source_ops)
    step = next((f"kernel {name}" for name in names), "a library call")
    return Difference(case.leading_to(position), step, detail)


def difference_from_pytorch(
    case: Case, fused: list[Any], rematerialized: frozenset[int] = frozenset()
) -> tuple[int, str] | None:
    """The first entry whose result is wrong in these storages, and how."""
    eager = case.scratch()
    with _as_unchecked():
        reference.run_trace(case.trace, eager)

    for position, output in _results(case.trace, rematerialized):
        entry = case.trace.entries[position]
        slot, dtype = entry.slots[output], entry.op.layouts[output].dtype
        count = eager[slot].nbytes() // dtype.itemsize
        got, want = (flat_tensor(side[slot], dtype)[:count] for side in (fused, eager))
        differs = (got != want) & ~(got.isnan() & want.isnan())
        if not differs.any():
            continue
        if len(wrong := _Trials(case.leading_to(position)).unexplained(output, got, want, differs)):
            at = int(wrong[0])
            values = f"element {at} in memory is {got[at].item()}, not {want[at].item()}"
            return position, f"{len(wrong)} of {count} elements are wrong; {values}."
    return None


def _results(trace: Trace, rematerialized: frozenset[int]) -> list[tuple[int, int]]:
    """For each slot that the plan leaves written: its last writer, and which output of that."""
    last = {
        entry.slots[at]: (position, at)
        for position, entry in enumerate(trace.entries)
        for at in entry.op.outputs
        if position not in rematerialized and entry.op.layouts[at].span
    }
    return sorted(found for slot, found in last.items() if trace.states[slot] & SlotState.ALIVE)


class _Trials:
    """Runs in PyTorch in which the inexact ops are nudged."""

    def __init__(self, case: Case) -> None:
        self._case, self._signature = case, case.trace.signature
        self._fast = self._signature.options.numerics == "fast"
        self._inexact = [self._fast or not is_exact(entry) for entry in case.trace.entries]
        self._random = torch.Generator(self._signature.device)
        self._sides: dict[int, tuple[Tensor, Tensor]] = {}

    def unexplained(self, output: int, got: Tensor, want: Tensor, differs: Tensor) -> Tensor:
        """The positions of the wrong elements, in an output of the last entry."""
        if any(self._inexact) and got.dtype in TOLERANCES:
            differs = differs & ~torch.isclose(got, want, *TOLERANCES[got.dtype])
        wrong, slot = differs.nonzero()[:, 0], self._case.trace.entries[-1].slots[output]
        idle = 0
        for storages in self._runs() if any(self._inexact) and len(wrong) else ():
            if storages is None:
                return wrong[:0]
            nudged = flat_tensor(storages[slot], want.dtype)[wrong]
            reach, error = (_distance(side, want[wrong]) for side in (nudged, got[wrong]))
            before, wrong = len(wrong), wrong[error > SLACK * reach]
            idle = idle + 1 if len(wrong) == before else 0
            if not len(wrong) or idle == IDLE_TRIALS:
                break
        return wrong

    def _runs(self) -> Iterator[list[Any] | None]:
        """The storages after each trial, or None once a nudge changes an index.

        That index might be out of range, and then anything may follow.
        """
        indices: dict[tuple[int, int], Tensor] = {}
        for push in (0, 1, -1, *[None] * (MAX_TRIALS - 2)):
            storages = self._case.scratch()
            for position, entry in enumerate(self._case.trace.entries):
                for at, layout in enumerate(() if entry.op.elementwise else entry.op.operands):
                    if layout.dtype in (torch.int32, torch.int64):
                        index = tensor_on(storages[entry.slots[at]], layout, entry.offsets[at])
                        if not index.equal(indices.setdefault((position, at), index.clone())):
                            yield None
                self._run(entry, storages, push if self._inexact[position] else 0)
                if entry.op.name in ("eq", "ne") and entry.op.results:
                    self._flip_crossings(position, entry, storages)
            yield storages

    def _run(self, entry: Entry, storages: list[Any], push: int | None) -> None:
        op, given = entry.op, storages if push == 0 else self._nudged_operands(entry, storages)
        reference.run_entry(entry, given)
        for at in op.outputs:
            storages[entry.slots[at]] = given[entry.slots[at]]
            if push != 0 and op.layouts[at].span:
                offset = entry.offsets[at] if at in op.written else 0
                relative, absolute = TOLERANCES.get(op.layouts[at].dtype, (0, 0))
                result = tensor_on(given[entry.slots[at]], op.layouts[at], offset)
                self._nudge(result, max(relative, COARSE if self._fast else 0), absolute, push)

    def _flip_crossings(self, position: int, entry: Entry, storages: list[Any]) -> None:
        """Flip an equality whose operands have changed sides, since no nudge hits it exactly."""

        def holds(relation: Any) -> Tensor:
            func, own = (
                getattr(relation, entry.op.signature.func.__name__.split(".")[1]),
                list(storages),
            )
            op, own[entry.slots[-1]] = (
                replace(entry.op, signature=replace(entry.op.signature, func=func)),
                None,
            )
            reference.run_entry(entry._replace(op=op), own)
            return flat_tensor(own[entry.slots[-1]], torch.bool)

        above, below = holds(torch.ops.aten.gt), holds(torch.ops.aten.lt)
        was_above, was_below = self._sides.setdefault(position, (above, below))
        crossed = (above & was_below) | (below & was_above)
        flat_tensor(storages[entry.slots[-1]], torch.bool).logical_xor_(crossed)

    def _nudged_operands(self, entry: Entry, storages: list[Any]) -> list[Any]:
        """The storages, with a reduction's operands nudged. A sum errs as if its terms did."""
        op, given = entry.op, list(storages)
        written = [entry.slots[at] for at in op.written]
        for slot, layout in zip(entry.slots, () if op.elementwise else op.operands, strict=False):
            wide = layout.dtype in TOLERANCES and layout.dtype.itemsize > 2
            if slot not in written and layout.span and (wide or op.library):
                relative = TOLERANCES.get(layout.dtype, (0, 0))[0]
                if op.library and self._signature.device.type != "cpu":
                    relative = max(relative, COARSE)
                given[slot] = copy_of(storages[slot])
                self._nudge(flat_tensor(given[slot], layout.dtype), relative, 0, None)
        return given

    def _nudge(self, x: Tensor, relative: float, absolute: Any, push: int | None) -> None:
        """Move `x` away from zero, towards it, or at random.

        It never crosses: a root may follow.
        """
        if x.dtype not in TOLERANCES:
            return
        if x.is_complex():
            # Each part may err in proportion to the whole number.
            absolute = (absolute + relative * x.abs().nan_to_num(0, 0))[..., None]
            x, relative = torch.view_as_real(x), 0
        size = x.abs().to(torch.promote_types(x.dtype, torch.float32))
        signs: Any = push or torch.empty_like(size).bernoulli_(generator=self._random) * 2 - 1
        x.copy_((size * (1 + signs * relative) + signs * absolute).clamp(min=0).copysign(x))


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Infinite between a NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    wide = torch.promote_types(a.dtype, torch.float64)
    apart = (a.to(wide) - b.to(wide)).abs().nan_to_num(torch.inf, torch.inf)
    return apart.clamp(min=torch.finfo(torch.float64).tiny).masked_fill(same, 0)
