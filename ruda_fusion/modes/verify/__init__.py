"""`verify=True`: before a plan runs, it runs on copies, and so do its ops in PyTorch."""

from collections.abc import Sequence
from dataclasses import replace

from torch import UntypedStorage

from ruda_fusion.compiler import compile_trace
from ruda_fusion.modes.verify.comparison import Difference, first_difference, if_it_can_run
from ruda_fusion.modes.verify.parts import Case
from ruda_fusion.modes.verify.script import write_script
from ruda_fusion.trace.plan import Plan, Template
from ruda_fusion.trace.trace import Trace

OPS_SHOWN = 12


def verified(template: Template) -> Template:
    """The template, with a hook that checks each of its runs. An earlier hook is still called."""

    def check(
        plan: Plan, trace: Trace, storages: Sequence[UntypedStorage | None]
    ) -> Template | None:
        # What an opaque op draws or writes cannot be had twice.
        if template.eager_reason is None and not any(entry.op.opaque for entry in trace.entries):
            _check(plan, Case.of(trace, storages))
        final = template.before_run(plan, trace, storages) if template.before_run else None
        return final and verified(final)

    return replace(template, before_run=check)


def _check(plan: Plan, case: Case) -> None:
    found = None
    with if_it_can_run():
        if found := first_difference(plan, case):
            found = _narrowed(found)
    if found:
        raise RuntimeError(_report(found))


def _narrowed(found: Difference) -> Difference:
    """The shortest start of the ops that still goes wrong when it is compiled alone."""
    whole, right, wrong = found.case, 0, len(found.case.trace.entries)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        if earlier := _difference_alone(whole.first(middle)):
            found, wrong = earlier, middle
        else:
            right = middle
    return found


def _difference_alone(case: Case) -> Difference | None:
    template = compile_trace(case.trace, [case.trace.numbers()]).template
    return None if template.eager_reason else first_difference(Plan.of(template, case.trace), case)


def _report(found: Difference) -> str:
    trace = found.case.trace
    ops = [
        f"{entry.op.name} at {trace.line(at) or 'an unknown line'}"
        for at, entry in enumerate(trace.entries)
    ]
    try:
        script = f"To reproduce it, run {write_script(found.case)}"
    except OSError as error:
        script = f"A script to reproduce it could not be written: {error}"
    earlier = [f"  {op}" for op in ops[-OPS_SHOWN:-1]]
    history = ["It comes after:", *earlier] if earlier else []
    head = f"ruda_fusion's result of {ops[-1]} differs from PyTorch's, in {found.step}:"
    return "\n".join([head, found.detail, *history, script])
