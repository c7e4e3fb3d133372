"""What the recorder must know of each op, read once from its schema."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ruda_fusion.engine.dispatcher import is_composite


class Kind(Enum):
    # Touches no element: a view, a bare allocation or a question about sizes.
    FREE = auto()
    # Made of other ops, which are recorded in its place.
    COMPOSITE = auto()
    # May read any tensor at all, so everything is computed first.
    OPAQUE = auto()
    LIBRARY = auto()
    # Runs at once, and is counted nowhere: a scalar read or a random draw.
    UNCOUNTED = auto()
    # Stays pending if it can be fused.
    COMPUTES = auto()


class Traits(NamedTuple):
    kind: Kind
    name: str
    # Positions and names of the arguments that it may write to, and of those that it returns.
    written: frozenset[int | str] = frozenset()

    @property
    def may_wait(self) -> bool:
        return self.kind in (Kind.COMPUTES, Kind.LIBRARY)


_FREE_NAMESPACES = ("profiler", "prim")
_FREE = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|_unsafe_view|unsafe_split.*|sym_\w+|is_same_size"
    r"|size|stride|numel|dim|storage_offset|is_contiguous|is_strides_like_format"
    r"|_has_same_storage_numel|_has_compatible_shallow_copy_type|_assert_tensor_metadata"
    r"|_fused_sdp_choice"
)
_LIBRARY = re.compile(
    r"_?(add|b|baddb|addb|int_|scaled_|grouped_|scaled_grouped_)?mm_?|_addmm_activation|(add)?mv_?"
    r"|v?dot|addr_?|_weight_int\w+_mm.*|_trilinear|.*conv(olution|\dd|_).*|convolution.*"
    r"|.*attention.*|_transformer_encoder_layer_fwd|.*_rnn.*|sort|topk|kthvalue|_fft_\w+"
    r"|_?linalg_(?!vector_norm|cross)\w+|cholesky.*|triangular_solve|geqrf|ormqr|lu_unpack"
    r"|linear|matmul"
)
_UNCOUNTED = re.compile(
    r"_local_scalar_dense|equal|is_nonzero|resize(_as)?_|record_stream|is_pinned"
)
# Their schemas do not admit that they update running statistics or draw into an argument.
_WRITES_SILENTLY = re.compile(r".*(batch_norm|rrelu_with_noise).*")


def traits_of(func: Any) -> Traits:
    if not isinstance(func, torch._ops.OpOverload):
        return Traits(Kind.OPAQUE, func.name())
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    written = [
        (at, argument.name)
        for at, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (_WRITES_SILENTLY.fullmatch(name) and re.search("running|noise", argument.name))
    ]
    return Traits(_kind(func, name), name, frozenset(key for pair in written for key in pair))


def is_free_by_name(full_name: str) -> bool:
    """Without its schema, which is slow to fetch for thousands of ops."""
    namespace, _, name = full_name.partition("::")
    return namespace in _FREE_NAMESPACES or (namespace == "aten" and bool(_FREE.fullmatch(name)))


def _kind(func: Any, name: str) -> Kind:
    if func.namespace in _FREE_NAMESPACES:
        return Kind.FREE
    if is_composite(func):
        return Kind.COMPOSITE
    # `set_` takes a storage, which it may grow.
    if func.namespace != "aten" or name == "set_":
        return Kind.OPAQUE
    if _LIBRARY.fullmatch(name):
        return Kind.LIBRARY
    if _UNCOUNTED.fullmatch(name) or torch.Tag.nondeterministic_seeded in func.tags:
        return Kind.UNCOUNTED
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return Kind.FREE
    return Kind.FREE if _FREE.fullmatch(name) else Kind.COMPUTES
