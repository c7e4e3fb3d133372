import pytest
import torch

from ruda_fusion import compiler
from ruda_fusion.lowering import inference
from ruda_fusion.lowering.ops import libraries
from ruda_fusion.trace.plan import Plan


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch, set_features):
    """Calls are deferred however small they are, and on a CPU too."""
    set_features(matmul_prefers_aligned_rows=True, convolution_prefers_channels_last=True)
    for name in ("MIN_OPERATIONS", "MIN_ODD_INTENSITY", "MIN_EVEN_INTENSITY"):
        monkeypatch.setattr(libraries, name, 0)
    monkeypatch.setattr("ruda_fusion.compiler._inferrer", inference.OpInferrer())


@pytest.fixture
def whole(device):
    """Small whole numbers, whose sums are exact in any order."""
    return lambda *shape, dtype=torch.bfloat16: torch.randint(-2, 3, shape, device=device).to(dtype)


@pytest.fixture
def noting(monkeypatch):
    """A function that returns a list with a note on each library step compiled from now on."""

    def install(note):
        def noted(trace, *rest):
            template = make_template(trace, *rest)
            numbers = Plan.of(template, trace).numbers
            notes.extend(note(step, numbers) for step in template.library_steps)
            return template

        notes, make_template = [], compiler.make_template
        monkeypatch.setattr(compiler, "make_template", noted)
        return notes

    return install


@pytest.fixture
def seen(noting):
    """For each library step that was compiled, the strides of its operands."""
    return noting(lambda step, numbers: [[numbers[at] for at in x.strides] for x in step.operands])
