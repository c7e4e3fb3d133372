"""What each of CPython's instructions does with its operands, in the same terms for every version.

An instruction is *quiet* if it only moves references about, and else it is an *event*, which the
tracer reports to a method of the frame's listener. For example, `LOAD_ATTR weight` becomes
`listener.load_attribute("weight", top of the stack)`. Any other instruction is the event `unknown`.
"""

import dis
import functools
import gc
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple

from ruda_fusion.engine import binary

_VERSION = sys.version_info[:2]
IS_KNOWN = (
    sys.implementation.name == "cpython"
    and (3, 10) <= _VERSION <= (3, 14)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
# These versions do not store the stack pointer for a tracer, so the depths are computed here.
_COMPUTES_DEPTHS = _VERSION in ((3, 12), (3, 13))


class Event(NamedTuple):
    """A call of the listener's `method`, with `argument` and then some of the frame's slots."""

    method: str
    argument: Any
    # The slots are the variables, and then the stack. A negative index counts from its top. Empty
    # slots, such as the one beside a function that is called, are left out.
    first: int
    count: int  # type: ignore[assignment]
    # Whether it is quiet if every operand is None, a number or a string.
    ignores_atoms: bool


class Listing(NamedTuple):
    """A code object as the tracer reads it. The sequences have an item for each two bytes."""

    events: list[Event | None]
    # The slot at the top of the stack before each instruction, or None if it may be empty.
    tops: list[int | None]
    # One of the four numbers below.
    flows: bytes
    variable_count: int


_GOES_ON, _JUMPS, _CALLS, _STORES_TWO = range(4)

_QUIET = """
    NOP RESUME CACHE EXTENDED_ARG NOT_TAKEN PRECALL KW_NAMES PUSH_NULL POP_TOP POP_ITER END_FOR
    COPY SWAP DUP_TOP DUP_TOP_TWO ROT_TWO ROT_THREE ROT_FOUR ROT_N
    LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR
    LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST
    DELETE_FAST MAKE_CELL COPY_FREE_VARS LOAD_CLOSURE SET_FUNCTION_ATTRIBUTE
    BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_ABSOLUTE
    POP_JUMP_IF_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    RETURN_VALUE RETURN_CONST YIELD_VALUE RETURN_GENERATOR GEN_START END_SEND CLEANUP_THROW
    FOR_ITER SEND YIELD_FROM
    SETUP_FINALLY POP_BLOCK PUSH_EXC_INFO POP_EXCEPT RERAISE WITH_EXCEPT_START
"""
# For each method of the listener: the number of operands, and the instructions.
_EVENTS = [
    ("load_global", 0, "LOAD_GLOBAL"),
    ("store_global", 0, "STORE_GLOBAL"),
    ("delete_global", 0, "DELETE_GLOBAL"),
    ("load_attribute", 1, "LOAD_ATTR LOAD_METHOD IMPORT_FROM"),
    ("load_from_super", 3, "LOAD_SUPER_ATTR"),
    ("store_attribute", 1, "STORE_ATTR"),
    ("delete_attribute", 1, "DELETE_ATTR"),
    ("load_item", 2, "BINARY_SUBSCR"),
    ("store_item", 3, "STORE_SUBSCR"),
    ("delete_item", 2, "DELETE_SUBSCR"),
    ("load_slice", 3, "BINARY_SLICE"),
    ("store_slice", 4, "STORE_SLICE"),
    ("contains", 2, "CONTAINS_OP"),
    ("compare_identity", 2, "IS_OP"),
    ("test", 1, "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
    ("test", 1, "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE"),
    ("test", 1, "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE"),
    ("iterate", 1, "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND GET_LEN"),
    ("merge", 1, "DICT_MERGE DICT_UPDATE"),
    ("inspect", 1, "SET_ADD SET_UPDATE"),
    ("inspect", 1, "CHECK_EXC_MATCH JUMP_IF_NOT_EXC_MATCH"),
    ("format", 1, "FORMAT_SIMPLE CONVERT_VALUE"),
    ("format", 2, "FORMAT_WITH_SPEC"),
    ("enter_context", 1, "BEFORE_WITH SETUP_WITH LOAD_SPECIAL"),
    ("import_module", 2, "IMPORT_NAME"),
]
_SIMPLE_EVENTS = {
    name: (method, count) for method, count, names in _EVENTS for name in names.split()
}
_QUIET_NAMES = frozenset(_QUIET.split())
_CELL_EVENTS = {
    "LOAD_DEREF": "load_cell",
    "STORE_DEREF": "store_cell",
    "DELETE_DEREF": "delete_cell",
}
# The event `operate` names each operator as the module `operator` does.
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
# Each binary operator's sign, the end of its instruction's name in 3.10, and its own name.
_BINARY = {
    spelling: row.split()[-1]
    for row in """
        + ADD add, - SUBTRACT sub, * MULTIPLY mul, / TRUE_DIVIDE truediv, % MODULO mod,
        // FLOOR_DIVIDE floordiv, ** POWER pow, @ MATRIX_MULTIPLY matmul, << LSHIFT lshift,
        >> RSHIFT rshift, & AND and, | OR or, ^ XOR xor
        """.split(",")
    for spelling in row.split()[:2]
}
_IGNORING_ATOMS = ("test", "inspect", "operate", "format", "iterate", "contains", "load_item")
_JUMP_OPCODES = {*dis.hasjrel, *dis.hasjabs}
_FINAL = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)


def is_debugged() -> bool:
    """Whether a debugger or a coverage tool must see every line that runs."""
    if sys.gettrace() is not None:
        return True
    tools: Any = getattr(sys, "monitoring", None)
    return bool(tools and (tools.get_tool(tools.DEBUGGER_ID) or tools.get_tool(tools.COVERAGE_ID)))


def is_at_an_operator(frame: FrameType) -> bool:
    """Whether the frame's running instruction is a binary operator, as in `a + b`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("BINARY_")


def first_argument(frame: FrameType) -> Any:
    """The first argument of a frame that is being traced, or None."""
    if frame.f_code.co_argcount:
        return _argument(frame, 0)
    return next(iter(arguments_of_wrapper(frame)), None)


def arguments_of_wrapper(frame: FrameType) -> tuple[Any, ...]:
    """The `*args` of a frame that is being traced, as a decorator's wrapper takes them."""
    code = frame.f_code
    position = code.co_argcount + code.co_kwonlyargcount
    rest = _argument(frame, position) if code.co_flags & inspect.CO_VARARGS else None
    return rest if type(rest) is tuple else ()


def _argument(frame: FrameType, position: int) -> Any:
    code = frame.f_code
    if (name := code.co_varnames[position]) not in code.co_cellvars:
        return binary.module.frame_slot(frame, position)
    cell = binary.module.frame_slot(frame, _variables(code).index(name, _VERSION == (3, 10)))
    return next(iter(gc.get_referents(cell)), None) if type(cell) is CellType else cell


@functools.lru_cache(maxsize=4096)
def listing_of(code: CodeType) -> Listing:
    instructions, length = list(dis.get_instructions(code)), len(code.co_code) // 2
    variables = _variables(code)
    depths = _stack_depths(code, instructions) if _COMPUTES_DEPTHS else {}
    events: list[Event | None] = [None] * length
    tops: list[int | None] = [None] * length
    flows, keywords, start = bytearray(length), (), None
    for previous, own in zip([None, *instructions], instructions, strict=False):
        at, depth = own.offset // 2, depths.get(own.offset, 0)
        top = len(variables) + depth if _COMPUTES_DEPTHS else 0
        if depth or (not _COMPUTES_DEPTHS and previous and _leaves_a_result(previous, own)):
            tops[at] = top - 1
        # Before 3.12, an instruction with a large argument is reported at its first prefix.
        start = at if start is None or _VERSION >= (3, 12) else start
        if own.opname == "EXTENDED_ARG":
            continue
        if own.opname == "KW_NAMES":
            keywords = code.co_consts[own.arg or 0]
        elif own.opname in _CELL_EVENTS:
            cell = len(variables) - 1 - variables[::-1].index(own.argval)
            cell = cell if _VERSION == (3, 10) else own.arg or 0
            if cell >= len(variables) - len(code.co_freevars):
                events[start] = Event(_CELL_EVENTS[own.opname], own.argval, cell, 1, False)
        elif own.opname == "FOR_ITER" and previous and previous.opname == "CALL":
            # From 3.14 on, `tuple(... for ...)` is a loop over a generator that has just been made.
            events[start] = Event("collect", None, top - 1, 1, False)
        elif (found := _event(own, keywords)) and (own.offset in depths or not _COMPUTES_DEPTHS):
            method, argument, count = found
            events[start] = Event(method, argument, top - count, count, method in _IGNORING_ATOMS)
        if own.opname.startswith("CALL"):
            keywords, flows[start] = (), _CALLS
        elif own.opcode in _JUMP_OPCODES or own.opname in (*_FINAL, "YIELD_FROM"):
            flows[start] = _JUMPS
        elif own.opname == "STORE_FAST_STORE_FAST":
            flows[start] = _STORES_TWO
        start = None
    return Listing(events, tops, bytes(flows), len(variables))


def _event(own: dis.Instruction, keywords: tuple[str, ...]) -> tuple[str, Any, int] | None:
    """An instruction's method, argument and number of operands, or None if it is quiet."""
    name, number = own.opname, own.arg or 0
    if name in _QUIET_NAMES:
        return None
    if name in _SIMPLE_EVENTS:
        method, count = _SIMPLE_EVENTS[name]
        return method, own.argval, count
    # From 3.11 on, a callable has a second slot beside it, which holds `self` or nothing.
    beside = 1 if _VERSION >= (3, 11) or name == "CALL_METHOD" else 0
    match name:
        case "CALL" | "CALL_FUNCTION" | "CALL_METHOD":
            return "call", keywords, 1 + beside + number
        case "CALL_KW" | "CALL_FUNCTION_KW":
            return "call_with_names", None, 2 + beside + number
        case "CALL_FUNCTION_EX":
            return "call_unpacking", None, 2 + beside + (1 if _VERSION >= (3, 14) else number & 1)
        case "MAKE_FUNCTION":
            return "make_function", None, 2 if _VERSION == (3, 10) else 1
        case "FORMAT_VALUE":
            return "format", None, 2 if number & 4 else 1
        case "BUILD_SET" | "RAISE_VARARGS":
            return "inspect", None, number
        case "BUILD_MAP" | "MAP_ADD":
            return "inspect_keys", None, 2 * number if name == "BUILD_MAP" else 2
        case "BINARY_OP" if own.argrepr == "[]":
            return "load_item", None, 2
        case "BINARY_OP":
            return "operate", _operator(own.argrepr.rstrip("="), own.argrepr.endswith("=")), 2
        case "COMPARE_OP":
            return "operate", _COMPARISONS[own.argval], 2
        case _ if name in _UNARY:
            return "operate", _UNARY[name], 1
        case "CALL_INTRINSIC_1" if "POSITIVE" in own.argrepr:
            return "operate", "pos", 1
        case "CALL_INTRINSIC_1" if re.search("LIST_TO_TUPLE|STOPITERATION", own.argrepr):
            return "iterate", None, 1
    if name.startswith(("BINARY_", "INPLACE_")):
        return "operate", _operator(name.partition("_")[2], name.startswith("INPLACE_")), 2
    return "unknown", name, 0


def _operator(spelling: str, is_in_place: bool) -> str:
    return f"i{_BINARY[spelling]}" if is_in_place else _BINARY[spelling]


def _variables(code: CodeType) -> list[str]:
    """The names of a frame's first slots. From 3.11 on, an argument's cell takes its slot."""
    cells = [n for n in code.co_cellvars if _VERSION == (3, 10) or n not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def _leaves_a_result(previous: dis.Instruction, own: dis.Instruction) -> bool:
    """Whether the stack cannot be empty. A loop's exit and a jump's target may have any depth."""
    gives = ("LOAD_", "CALL", "BUILD_", "BINARY_", "INPLACE_", "MAKE_FUNCTION", "IMPORT_", "GET_")
    if own.opname.startswith("STORE_"):
        return True
    others = "FOR_ITER", "LIST_TO_TUPLE", "BEFORE_WITH", "UNARY_", "IS_OP", "COMPARE_OP"
    return previous.opname.startswith((*gives, *others))


def _stack_depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """The depth of the stack before each instruction that can be reached, by its offset."""
    following = {
        a.offset: (a, b) for a, b in zip(instructions, [*instructions[1:], None], strict=True)
    }
    # In 3.12, the value that starts a generator is missing from the instructions' effects.
    resumes = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    waiting = [(0, int(_VERSION == (3, 12) and bool(code.co_flags & resumes)))]
    handlers: Any = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting += [(own.target, own.depth + 1 + own.lasti) for own in handlers]
    depths: dict[int, int] = {}
    while waiting:
        offset, depth = waiting.pop()
        if offset not in depths:
            waiting += _successors(*following[offset], depth)
        # A wrong depth would make the tracer read memory that holds no object.
        assert depths.setdefault(offset, depth) == depth and 0 <= depth <= code.co_stacksize
    if _VERSION == (3, 12) and code.co_flags & resumes:
        first = next(own.offset for own in instructions if own.opname == "RETURN_GENERATOR")
        depths |= {offset: 0 for offset in depths if offset <= first}
    return depths


def _successors(
    own: dis.Instruction, following: dis.Instruction | None, depth: int
) -> Iterator[tuple[int, int]]:
    if own.opcode in _JUMP_OPCODES:
        yield own.argval, depth + dis.stack_effect(own.opcode, own.arg, jump=True)
    if following and own.opname not in _FINAL:
        yield following.offset, depth + dis.stack_effect(own.opcode, own.arg, jump=False)
