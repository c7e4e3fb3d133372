"""How much working memory a plan needs. A CUDA graph keeps that for as long as it lives."""

from ruda_fusion.trace.plan import LibraryStep, Plan
from ruda_fusion.trace.trace import Trace


def made_sizes(plan: Plan, trace: Trace) -> dict[int, int]:
    """The bytes of each buffer that the plan makes."""
    sizes = {buffer: plan.numbers[size] for buffer, size in plan.template.allocations}
    for call in plan.template.library_steps:
        spans = (layout.span for layout in trace.entries[call.source_op].op.results)
        sizes |= zip((view.buffer for view in call.results), spans, strict=False)
    return sizes


def peak_bytes(plan: Plan, trace: Trace) -> int:
    """The most bytes that the buffers which the plan makes have at one time."""
    sizes, allocations = made_sizes(plan, trace), plan.template.allocations_by_step
    held = peak = 0
    for position, step in enumerate(plan.template.steps):
        made = [own.buffer for own in allocations.get(position, ())]
        made += (view.buffer for view in step.results) if isinstance(step, LibraryStep) else ()
        held += sum(sizes[own] for own in made) - sum(sizes.get(own, 0) for own in step.frees)
        peak = max(peak, held)
    return peak
