"""Guards, as a program for the engine's small register machine (`engine/cpp/guards.h`).

Each instruction loads one object, mostly from the object of an earlier instruction, and checks it.
For `self.config.eps`, where `self` is the first argument, the program is:

    0  ROOT 1                    TYPE tuple      args
    1  INDEX 0 of 0              TYPE Model      self
    2  INSTANCE_DICT of 1        TYPE dict
    3  ITEM "config" of 2        TYPE Config
    4  INSTANCE_DICT of 3        TYPE dict
    5  ITEM "eps" of 4           EQUAL 1e-05

So no guard depends on the identity of an object, and none keeps an object alive. What identity can
decide is guarded too: an object that was reached twice must be the `SAME` again, and all those that
pass a `TYPE` check must be distinct.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import Storages
from ruda_fusion.replay.guards.abstract_classes import AbstractAnswers
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.replay.sizes.formulas import FoundFloat, bind
from ruda_fusion.replay.sizes.symbols import CallSymbols
from ruda_fusion.symbolic import Int
from ruda_fusion.symbolic.postfix import SizeProgram, compile_program
from ruda_fusion.trace.events import Reason

MAX_INSTRUCTIONS = 200_000
# What `check` returns if all holds but a condition on the symbols.
_OTHER_NUMBERS = -2


class _Marker:
    """A value that no program has."""


# What a load gives where there is no such item or attribute.
MISSING = _Marker()
# An argument that is not known. Every guard that depends on it passes.
UNKNOWN = _Marker()


class Load(IntEnum):
    """Where an instruction's object comes from."""

    # The function, the arguments or the keywords of the call, by the operand.
    ROOT = 0
    # The operand itself. It belongs to the source, a class that an earlier instruction has checked.
    CONSTANT = 1
    INSTANCE_DICT = 2
    # The source is a dict, and the operand a key.
    ITEM = 3
    # The source is a list or a tuple.
    INDEX = 4
    # An attribute that C code provides, such as a slot. The operand is its descriptor or its name.
    ATTRIBUTE = 5
    # The result of `operand(source)`, or of `operand()`. The operand is written in C, and only
    # reads.
    APPLY = 6
    ASK = 7


class Demand(IntEnum):
    """What an instruction demands of its object."""

    # Only that there is one.
    NOTHING = 0
    IS = 1
    # The same type and an equal value. Floats must have the same bits.
    EQUAL = 2
    # The object of the instruction `number`.
    SAME = 3
    TYPE = 4
    # The expected class, at the version `number`, which changes with any of its attributes.
    CLASS = 5
    # Any integer. Like the free words of signatures, it is an input of the size program.
    INTEGER = 6
    # As `EQUAL`, to the object of the instruction `number`.
    ALIKE = 7


@dataclass(slots=True)
class Instruction:
    """One load and its checks.

    `expected` is an object's address, and so is `operand` unless it is an index.
    """

    load: Load
    source: int
    # How the object is written after its source, as in `.weight` or `[0]`.
    label: str
    operand: int = 0
    check: Demand = Demand.NOTHING
    expected: int = 0
    number: int = 0
    # The length of a container, unless it is negative.
    length: int = -1
    # What `describe_tensor` must say of a tensor. A size or a stride that is free is inverted.
    signature: Sequence[int] = ()


class WindowMember(NamedTuple):
    """An input tensor, by its instruction, and its place in a window."""

    source: int
    offset_bytes: int
    # The position of the window's first member with the same version counter.
    family: int


class InputWindow(NamedTuple):
    """The bytes of a storage that some input tensors view. It may lie anywhere in any storage."""

    slot: int
    nbytes: Int
    is_written: bool
    members: Sequence[WindowMember]


@dataclass
class GuardWriter:
    """A program while it is being written. A register is the position of an instruction."""

    instructions: list[Instruction] = field(default_factory=list)
    windows: Sequence[InputWindow] = ()
    slot_count: int = 0
    # The registers whose objects a replay needs.
    exported: list[int] = field(default_factory=list)
    # The objects behind addresses. None of them is a part of the program's state.
    kept: list[Any] = field(default_factory=list)
    # By register: what the numbers that it leaves free must be, in terms of the symbols.
    varying: dict[int, Sequence[Int]] = field(default_factory=dict)
    abstract_answers: AbstractAnswers = field(default_factory=AbstractAnswers)
    # The register of their guard, if the call has asked for any.
    abstract_guard: int | None = None
    missing = MISSING
    unknown = UNKNOWN

    def add(self, load: Load, source: int, operand: Any, label: str) -> int:
        """Append an instruction that checks nothing yet, and return its register."""
        if len(self.instructions) >= MAX_INSTRUCTIONS:
            raise Uncapturable("it reads too much state")
        instruction = Instruction(load, source, label, id(operand))
        if load is Load.ROOT or load is Load.INDEX:
            instruction.operand = operand
        elif load is not Load.CONSTANT and not isinstance(operand, type):
            self.kept.append(operand)
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def expect(self, register: int, check: Demand, expected: Any, number: int = 0) -> None:
        """A class is not kept alive: a `CLASS` check must come before any other use of it."""
        instruction = self.instructions[register]
        instruction.check, instruction.expected, instruction.number = check, id(expected), number
        if not isinstance(expected, type):
            self.kept.append(expected)

    def guard_abstract_answers(self) -> AbstractAnswers:
        if self.abstract_guard is None:
            token = self.add(Load.ASK, 0, abc.get_cache_token, "what an abstract class includes")
            is_known = self.abstract_answers.tokens.__contains__
            self.abstract_guard = self.add(Load.APPLY, token, is_known, "")
            self.expect(self.abstract_guard, Demand.IS, True)
        return self.abstract_answers

    def place_of(self, register: int) -> tuple[str, ...]:
        """How an instruction's object is reached. Other recordings reach theirs in the same way."""
        labels, own = [], self.instructions[register]
        while own.load not in (Load.ROOT, Load.ASK):
            labels.append(own.label or str(own.operand if own.load is Load.INDEX else ""))
            own = self.instructions[own.source]
        return own.label, *reversed(labels)

    def finish_sizes(self, symbols: CallSymbols, export: Callable[[int], int]) -> None:
        """No symbol may be pinned after this. `export` gives a register's place in `exported`."""
        self.symbols, self.conditions = symbols, symbols.solve()
        self.formulas = [
            step._replace(source=export(step.source)) if isinstance(step, FoundFloat) else step
            for step in symbols.formulas.steps
        ]

    @property
    def size_program(self) -> SizeProgram:
        """From the numbers that are free to the bytes of each window, and then each symbol."""
        symbols, settled = self.symbols.guards.positions, self.symbols.settled
        given = [size for register in sorted(self.varying) for size in self.varying[register]]
        positions = {symbol: given.index(symbol.expr) for symbol in symbols}
        wanted = [*(own.nbytes for own in self.windows), *(symbol.expr for symbol in symbols)]
        pattern = list(map(settled, given))
        return compile_program(positions, pattern, self.conditions, map(settled, wanted))


class Found(NamedTuple):
    """What the guards have found in one call."""

    objects: list[Any]
    storages: Storages
    binding: Binding


class GuardProgram:
    """A finished program."""

    def __init__(self, writer: GuardWriter) -> None:
        self._check = binary.module.GuardProgram(writer).check
        self._formulas, self._pinned_at = writer.formulas, writer.symbols.pinned_at
        self._abstract_guard, self._abstract = writer.abstract_guard, writer.abstract_answers
        self._paths = [(own.load, own.source, own.label) for own in writer.instructions]

    def __len__(self) -> int:
        return len(self._paths)

    def check(self, function: Any, args: Any, kwargs: Any) -> Found | int:
        """What a replay needs, or else a number for `explain`."""
        found = self._check(function, args, kwargs)
        if found == self._abstract_guard and self._abstract.renew():
            found = self._check(function, args, kwargs)
        if isinstance(found, int):
            return found
        objects, storages, sizes = found
        binding = bind(self._formulas, sizes, objects) if self._formulas else Binding(sizes)
        return _OTHER_NUMBERS if binding is None else Found(objects, storages, binding)

    def explain(self, failed: int) -> str:
        if failed == _OTHER_NUMBERS and self._pinned_at:
            text = f"it depends on the exact value of a number that changes, at {self._pinned_at}"
            return Reason(text, self._pinned_at, "Pass it as a tensor, or pad to a few sizes.")
        if failed == _OTHER_NUMBERS:
            return "a size or another number has left the range that was recorded"
        if failed < 0:
            return "its tensors share memory in another way"
        path, load = "", None
        while load not in (Load.ROOT, Load.ASK):
            load, failed, label = self._paths[failed]
            path = label + path
            if label.isidentifier():  # a variable
                break
        # The guards reach a module through its bound method, which the user never wrote.
        return f"{path.replace('self.__self__', 'self')} has changed"
