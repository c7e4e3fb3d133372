"""Chooses how a shader declares each buffer: as words, vectors of words, or atomic words.

A driver checks the bounds of each access by itself, and so never merges adjacent ones. A buffer is
therefore an array of vectors wherever a lane uses most of an aligned vector.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.target import WORD_BYTES
from ruda_fusion.symbolic import Int, divisor, floordiv, split_constant


class BufferForm(NamedTuple):
    """The type of a buffer's items."""

    # The words in one item.
    width: int = 1
    is_atomic: bool = False

    @property
    def item(self) -> str:
        return (
            "atomic<u32>" if self.is_atomic else "u32" if self.width == 1 else f"vec{self.width}u"
        )

    def place_of(self, at: Int, dtype: DType) -> tuple[Int, int] | None:
        """The item that holds an element, and its first byte there, if that byte is constant."""
        size = self.width * WORD_BYTES
        moving, offset = split_constant(at * dtype.itemsize)
        if divisor(moving) % size:
            return None
        return floordiv(moving, size) + offset // size, offset % size


def buffer_forms(
    loads: Iterable[Node], parts: Sequence[Kernel], backing: Callable[[Value], Value]
) -> defaultdict[Value, BufferForm]:
    """The form of each backing buffer, for a launch with these loads and parts."""
    read = defaultdict[Value, list[Node]](list)
    written = defaultdict[Value, list[tuple[Kernel, Stage]]](list)
    for node in loads:
        read[backing(node.detail.value)].append(node)
    for part in parts:
        for stage in part.stages:
            written[backing(stage.value)].append((part, stage))
    forms = defaultdict[Value, BufferForm](BufferForm)
    forms.update({value: _form_to_read(own) for value, own in read.items()})
    forms.update({value: _form_to_write(own) for value, own in written.items()})
    return forms


def _form_to_read(loads: Sequence[Node]) -> BufferForm:
    """Any word can be read from a vector, so one load that gains is reason enough."""
    accesses = [(node.detail.at, node.dtype, None) for node in loads]
    for form in BufferForm(4), BufferForm(2):
        if any(2 * count > form.width for count in _words_used(form, accesses)):
            return form
    return BufferForm()


def _form_to_write(stores: Sequence[tuple[Kernel, Stage]]) -> BufferForm:
    """Writing a part of a word or of a vector may write all of it, and race with another lane."""
    if any(stage.combine or stage.expr.dtype.itemsize < WORD_BYTES for _, stage in stores):
        return BufferForm(is_atomic=True)
    accesses = [(own.at, own.expr.dtype, (part, frozenset(own.axes))) for part, own in stores]
    for form in BufferForm(4), BufferForm(2):
        if all(count == form.width for count in _words_used(form, accesses)):
            return form
    return BufferForm()


def _words_used(form: BufferForm, accesses: Iterable[tuple[Int, DType, Hashable]]) -> list[int]:
    """For each item that is accessed, how many of its words are. An unaligned access gives a zero.

    Each access has a scope, and only those of one scope count together.
    """
    items = defaultdict[Hashable, set[int]](set)
    for at, dtype, scope in accesses:
        if (place := form.place_of(at, dtype)) is None:
            items[None] = set()
        else:
            item, first = place
            used = range(first, first + dtype.itemsize)
            items[item, scope].update(byte // WORD_BYTES for byte in used)
    return [len(words) for words in items.values()]
