"""Loads and stores.

Neighbours that one lane touches, such as the channels of a pixel, would each be a strided access.
So they are one *run*, with an axis more than the tile has.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.indexing import Indexer
from ruda_fusion.ir.dtypes import BOOL, DType
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Access, Node
from ruda_fusion.ir.target import VECTOR_BYTES
from ruda_fusion.symbolic import Var, affine, divisor, power_above, split_constant

LONGEST_RUN = 16


class Accesses:
    def __init__(
        self, kernel: Kernel, arguments: KernelArguments, body: Body, indexer: Indexer
    ) -> None:
        self._kernel, self._arguments, self._body, self._indexer = kernel, arguments, body, indexer
        # The loads in each aligned vector, by their places in it.
        self._vectors: dict[Any, dict[int, Node]] = {}
        for node in kernel.loads:
            vector, place = _vector_of(node)
            self._vectors.setdefault(vector, {})[place] = node
        # The longest run in each buffer, in bytes.
        self._runs: dict[str, int] = {}
        self._itemsizes: dict[str, int] = {}
        self._tile_has_runs = False
        # Each thread then takes one lane of the loop, in every row.
        self._loop_leads = [dim.mode for dim in indexer.tensor_dims] == ["loop", "grid"]

    def load(self, node: Node) -> str:
        vector, _ = _vector_of(node)
        members = self._vectors[vector]
        if len(members) == 1 or all(dim.block == 1 for dim in self._indexer.spanned(node.axes)):
            text = f"tl.load({', '.join(self._operands(node.detail, node.dtype, node.axes))})"
            return f"{text} != 0" if node.dtype is BOOL else text
        access, dtype, length = vector
        loaded = f"tl.load({', '.join(self._operands(access, dtype, node.axes, length))})"
        parts = self._split(f"{loaded} != 0" if dtype is BOOL else loaded, node.axes, length)
        self._body.names.update({member: parts[place] for place, member in members.items()})
        return self._body.names[node]

    def store(self, stages: Sequence[Stage]) -> None:
        home = self._arguments.backing_buffer
        read = {home(node.detail.value) for node in self._kernel.loads}
        if any(home(stage.value) in read for stage in stages):
            # The thread that stores an element need not be the one that loads it.
            self._body.add("tl.debug_barrier()")
        for run in self._in_runs(stages):
            first, dtype = run[0], run[0].expr.dtype
            values = [self._body.names[s.expr] + ".to(tl.int8)" * (dtype is BOOL) for s in run]
            access = Access(first.value, first.at, ())
            address, *mask = self._operands(access, dtype, first.axes, len(run))
            self._body.add(
                f"tl.store({', '.join([address, self.join(values, first.axes), *mask])})"
            )

    def alignments(self) -> dict[str, int]:
        """What Triton is told of each buffer's address, which bounds its vectors.

        Accesses whose vectors span different numbers of lanes meet through shared memory. So no
        vector spans more than one of the widest store does, or beside a run more than one lane.
        """
        kernel = self._kernel
        indices = [stage.at for stage in kernel.stages] + [n.detail.at for n in kernel.loads]
        inner = {axis for at in indices for axis, step in affine(at).items() if step == 1}
        transposed = len(set(self._indexer.spanned(inner)) & set(self._indexer.tensor_dims)) > 1
        spanning = [s.expr.dtype.itemsize for s in kernel.stages if len(s.axes) == len(kernel.axes)]
        lanes = 1 if self._tile_has_runs else VECTOR_BYTES // max(spanning, default=1)
        if self._loop_leads:
            transposed, lanes = False, 1
        return {
            name: min(
                self._runs.get(name, size * (VECTOR_BYTES if transposed else lanes)), VECTOR_BYTES
            )
            for name, size in self._itemsizes.items()
        }

    def _in_runs(self, stages: Sequence[Stage]) -> list[list[Stage]]:
        """A kernel's stores never overlap, so their order is free."""
        families: dict[Any, dict[int, Stage]] = {}
        for stage in stages:
            moving, offset = split_constant(stage.at)
            key = (
                self._arguments.backing_buffer(stage.value),
                stage.expr.dtype,
                moving,
                frozenset(stage.axes),
            )
            families.setdefault(key, {})[offset] = stage
        longest = LONGEST_RUN if self._indexer.tensor_dims else 1
        runs: list[list[Stage]] = []
        for family in families.values():
            for offset in sorted(family):
                if offset - 1 not in family or len(runs[-1]) == longest:
                    runs.append([])
                runs[-1].append(family[offset])
        return runs

    def _operands(
        self, access: Access, dtype: DType, axes: Iterable[Var], count: int = 1
    ) -> list[str]:
        """The addresses of `count` elements for each lane, and their mask if they need one."""
        dims = self._indexer.spanned(axes)
        buffer = self._arguments.buffer(access.value, dtype)
        self._itemsizes[buffer] = dtype.itemsize
        offsets = f"({self._indexer.address(access.at, dims)})"
        masks = [inside] if (inside := self._indexer.conditions(dims, access.mask)) else []
        if self._loop_leads and count == 1 and set(self._indexer.tensor_dims) <= set(dims):
            # Triton lays threads along runs. Its vectors are bounded by `alignments` all the same.
            offsets = f"tl.max_contiguous({offsets}, [2, 1])"
        if count > 1:
            length, shape = power_above(count), self._indexer.shape(dims)
            self._runs[buffer] = max(self._runs.get(buffer, 0), length * dtype.itemsize)
            self._tile_has_runs |= math.prod(shape) == self._kernel.lanes
            places = f"tl.arange(0, {length})"
            offsets = f"(tl.expand_dims({offsets}, -1) + {places})"
            masks = [f"tl.expand_dims(tl.broadcast_to({mask}, {shape}), -1)" for mask in masks]
            masks += [f"({places} < {count})"] * (count < length)
        return [f"{buffer} + {offsets}", *[" & ".join(masks)] * bool(masks)]

    def _split(self, text: str, axes: Iterable[Var], length: int) -> list[str]:
        """A name for each place of a run."""
        body, depth = self._body, length.bit_length() - 1
        shape = self._indexer.shape(self._indexer.spanned(axes))
        parts = [body.assign(f"tl.reshape({text}, {shape + [2] * depth})")]
        for _ in range(depth):
            halves = [(body.fresh(), body.fresh()) for _ in parts]
            for part, (even, odd) in zip(parts, halves, strict=True):
                body.add(f"{even}, {odd} = tl.split({part})")
            parts = [even for even, _ in halves] + [odd for _, odd in halves]
        return parts

    def join(self, values: list[str], axes: Iterable[Var]) -> str:
        """The inverse of `_split`. The places past the last value hold junk."""
        if len(values) == 1:
            return values[0]
        length, shape = power_above(len(values)), self._indexer.shape(self._indexer.spanned(axes))
        parts = [self._body.assign(f"tl.broadcast_to({value}, {shape})") for value in values]
        parts += parts[-1:] * (length - len(parts))
        while half := len(parts) // 2:
            pairs = zip(parts[:half], parts[half:], strict=True)
            parts = [self._body.assign(f"tl.join({low}, {high})") for low, high in pairs]
        return f"tl.reshape({parts[0]}, {[*shape, length]})"


def _vector_of(node: Node) -> tuple[tuple[Access, DType, int], int]:
    """The aligned vector that holds a load's element, with its length, and the place in it."""
    moving, offset = split_constant(node.detail.at)
    length = math.gcd(divisor(moving), VECTOR_BYTES // node.dtype.itemsize) if node.axes else 1
    start = node.detail._replace(at=node.detail.at - offset % length)
    return (start, node.dtype, length), offset % length
