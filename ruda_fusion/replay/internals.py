"""Every use that capturing makes of PyTorch's private API."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._device import DeviceContext as DeviceContext

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.memory import layout_of

_C: Any = torch._C

# The base of every custom function and of its context, and the class that runs backward passes.
FUNCTION_BASE, AUTOGRAD_ENGINE = _C._FunctionBase, _C._ImperativeEngine
TENSOR_BASE = _C.TensorBase
# A tensor's `grad`, under the name that no subclass overrides.
GRADIENT = "_grad"
# What autograd reads of a leaf when its gradient arrives.
LEAF_SETTINGS = "_backward_hooks", "_post_accumulate_grad_hooks", "grad_dtype"
# These find an op by its name when it is first used, which a dispatch mode makes C++ do too.
OPERATOR_LOOKUPS = [
    inspect.unwrap(kind.__getattr__)
    for kind in (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
] + [torch._library.simple_registry.find_torch_dispatch_rule]
# Once torch.compile has been used, this function notes the address of each module that is made.
MODULE_TAGGING = "torch._dynamo.mutation_guard", "tag"

# A module's `__call__`. It calls the attribute `COMPILED_CALL`, or else the module's plain call.
MODULE_CALL, COMPILED_CALL = nn.Module._wrapped_call_impl, "_compiled_call_impl"
plain_call_of = operator.attrgetter("_call_impl")
# The modules and the names of the functions that optimizers and clipping hand their tensors to.
UPDATES = [
    *(
        (f"torch.optim.{name}", name)
        for name in "adam sgd rmsprop adagrad adadelta adamax radam".split()
    ),
    ("torch.nn.utils.clip_grad", "_get_total_norm"),
    ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"),
]
without_autocast = _C._DisableAutocast
# The attributes of a custom op's definition that say what a call of it runs.
CUSTOM_KERNELS, CUSTOM_CASTS = "_backend_fns", ("_autocast_cpu_dtype", "_autocast_cuda_dtype")


def definition_of(func: Any) -> Any:
    """What `torch.library.custom_op` made, if it has defined this op or packet of ops."""
    name = f"{dispatcher.namespace_of(func)}::{dispatcher.name_of(func)}"
    return torch._library.custom_ops.OPDEFS.get(name)


def is_compiling() -> bool:
    """Whether torch.fx is tracing, or torch.compile is looking at the frames that begin."""
    return bool(is_fx_symbolic_tracing() or _C._dynamo.eval_frame.get_eval_frame_callback())


def is_plain(tensor: Tensor) -> bool:
    return dispatcher.kind_of(tensor) is dispatcher.TensorKind.PLAIN


def hooked_leaves(tensors: list[Tensor]) -> list[int]:
    """The positions of the leaves at which Python runs when their gradients arrive."""

    def has_hooks(leaf: Tensor) -> bool:
        has_own = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
        return bool(has_own) or binary.module.has_python_node_hooks(leaf)

    return [at for at in binary.module.maybe_hooked_leaves(tensors) if has_hooks(tensors[at])]


def accumulate_in_order(leaves: Sequence[Tensor]) -> None:
    """Have autograd serve these leaves in this order, once their gradients are all ready.

    It runs the ready node with the highest sequence number, and every leaf starts with the largest.
    """
    for rank, leaf in enumerate(leaves):
        node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
        node._set_sequence_nr(2**64 - 1 - rank)


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage on memory that it does not keep alive."""
    return _C._construct_storage_from_data_pointer(address, device, nbytes)


def range_of(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a tensor spans, and the one after the last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + layout_of(tensor).span


def is_module_tagger(kind: type) -> bool:
    """The class of `MODULE_TAGGING` changes at each compiled call, and no result depends on it."""
    return kind is getattr(sys.modules.get(MODULE_TAGGING[0]), "GenerationTracker", None)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def dtype_of(tensor: Tensor) -> torch.dtype:
    with dispatcher.without_torch_function():
        return tensor.dtype


def item_of() -> Any:
    """`Tensor.item`, without its barrier."""
    return dispatcher.without_barrier(TENSOR_BASE.item)


def versions_of(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def requires_grad(value: Any) -> bool:
    with dispatcher.without_torch_function():
        return issubclass(type(value), Tensor) and value.requires_grad


def is_trained_leaf(tensor: Tensor) -> bool:
    with dispatcher.without_torch_function():
        return tensor.requires_grad and tensor.is_leaf


def context_class_of(function: Any) -> type:
    """The class of a custom function's context."""
    return function._backward_cls


def plain_apply_of(function: Any) -> Callable[..., Any]:
    """A custom function's `apply`, for use outside transforms. It skips a look at each argument."""
    return super(torch.autograd.Function, function).apply


def node_in_backward() -> tuple[Any, bool]:
    """The autograd node that is running, if one is, and whether it will be freed."""
    node = _C._current_autograd_node()
    return node, node is not None and not keeps_graph()


def without_transforms() -> Any:
    """A context manager that suspends `vmap` and its like, which refuse plain custom functions."""
    if _C._are_functorch_transforms_active():
        return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()
    return contextlib.nullcontext()


def is_accumulator(node: Any) -> bool:
    """Whether it is the node that adds to a leaf's gradient."""
    return type(node) is _C._functions.AccumulateGrad


def may_save(node: Any, argument: str) -> bool:
    """Whether the node has a place for saving its op's argument as a tensor."""
    return hasattr(type(node), f"_raw_saved_{argument}")


@contextlib.contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    before = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(before)


def backward_pass() -> int:
    """A number for the backward pass that is running."""
    return _C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call this at its end, unless it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keeps_graph() -> bool:
    return _C._autograd._get_current_graph_task_keep_graph()


def run_backward(roots: tuple[Any, ...], gradients: tuple[Any, ...], ends: tuple[Any, ...]) -> Any:
    """As `torch.autograd.grad` with `retain_graph`, but on this thread, and past no barrier.

    It creates a graph if grad mode is on.
    """
    run, engine = AUTOGRAD_ENGINE.run_backward, torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False):
        arguments = roots, gradients, True, torch.is_grad_enabled(), ends, True, False
        return list(dispatcher.without_barrier(run)(engine, *arguments))


def with_version_of(alias: Tensor, tensor: Tensor) -> Tensor:
    """A tensor that has the first one's version counter, and else is like the second."""
    with dispatcher.BelowDispatch():
        made = tensor.detach()
    binary.module.share_version(made, alias)
    return made


def as_without_a_mode(func: Any, opaque: bool) -> Any:
    """A context manager under which a mode can call the op as eager would."""
    if not isinstance(func, torch._ops.OpOverload):
        return dispatcher.as_in_eager()
    if opaque:
        return dispatcher.as_its_caller(func)
    return dispatcher.as_in_eager(counting_writes=_returns_nothing(func))


@functools.cache
def _returns_nothing(func: Any) -> bool:
    """PyTorch makes the list of a schema's results anew each time that it is asked."""
    return not func._schema.returns


def is_within_linear() -> bool:
    """Whether the C++ of `torch.nn.functional.linear` is among this thread's latest callers."""
    return "at::native::linear(" in torch._C._get_cpp_backtrace(0, 48)


def meta_function_of(func: Any) -> Any:
    """The Python function that gives an op's results on the meta device, or None."""
    return torch._decomp.meta_table.get(func)


def has_kernel(func: Any, device: torch.device) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), device.type.upper())


def bytes_of(tensor: Tensor) -> bytes:
    """A tensor's elements, in row-major order.

    The caller is under `dispatcher.BelowDispatch()`, with nothing pending.
    """
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dispatcher.without_barrier(Tensor.numpy)(copy.view(-1).view(torch.uint8)).tobytes()


def count_modules(root: Any, most: int) -> int:
    """How many modules a model has, counted up to `most`. It runs none of the model's code."""
    found = [root]
    for module in found:
        children = binary.module.instance_dict(module).get("_modules")
        if len(found) < most and isinstance(children, dict):
            found += (own for own in dict.values(children) if issubclass(type(own), nn.Module))
    return min(len(found), most)
