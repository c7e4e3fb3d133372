"""The functions written in C that are understood. Calling any other ends a watch.

A function is named by its owner, which is a class or the name of a module, and its own name.
"""

import collections
import functools
import itertools
import operator
import re
import types
from typing import Any

import numpy as np
import torch

from ruda_fusion.engine import barriers
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.watching import kinds

_C: Any = torch._C


def _names(**owners: str) -> frozenset[tuple[str, str]]:
    pairs = ((owner.replace("__", "."), names.split()) for owner, names in owners.items())
    return frozenset((owner, name) for owner, names in pairs for name in names)


# These change nothing, and their results depend only on what their arguments hold.
PURE = _names(
    builtins="abs all any bin chr divmod hex max min oct ord pow round sorted sum",
    _functools="reduce",
    _bisect="bisect_left bisect_right",
    _operator="""abs add and_ concat contains countOf eq floordiv ge gt index indexOf inv invert le
        lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor""",
    sys="intern",
)
PURE_MODULES = frozenset(("math", "cmath", "_struct", "unicodedata"))
# All the methods of these classes are pure, and so is making an instance.
PURE_CLASSES = kinds.ATOMS | {slice, re.Pattern, re.Match, np.ufunc, types.UnionType}
# These hand on the items of their arguments, and do not look into them.
SHALLOW = frozenset(
    (list, tuple, zip, enumerate, reversed, collections.deque, types.MappingProxyType, torch.Size)
) | {
    *(itertools.chain, itertools.islice, itertools.product, itertools.repeat),
    *(itertools.zip_longest, itertools.pairwise, itertools.cycle, itertools.combinations),
    itertools.permutations,
}
# These look into their arguments, and call any that is a function.
CALLING = frozenset((map, filter, itertools.accumulate, itertools.groupby, itertools.starmap)) | {
    *(itertools.filterfalse, itertools.takewhile, itertools.dropwhile, itertools.compress),
    *(itertools.count, set, frozenset),
}
# Making one of these only keeps its arguments.
KEEPING = frozenset((object, functools.partial, types.MethodType, types.SimpleNamespace)) | {
    *(super, operator.itemgetter, operator.attrgetter, staticmethod, property, types.GenericAlias),
    _C._FunctionBase,
}
# The methods of containers that do not change them, besides those with rules of their own.
READING_METHODS = re.compile(
    r"count|index|numel|__contains__|union|intersection|difference|symmetric_difference|is\w+|fromkeys"
    r"|__(eq|ne|lt|le|gt|ge|r?add|r?mul|r?or|r?and|r?sub|r?xor|hash|class_getitem|getnewargs)__"
)

# A replay asks these again, with the same arguments, and guards their answers.
QUESTIONS = _names(
    sys="getrecursionlimit is_finalizing",
    posix="getpid",
    _thread="get_ident",
    _abc="get_cache_token",
    torch___C="""_get_accelerator _accelerator_getAccelerator _get_privateuse1_backend_name
        _is_autocast_available _cuda_getDeviceCount _cuda_isInBadFork _cuda_getDevice
        _is_flash_attention_available _get_cpu_capability _is_key_in_tls _cuda_getArchFlags
        _cuda_getCompiledVersion _get_cublas_allow_tf32 _get_cudnn_allow_tf32
        _get_float32_matmul_precision _get_fp32_precision_getter""",
)
# PyTorch's functions that do not go through the dispatcher. Their results follow from the guards on
# tensors and on PyTorch's state, or they change only state that must be back when the call ends.
TORCH_HELPERS = frozenset(
    """
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _log_api_usage_once
    _get_tracing_state _is_tracing _are_functorch_transforms_active _len_torch_dispatch_stack
    _get_dispatch_stack_at _get_dispatch_mode _is_torch_function_enabled
    _is_torch_function_mode_enabled
    _is_torch_function_all_disabled _disabled_torch_function_impl _pop_torch_function_stack
    _push_on_torch_function_stack _get_function_stack_at _parse_to _infer_size
    _is_any_autocast_enabled
    _set_grad_enabled _set_fwd_grad_enabled _set_view_replay_enabled _set_sdp_priority_order
    set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled clear_autocast_cache
    autocast_increment_nesting autocast_decrement_nesting is_autocast_enabled get_autocast_dtype
    is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype _is_functional_tensor
    _cuda_isCurrentStreamCapturing _cuda_synchronize unwrap_if_dead is_functorch_wrapped_tensor
    is_batchedtensor is_legacy_batchedtensor is_gradtrackingtensor peek_interpreter_stack
    _is_multithreading_enabled _increment_version _is_fake_tensor asarray spmm
    _can_use_flash_attention _can_use_mem_efficient_attention _can_use_cudnn_attention
    set_eval_frame set_skip_guard_eval_unsafe _set_skip_next_torch_function _remove_obj_from_tls
    _group_tensors_by_device_and_dtype _make_wrapper_subclass _set_throw_on_mutable_data_ptr
    """.split()
)
# These helpers and methods look at no size of a tensor, and at the value of no number.
SIZE_BLIND = re.compile(
    r"_has_torch_function\w*|_?is_\w+tensor|unwrap_if_dead|_increment_version"
    r"|dim|ndimension|is_floating_point|is_complex|element_size|get_device"
)
TORCH_SETTERS = re.compile(r"_set_sdp_use_\w+")
# Each of these classes changes thread-local state for as long as its `with` lasts.
TORCH_GUARDS = frozenset(
    (_C._InferenceMode, _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass)
)
# The ops of any other namespace may have kernels that the program has written.
BUILT_IN_NAMESPACES = "aten", "prim", "profiler"
# The modules and classes whose functions are operators, if ATen has one of the same name.
OPERATOR_OWNERS = frozenset((_C.TensorBase, _C._VariableFunctionsClass, "torch")) | {
    f"torch._C.{name}" for name in ("_nn", "_fft", "_linalg", "_special")
}
# The methods of a tensor that are made of operators, though ATen has none of their names.
TENSOR_METHODS = re.compile(
    r"__(?!reduce|array|dlpack|cuda|sizeof|dir|init_sub|subclass)\w+__|new|new_tensor|type|tolist"
    r"|bfloat16|byte|char|c?double|c?float|bool|half|int|long|short|ndimension|nelement|has_names"
    r"|as_subclass"
)
# These operators answer from something that no guard covers, or change it.
STATEFUL_OPERATORS = re.compile(
    r"storage_offset|is_pinned|pin_memory|is_set_to|_version|output_nr|retains?_grad|set_(data)?"
    r"|record_stream|_print|from_file|_debug_\w+|_cufft_\w+|_use_cudnn_\w+|_has_same_storage_numel"
    r"|_make_dual|_unpack_dual|manual_seed|seed|initial_seed|backward|_backward"
    r"|detach_|rename_|share_memory_|save|warn"
)
# The properties of a tensor that depend on its sizes, and all that its guard covers.
SIZED_PROPERTIES = frozenset("shape nbytes T H mT mH data real imag".split())
TENSOR_PROPERTIES = SIZED_PROPERTIES | frozenset(
    """
    dtype device layout ndim itemsize names requires_grad is_leaf
    is_cuda is_cpu is_xla is_xpu is_ipu is_mtia is_mps is_maia is_vulkan is_meta is_sparse
    is_sparse_csr is_mkldnn is_quantized is_nested _python_dispatch _has_symbolic_sizes_strides
    __class__
    """.split()
)


# C++ reads the lengths of a packed sequence, which is these operators' second argument, unseen.
_RECURRENT = re.compile(r"lstm|gru|rnn_(tanh|relu)")


def is_pure(owner: Any, name: str) -> bool:
    if owner in PURE_CLASSES or owner is np.generic:
        return name not in ("tofile", "dump")
    if owner is object:
        return name in ("__eq__", "__ne__", "__init_subclass__")
    return (owner, name) in PURE or owner in PURE_MODULES


def is_local(owner: Any, name: str) -> bool:
    """Whether a method changes only its own object, which will do if that object is new."""
    if not isinstance(owner, type):
        return False
    is_iterable = hasattr(owner, "__iter__") and owner.__module__ in ("builtins", "itertools")
    return is_iterable or issubclass(owner, BaseException)


def is_operator(owner: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Whether it is one of PyTorch's functions that come to ops, and do nothing else."""
    if owner not in OPERATOR_OWNERS or not is_recorded(name, args):
        return False
    is_method = owner is _C.TensorBase and TENSOR_METHODS.fullmatch(name)
    return bool(is_method) or hasattr(torch.ops.aten, name)


def is_recorded(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a recording has all that the operator of this name does and depends on."""
    # Under a dispatch mode, these skip their check of a tensor of quantiles.
    if name in ("quantile", "nanquantile"):
        return len(args) > 1 and not isinstance(args[1], torch.Tensor)
    if _RECURRENT.fullmatch(name) and len(args) > 1:
        return not isinstance(args[1], torch.Tensor) or args[1].is_floating_point()
    return not _RECURRENT.fullmatch(name) and not STATEFUL_OPERATORS.fullmatch(name)


def is_recorded_as_op(name: str, args: tuple[Any, ...]) -> bool:
    """The same for a call through `torch.ops`, which passes no barrier."""
    return is_recorded(name, args) and name not in barriers.IN_FRONT_OF_OPS


def is_helper(function: Any, owner: Any, name: str) -> bool:
    """Whether it is one of PyTorch's other functions that are harmless."""
    if owner in TORCH_GUARDS or (isinstance(owner, type) and kinds.is_enum_in_c(owner)):
        return True
    is_listed = name in TORCH_HELPERS or TORCH_SETTERS.fullmatch(name)
    is_pytorchs = str(owner).startswith(("torch", "<class 'torch", "TensorBase"))
    return bool(is_listed and is_pytorchs) or id(function) in torch_state.getter_ids()


def identify(function: Any, args: tuple[Any, ...]) -> tuple[Any, str, tuple[Any, ...]]:
    """A C function's owner and name, and its arguments with `self` in front if it is bound."""
    name = function.__name__
    if type(function) in kinds.METHODS_IN_C:
        return function.__objclass__, name, args
    own = function.__self__
    if type(function) is types.MethodWrapperType:
        return function.__objclass__, name, (own, *args)
    if isinstance(own, type):
        is_static = name == "__new__"
        return kinds.base_in_c(own), name, args if is_static else (own, *args)
    if kinds.is_bound(function):
        members = (members.get(name) for members in kinds.members_of(type(own)))
        method = next((found for found in members if type(found) in kinds.METHODS_IN_C), None)
        return (method.__objclass__, name, (own, *args)) if method else (type(own), name, args)
    if isinstance(own, types.ModuleType):
        return own.__name__, name, args
    if function.__qualname__.startswith("_VariableFunctions"):
        return "torch", name, args
    # A method of a class of pybind11's knows its module, but not its class.
    method = kinds.lookup(type(args[0]), name) if args else None
    if type(method) is kinds.INSTANCE_METHOD:
        return kinds.base_in_c(type(args[0])), name, args
    return function.__module__ or function.__qualname__.rpartition(".")[0], name, args
