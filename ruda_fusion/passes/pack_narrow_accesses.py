"""On a GPU, move interleaved narrow elements as 32-bit words, and take those apart in registers.

    before:  a = x[2*i];  b = x[2*i + 1]    (two loads of int16)
    after:   w = x[i];  a = int16(w);  b = int16(w >> 16)    (one load of int32)

The inner loop is first unrolled until a lane works on whole words: four RGB pixels make three.
Stores that together fill a word become one store. A target that moves only words gets this for all
kernels, and its lanes take whole vectors.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ruda_fusion.ir.dtypes import BOOL, INT8, INT16, INT32, DType
from ruda_fusion.ir.graph import Graph, Kernel, Stage, is_worth_specialising, renumbering, splitting
from ruda_fusion.ir.node import Node, Value, apply, load
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import VECTOR_BYTES, WORD_BYTES, Target
from ruda_fusion.passes.analysis.cost import is_negligible
from ruda_fusion.passes.analysis.memory import dominant_accesses, is_interleaved
from ruda_fusion.symbolic import Int, Var, divisor, floordiv, quotient, split_constant

# The nodes that a kernel may have after unrolling.
MAX_NODES = 600
# A kernel of up to this many nodes is unrolled further, until its accesses step by whole vectors.
MAX_SMALL_NODES = 160
# The integer type of each narrow size, in bytes.
_INTEGERS = {1: INT8, 2: INT16}


def pack_narrow_accesses(graph: Graph, target: Target) -> Graph:
    def pack(kernel: Kernel) -> Kernel:
        if (
            kernel.has_dots
            or is_negligible(kernel.axes, target)
            or not (target.moves_words or is_interleaved(kernel.stages))
        ):
            return kernel
        kernel = (_fill_vectors if target.moves_words else _fill_words)(kernel)
        kernel = kernel.rewrite(Rewriter(_load_by_word))
        kernel = replace(kernel, stages=_store_by_words(kernel.stages, graph.backing_buffer))
        return kernel.rewrite(renumbering(kernel.axes))

    return graph.each_kernel(pack) if target.is_gpu else graph


def _fill_words(kernel: Kernel) -> Kernel:
    """Unroll the inner axis until accesses step by words, or in a small kernel by vectors."""
    while kernel.can_unroll and 2 * len(kernel.nodes) <= MAX_NODES:
        accesses = dominant_accesses(kernel.stages)
        inner = accesses[0].inner
        if inner is None or not is_worth_specialising(inner.size, kernel.axes):
            break
        steps = [access.strides.get(inner, 0) for access in accesses]
        stored = [step for step, access in zip(steps, accesses, strict=True) if access.is_store]
        # A mere copy has registers to spare for long runs, such as the taps of eight filters.
        is_copy = all(node.op == "load" for node in kernel.nodes)
        short = (is_copy or max(steps) < VECTOR_BYTES) and all(step in (0, 4, 8) for step in stored)
        short &= any(step % VECTOR_BYTES for step in steps)
        by_words = not any(step % WORD_BYTES for step in steps)
        if by_words and not (short and len(kernel.nodes) <= MAX_SMALL_NODES):
            break
        if (unrolled := _in_pairs(kernel, inner)) is None:
            break
        kernel = unrolled
    return kernel


def _fill_vectors(kernel: Kernel) -> Kernel:
    """Unroll the inner axis of each access until it steps by words, and then toward vectors.

    A transpose has two such axes, and a lane then takes a block.
    """
    for goal in WORD_BYTES, 2 * WORD_BYTES, VECTOR_BYTES:
        while kernel.can_unroll and 2 * len(kernel.nodes) <= MAX_NODES:
            choices = (_in_pairs(kernel, axis) for axis in _short_axes(kernel, goal))
            if (unrolled := next(filter(None, choices), None)) is None:
                break
            kernel = unrolled
    return kernel


def _short_axes(kernel: Kernel, goal: int) -> Iterator[Var]:
    """The inner axes along which some access steps by no multiple of `goal` bytes."""
    accesses = dominant_accesses(kernel.stages)
    for axis in dict.fromkeys(access.inner for access in accesses):
        if axis is None or not is_worth_specialising(axis.size, kernel.axes):
            continue
        steps = [(own.strides[axis], own.is_store) for own in accesses if own.inner == axis]
        # Adjacent lanes must fill a sector with each store. Loads find the rest of it in the cache.
        is_wide = any(step >= VECTOR_BYTES * (1 if is_store else 2) for step, is_store in steps)
        if any(step % goal for step, _ in steps) and (goal == WORD_BYTES or not is_wide):
            yield axis


def _in_pairs(kernel: Kernel, axis: Var) -> Kernel | None:
    """The kernel with two positions of the axis to a lane, if its size is even."""
    if axis.size == 2:
        return kernel.unrolled(axis) if len(kernel.axes) > 1 else None
    if not (half := quotient(axis.size, 2)):
        return None
    rewriter, _, pair = splitting(axis, half, 2)
    return kernel.rewrite(rewriter).unrolled(pair)


def _word_of(at: Int, dtype: DType) -> tuple[Int, int] | None:
    """The word that holds an element and the element's place in it, if that place is constant."""
    count = WORD_BYTES // dtype.itemsize
    moving, offset = split_constant(at)
    if count < 2 or isinstance(moving, int) or divisor(moving) % count:
        return None
    return floordiv(moving, count) + offset // count, offset % count


def _load_by_word(node: Node) -> Node | None:
    """A narrow load as a load of its word and a shift.

    A storage starts on a word, so the rest of the word is there to be read, if only as junk.
    """
    if node.op != "load" or not (word := _word_of(node.detail.at, node.dtype)):
        return None
    at, place = word
    bits = load(node.detail.value, INT32, at, node.detail.mask)
    bits = apply("shr", bits, 8 * node.dtype.itemsize * place) if place else bits
    return bits.to(_INTEGERS[node.dtype.itemsize]).bitcast(node.dtype)


def _store_by_words(
    stages: tuple[Stage, ...], backing_buffer: Callable[[Value], Value]
) -> tuple[Stage, ...]:
    """The stages, with each set of narrow stores that fills a word merged into the last of them."""
    words: dict[Any, dict[int, Stage]] = {}
    for stage in stages:
        dtype = stage.expr.dtype
        if word := _word_of(stage.at, dtype):
            key = word[0], dtype, backing_buffer(stage.value), frozenset(stage.axes)
            words.setdefault(key, {})[word[1]] = stage
    result: dict[Stage, Stage] = {stage: stage for stage in stages}
    for (at, dtype, *_), parts in words.items():
        if len(parts) * dtype.itemsize == WORD_BYTES:
            fields = (_shifted_into_place(stage.expr, place) for place, stage in parts.items())
            *others, last = parts.values()
            result[last] = replace(last, at=at, expr=functools.reduce(Node.__or__, fields))
            for stage in others:
                del result[stage]
    return tuple(result.values())


def _shifted_into_place(element: Node, place: int) -> Node:
    size = element.dtype.itemsize
    bits = element if element.dtype is BOOL else element.bitcast(_INTEGERS[size])
    bits = bits.to(INT32) & (256**size - 1)
    return apply("shl", bits, 8 * size * place) if place else bits
