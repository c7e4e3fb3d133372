"""What the recorder must know of each operator, read once from its name and its schema."""

import functools
import re
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.trace.ops import OWN_NAMESPACE


class OpKind(IntEnum):
    """How the recorder treats an operator."""

    # It touches no element: a view, or a question about sizes.
    FREE = 0
    # It makes a tensor and writes nothing to it. Only a dry run minds that.
    ALLOCATES = 1
    # It is made of other ops, which are recorded in its place.
    COMPOSITE = 2
    # It may read any tensor at all, so everything is computed first.
    OPAQUE = 3
    # A library does its work, as for a matmul. It is not expected to fuse.
    LIBRARY = 4
    # It runs at once, and is counted nowhere: a scalar read, or a random draw that is not split.
    UNCOUNTED = 5
    # It is deferred if it can be fused.
    COMPUTES = 6


class Decomposition(IntEnum):
    """The operators that `cpp/decompositions.h` may record as simpler ones."""

    NONE = 0
    CLONE = 1
    CAT = 2
    STACK = 3
    # The package `draws` splits these.
    DRAW = 4


aten = torch.ops.aten
DRAWS = frozenset(
    [
        *(own.default for own in (aten.rand, aten.rand_like, aten.randn, aten.randn_like)),
        *(own.default for own in (aten.uniform_, aten.normal_, aten.exponential_, aten.bernoulli)),
        *(aten.normal.float_float, aten.bernoulli_.float, aten.native_dropout.default),
    ]
)
DECOMPOSITIONS = {
    aten.clone.default: Decomposition.CLONE,
    aten.cat.default: Decomposition.CAT,
    aten.stack.default: Decomposition.STACK,
    **dict.fromkeys(DRAWS, Decomposition.DRAW),
}


class OpTraits(NamedTuple):
    """The facts about an operator that hold for all of its calls."""

    kind: OpKind
    name: str
    # The positions and the names of the arguments that it may write to.
    written: frozenset[int | str] = frozenset()
    # The names of its tags, such as "pointwise". To look among the tags themselves is slow.
    tags: frozenset[str] = frozenset()

    @property
    def may_be_deferred(self) -> bool:
        return self.kind in (OpKind.COMPUTES, OpKind.LIBRARY)

    @property
    def touches_no_element(self) -> bool:
        return self.kind in (OpKind.FREE, OpKind.ALLOCATES)


_FREE_NAMESPACES = ("profiler", "prim")
_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
_FREE = re.compile(
    r"_unsafe_view|unsafe_split.*|sym_\w+|is_same_size"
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
# The schemas of these do not admit that they update running statistics, or draw into an argument.
_WRITES_SILENTLY = re.compile(r"(?!.*backward).*(batch_norm|rrelu_with_noise).*")


@functools.lru_cache(maxsize=2**14)
def traits_of(func: Any) -> OpTraits:
    if not dispatcher.is_operator(func):
        return OpTraits(OpKind.OPAQUE, func.name())
    name = func.overloadpacket.__name__
    written = [
        (at, argument.name)
        for at, argument in enumerate(dispatcher.schema_of(func).arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (_WRITES_SILENTLY.fullmatch(name) and re.search("running|noise", argument.name))
    ]
    places = frozenset(key for pair in written for key in pair)
    return OpTraits(_kind(func, name), name, places, frozenset(tag.name for tag in func.tags))


def is_free_by_name(full_name: str) -> bool:
    """Whether an op needs no hook. Its schema is not needed, which is slow for thousands of ops."""
    namespace, _, name = full_name.partition("::")
    is_listed = _FREE.fullmatch(name) or _ALLOCATES.fullmatch(name)
    return namespace in _FREE_NAMESPACES or (namespace == "aten" and bool(is_listed))


def _kind(func: Any, name: str) -> OpKind:
    if func.namespace in _FREE_NAMESPACES:
        return OpKind.FREE
    if dispatcher.is_composite(func):
        return OpKind.COMPOSITE
    # `set_` takes a storage, which it may grow.
    if func.namespace not in ("aten", OWN_NAMESPACE) or name == "set_":
        return OpKind.OPAQUE
    if _LIBRARY.fullmatch(name):
        return OpKind.LIBRARY
    if _UNCOUNTED.fullmatch(name) or torch.Tag.nondeterministic_seeded in func.tags:
        return OpKind.UNCOUNTED
    if _ALLOCATES.fullmatch(name):
        return OpKind.ALLOCATES
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return OpKind.FREE if is_view or _FREE.fullmatch(name) else OpKind.COMPUTES
