"""Give attention of one query, as in decoding, an op that has a lowering rule.

The libraries' kernels are made for tiles of many queries. Over a short cache, generated ones take
less of the GPU's time, and a fraction of the host's. The rule is in `lowering/ops/attention.py`.
"""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.draws.calls import is_dense
from ruda_fusion.replay.recording.attention import wants_eagers_bits
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.symbolic import at_most, hint, product
from ruda_fusion.trace.ops import OWN_NAMESPACE, Layout
from ruda_fusion.trace.options import Options

# The products of a query and a key, over all heads. A generated kernel uses no matrix units, so it
# is chosen up to the first number. Its recording serves a cache that grows to the second.
MAX_PRODUCTS, MAX_GROWN_PRODUCTS = 2**21, 2**24

_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    scores = query.float() @ key.float().mT * scale
    weights = torch.ops.aten._safe_softmax(scores if bias is None else scores + bias, -1)
    return (weights @ value.float()).to(query.dtype)


_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor? bias, float scale) -> Tensor"
)
_library.impl("attend", _attend, "CompositeExplicitAutograd")


def limit_decoding(graph: RecordedGraph, options: Options) -> None:
    """Leave the guard that each attention which will be generated stays small."""
    for step in _decoding_steps(graph, options):
        at_most(_products_of(step), MAX_GROWN_PRODUCTS)


def with_generated_decoding(graph: RecordedGraph, options: Options) -> RecordedGraph:
    chosen = set(map(id, _decoding_steps(graph, options)))

    def changed(step: Any) -> RecordedOp | RecordedRead:
        return _replacement(step) if id(step) in chosen else step

    return replace(graph, steps=tuple(map(changed, graph.steps))) if chosen else graph


def _decoding_steps(graph: RecordedGraph, options: Options) -> list[RecordedOp]:
    backend = compiler.backend_for(graph.device, options.backend)
    if wants_eagers_bits(options) or not (backend and backend.target.is_gpu):
        return []
    steps = (own for own in graph.calls if _ATTENTION.fullmatch(own.name))
    return [own for own in steps if graph.device_of(own) == graph.device and _suits(own, graph)]


def _suits(step: RecordedOp, graph: RecordedGraph) -> bool:
    query, key, value = (ref.layout.shape for ref in step.operands[:3])
    if step.named("dropout_p") or step.named("is_causal") or query[2] != 1:
        return False
    if any(ref.slot in graph.used for ref in step.made[1:]) or key[:3] != value[:3]:
        return False
    constants = query[1], query[3], key[1], value[3], step.named("scale") or 0
    return (
        all(type(own) in (int, float) for own in constants)
        and query[0] == key[0]
        and step.made[0].layout.dtype is not torch.float64
        and is_dense(_grouped(step.made[0], key[1]).layout, [0, 1, 2, 3])
        and 0 < hint(_products_of(step)) <= MAX_PRODUCTS
    )


def _products_of(step: RecordedOp) -> Any:
    query, key = (ref.layout.shape for ref in step.operands[:2])
    return product(query) * key[2]


def _grouped(ref: TensorRef, groups: int, shape: Any = None) -> TensorRef:
    """A tensor of one query for each head, in which the heads of a group are its queries.

    It is broadcast to `shape` first.
    """
    own, strides, dtype = ref.layout
    batch, heads, _, last = shape or own
    steps = [0] * (4 - len(own)) + [0 if n == 1 else s for n, s in zip(own, strides, strict=True)]
    size = heads // groups
    layout = Layout(
        (batch, groups, size, last), (steps[0], steps[1] * size, steps[1], steps[3]), dtype
    )
    return replace(ref, layout=layout)


def _replacement(step: RecordedOp) -> RecordedOp:
    query, key, value, *biases = step.operands
    (*outer, depth), (_, groups, keys, _) = query.layout.shape, key.layout.shape
    bias = _grouped(biases[0], groups, (*outer, keys)) if biases else None
    scale = step.named("scale")
    scale = 1 / math.sqrt(depth) if scale is None else float(scale)
    args = _grouped(query, groups), key, value, bias, scale
    func = getattr(torch.ops, OWN_NAMESPACE).attend.default
    return RecordedOp(func, args, (), (_grouped(step.made[0], groups),), step.line)
