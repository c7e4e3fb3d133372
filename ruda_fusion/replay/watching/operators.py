"""What Python's operators read and write. `name` is as in the module `operator`, such as `iadd`."""

import operator
from typing import Any

from torch import Tensor

from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.sizes.marks import NUMBERS
from ruda_fusion.replay.watching import kinds
from ruda_fusion.replay.watching.calls import Calls
from ruda_fusion.replay.watching.containers import items_of
from ruda_fusion.replay.watching.kinds import ATOMS, container_of
from ruda_fusion.replay.watching.state import OlderState

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# CPython has one object for each of these, so equal ones are identical.
_SHARED_INTEGERS = range(-5, 257)


def operate(calls: Calls, name: str, operands: tuple[Any, ...]) -> None:
    containers, left, right = calls.containers, operands[0], operands[-1]
    base, plain = container_of(type(left)), name if name == "invert" else name.removeprefix("i")
    if _follow_numbers(calls.state, plain, operands) or _follow_tensors(calls, name, operands):
        return
    if isinstance(left, str | bytes) and plain == "mod":
        calls.describe(right)
    elif base is list and name == "iadd":
        containers.append_to(left)
        containers.read_shallowly(right)
    elif base in (list, tuple) and plain == "add":
        containers.read_shallowly(left)
        containers.read_shallowly(right)
    elif base in (list, tuple) and name in ("eq", "ne") and base is container_of(type(right)):
        _compare_items(calls, left, right)
    else:
        containers.read_deeply(*operands)
        if base and name != plain:
            containers.rewrite(left)


def _follow_numbers(state: OlderState, name: str, operands: tuple[Any, ...]) -> bool:
    function, kinds_given = getattr(operator, f"__{name}__"), {*map(type, operands)}
    if name in _COMPARISONS and kinds_given <= {*NUMBERS}:
        state.marks.test(function, *operands)
        return True
    is_never_equal = name in ("eq", "ne") and kinds_given <= {*NUMBERS, str, type(None)}
    return is_never_equal or (kinds_given <= {*NUMBERS} and state.marks.follow(function, operands))


def _follow_tensors(calls: Calls, name: str, operands: tuple[Any, ...]) -> bool:
    tensors = [own for own in operands if issubclass(type(own), Tensor)]
    if not tensors or len(tensors) + sum(type(own) in NUMBERS for own in operands) < len(operands):
        return False
    special = f"__{name}__" if operands[0] is tensors[0] else f"__r{name.removeprefix('i')}__"
    if kinds.is_in_python(type(tensors[0]), special):
        calls.containers.read_operands(*operands)
    else:
        calls.call_operator(getattr(operator, f"__{name}__"), operands, {})
    return True


def _compare_items(calls: Calls, left: Any, right: Any) -> None:
    """Two sequences, such as shapes, are equal or not."""
    calls.containers.read_shallowly(left)
    calls.containers.read_shallowly(right)
    for pair in zip(items_of(left), items_of(right), strict=False):
        if not _follow_numbers(calls.state, "eq", pair):
            calls.containers.read_deeply(*pair)


def compare_identity(state: OlderState, left: Any, right: Any, is_negated: bool) -> None:
    kind = type(left)
    if kind is not type(right) or kind in kinds.SINGLETONS:
        return
    if state.marks.has(left) or state.marks.has(right):
        return _compare_marked(state, left, right, is_negated)
    for value in (left, right):
        if kind in kinds.EQUATABLE:
            if left == right or left != left:
                state.insist_on(value)
        elif kind in ATOMS:
            raise Uncapturable(f"it asks whether two {kind.__name__}s are one object")
        elif older := state.find(value):
            state.register_of(older)


def _compare_marked(state: OlderState, left: Any, right: Any, is_negated: bool) -> None:
    """The program must get the answer for the numbers that these have replaced."""
    marks = state.marks
    answer = (marks.unmarked(left) is marks.unmarked(right)) != is_negated
    marks.after_instruction(lambda _: answer)
    marks.test(operator.eq, left, right)
    if left == right and type(left) is int and left in _SHARED_INTEGERS:
        marks.pin(left, right)
    elif left == right or left != left:
        marks.has_used_identity = True
