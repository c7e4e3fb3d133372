"""The ops and the words that a saved graph may name. Nothing else in a file is ever looked up."""

import re
from typing import Any

import torch

from ruda_fusion import compiler
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.saved.attention import ATTENTION

# Beside those that are pointwise or have a lowering. Each checks its operands.
_WITHOUT_LOWERING = re.compile(
    r"(add|b|baddb|addb|_int_)?mm_?|_addmm_activation|(add)?mv_?|v?dot|addr_?"
    r"|convolution(_backward)?|(diagonal|select|slice|unfold)_backward"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd|_safe_softmax"
    r"|cudnn_batch_norm|sort|topk|kthvalue|(nan)?median"
    r"|searchsorted|isin|eye|linspace|logspace|trace|im2col|col2im|glu|_?prelu(_kernel)?"
    r"|masked_scatter_?|_?adaptive_(avg|max)_pool\dd"
    r"|rand(n|int|perm)?(_like)?|(bernoulli|uniform|normal|exponential|random)_?|multinomial"
    r"|native_dropout|_assert_async|_fft_(r2c|c2r|c2c)"
    r"|scatter_?|index_fill_?|norm|renorm|dist|mode|block_diag|diagonal_scatter"
    r"|binary_cross_entropy|_upsample_bi(linear|cubic)2d_aa"
)
# PyTorch's kernels for these trust their indices, or the sizes of their operands.
_TRUSTING = re.compile(
    r".*unsafe.*|.*with_indices_backward|.*adaptive_max.*backward|.*unpool.*|_scaled_dot_product.*"
    r"|_index_put_impl_?|embedding_dense_backward|grid_sampler_2d_backward|_weight_norm.*|bincount"
)

WORDS = frozenset(
    ("none", "tanh", "floor", "trunc", "left", "right", "add", "multiply", "sum", "prod", "mean")
) | {"amax", "amin"}
# Types, memory formats and the one layout, by the names that PyTorch prints.
_NAMES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2 "
    "contiguous_format preserve_format channels_last channels_last_3d strided"
)
SYMBOLS: dict[str, Any] = {name: getattr(torch, name) for name in _NAMES.split()}


def lookup(full_name: str) -> Any:
    """The ATen op of a name such as `add.Tensor`, known or not. It is None if there is none."""
    match = re.fullmatch(r"([a-z_][a-z0-9_]{0,63})\.([A-Za-z0-9_]{1,64})", full_name)
    packet: Any = match and getattr(torch.ops.aten, match[1], None)
    if not match or not hasattr(packet, "overloads") or match[2] not in packet.overloads():
        return None
    return getattr(packet, match[2])


def is_known(func: Any) -> bool:
    if func is ATTENTION:
        return True
    kind, name, *_ = traits_of(func)
    if kind not in (OpKind.COMPUTES, OpKind.LIBRARY, OpKind.UNCOUNTED) or _TRUSTING.fullmatch(name):
        return False
    is_listed = _WITHOUT_LOWERING.fullmatch(name) or torch.Tag.pointwise in func.tags
    return bool(is_listed or compiler.roles_of(func))


def find(full_name: str) -> Any:
    """The op of this name, or None if it is not one of the known."""
    func = lookup(full_name)
    return func if func is not None and is_known(func) else None
