"""The backend for `torch.compile(model, backend="ruda_fusion")`, found through an entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from ruda_fusion.context import fuse


def backend(
    graph: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Return a callable that runs the forward and backward graphs under `fuse(**options)`.

    `mode` is an option of Inductor's, and is ignored.
    """
    context = fuse(**options or {})

    def fused(part: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(context(lambda *inputs: part(*inputs)))

    return aot_autograd(fw_compiler=fused, keep_inference_input_mutations=True)(graph, examples)
