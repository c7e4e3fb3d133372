"""Writes a tile's loads and stores.

One lane may touch several adjacent elements, such as the channels of a pixel. Taken one by one,
each would be a strided access. So they are coalesced into a *run*: a single load or store whose
tensor has one more axis than the tile.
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

# The most elements of one lane that are stored as one run.
MAX_RUN_LENGTH = 16


class Accesses:
    """Writes the loads and stores of one kernel, and derives its alignment hints from them."""

    def __init__(
        self, kernel: Kernel, arguments: KernelArguments, body: Body, indexer: Indexer
    ) -> None:
        self._kernel, self._arguments, self._body, self._indexer = kernel, arguments, body, indexer
        # For each aligned vector of memory, the loads that fall in it, by their place.
        self._vectors: dict[Any, dict[int, Node]] = {}
        for node in kernel.loads:
            vector, place = _vector_of(node)
            self._vectors.setdefault(vector, {})[place] = node
        # The longest run in each buffer, in bytes.
        self._run_bytes: dict[str, int] = {}
        self._itemsizes: dict[str, int] = {}
        self._tile_has_runs = False
        # Whether the loop is the tensors' first axis, and the rows their second. Each thread then
        # takes one lane of the loop, in every row.
        self._loop_leads = [dim.mode for dim in indexer.tensor_dims] == ["loop", "grid"]

    def load(self, node: Node) -> str:
        """Return a load's expression. Loading a run also names the other loads in its vector."""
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
        backing_buffer = self._arguments.backing_buffer
        read = {backing_buffer(node.detail.value) for node in self._kernel.loads}
        if any(backing_buffer(stage.value) in read for stage in stages):
            # The store is in place, and another thread may still have to load the old element.
            self._body.add("tl.debug_barrier()")
        for stage in (stage for stage in stages if stage.combine):
            self._accumulate(stage)
        for run in self._in_runs([stage for stage in stages if not stage.combine]):
            first, dtype = run[0], run[0].expr.dtype
            cast = ".to(tl.int8)" if dtype is BOOL else ""
            values = [self._body.names[stage.expr] + cast for stage in run]
            access = Access(first.value, first.at, ())
            address, *mask = self._operands(access, dtype, first.axes, len(run))
            self._body.add(
                f"tl.store({', '.join([address, self.join(values, first.axes), *mask])})"
            )

    def _accumulate(self, stage: Stage) -> None:
        access = Access(stage.value, stage.at, ())
        address, *mask = self._operands(access, stage.expr.dtype, stage.axes)
        operands = ", ".join([address, self._body.names[stage.expr], *mask])
        # Nothing reads the result before the kernel ends, so the atomics need no ordering.
        self._body.add(f'tl.atomic_{stage.combine}({operands}, sem="relaxed")')

    def alignments(self) -> dict[str, int]:
        """Return the alignment in bytes to declare for each buffer, which limits its vectors.

        If two accesses have vectors of different numbers of lanes, Triton converts between their
        layouts through shared memory. So we declare less than the true alignment. No vector then
        has more lanes than that of the store with the widest elements, or more than one lane if the
        tile has runs.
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
                self._run_bytes.get(name, size * (VECTOR_BYTES if transposed else lanes)),
                VECTOR_BYTES,
            )
            for name, size in self._itemsizes.items()
        }

    def _in_runs(self, stages: Sequence[Stage]) -> list[list[Stage]]:
        """Group stores to adjacent elements. A kernel's stores never overlap, so order is free."""
        groups: dict[Any, dict[int, Stage]] = {}
        for stage in stages:
            moving, offset = split_constant(stage.at)
            key = (
                self._arguments.backing_buffer(stage.value),
                stage.expr.dtype,
                moving,
                frozenset(stage.axes),
            )
            groups.setdefault(key, {})[offset] = stage
        max_length = MAX_RUN_LENGTH if self._indexer.tensor_dims else 1
        runs: list[list[Stage]] = []
        for group in groups.values():
            for offset in sorted(group):
                if offset - 1 not in group or len(runs[-1]) == max_length:
                    runs.append([])
                runs[-1].append(group[offset])
        return runs

    def _operands(
        self, access: Access, dtype: DType, axes: Iterable[Var], count: int = 1
    ) -> list[str]:
        """Return the pointers to `count` elements for each lane, and their mask if any."""
        dims = self._indexer.spanned(axes)
        buffer = self._arguments.buffer(access.value, dtype)
        self._itemsizes[buffer] = dtype.itemsize
        offsets = f"({self._indexer.address(access.at, dims)})"
        masks = [inside] if (inside := self._indexer.conditions(dims, access.mask)) else []
        if self._loop_leads and count == 1 and set(self._indexer.tensor_dims) <= set(dims):
            # Triton lays its threads along the axis that it takes to be contiguous. The claim
            # widens no vector, since `alignments` limits those.
            offsets = f"tl.max_contiguous({offsets}, [2, 1])"
        if count > 1:
            length, shape = power_above(count), self._indexer.shape(dims)
            self._run_bytes[buffer] = max(self._run_bytes.get(buffer, 0), length * dtype.itemsize)
            self._tile_has_runs |= math.prod(shape) == self._kernel.lanes
            places = f"tl.arange(0, {length})"
            offsets = f"(tl.expand_dims({offsets}, -1) + {places})"
            masks = [f"tl.expand_dims(tl.broadcast_to({mask}, {shape}), -1)" for mask in masks]
            if count < length:
                masks.append(f"({places} < {count})")
        pointers = f"{buffer} + {offsets}"
        return [pointers, " & ".join(masks)] if masks else [pointers]

    def _split(self, text: str, axes: Iterable[Var], length: int) -> list[str]:
        """Split a loaded run into its elements, and return their names."""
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
        """Join values into a run, which is padded to a power of two. This undoes `_split`."""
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
    """Return the aligned vector around a load, as (start, type, length), and the load's place."""
    moving, offset = split_constant(node.detail.at)
    length = math.gcd(divisor(moving), VECTOR_BYTES // node.dtype.itemsize) if node.axes else 1
    start = node.detail._replace(at=node.detail.at - offset % length)
    return (start, node.dtype, length), offset % length
