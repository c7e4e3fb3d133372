"""New sizes and offsets fill in old answers, and the engine does that without Python."""

import copy
import functools
import itertools
import random
from collections import Counter

import pytest
import torch

import ruda_fusion as rf
from ruda_fusion.engine import binary
from ruda_fusion.engine.callbacks import CompilerCallbacks
from ruda_fusion.symbolic import Guards, at_most, floordiv, is_zero, mod
from ruda_fusion.symbolic.tape import Tape
from tests.compare import check_against_eager

GPU = pytest.param("triton", marks=pytest.mark.gpu)


def evaluate_natively(program, numbers):
    results = binary.module.evaluator(program)(numbers)
    return None if results is None else list(results)


def test_native_code_evaluates_a_template_as_python_does():
    guards = Guards()
    a, b = guards.symbol(0, 8, 1), guards.symbol(1, -3, -(2**63))
    assert at_most(b, a) and is_zero(mod(a, 2)) and not is_zero(a + b)
    evaluate = guards.evaluator([a, b, 2 * a, 5], [floordiv(b, a), mod(b, 4), 7 - a * b, -a, 3])
    served = 0
    for x, y, extra in itertools.product(range(-1, 9), range(-9, 9), (0, 1)):
        numbers = [x, y, 2 * x + extra, 5]
        want = evaluate(numbers)
        assert evaluate_natively(evaluate.program, numbers) == (want and list(want))
        served += want is not None
    assert 20 < served < 100


TAPED = {
    "arithmetic": lambda a, b: [7 - a * b, -a, b - 1, 9 // (a * a + 1), b // 4, b % 3, 2 + a],
    "order": lambda a, b: [*sorted([a, 3, b]), int(a <= 1), int(b > 2)],
    "truth": lambda a, b: [a or b, int(0 in (a, b))],
    "a table": lambda a, b: [{1: 5, 2: 6}.get(a, b)],
    "text": lambda a, b: [len(f"{a}"), b],
}


@pytest.mark.parametrize("case", TAPED)
def test_a_tape_serves_only_numbers_that_take_its_path(case):
    pairs, served = list(itertools.product(range(-3, 6), repeat=2)), 0
    for sample in pairs:
        tape = Tape(sample)
        program = tape.program(TAPED[case](*tape.inputs))
        assert evaluate_natively(program, sample) is not None
        for numbers in pairs:
            got = evaluate_natively(program, numbers)
            assert got in (None, TAPED[case](*numbers))
            served += got is not None
    assert served > 4 * len(pairs)


def test_a_program_fails_where_a_number_would_wrap():
    tape = Tape([2, 3])
    program = tape.program([tape.inputs[0] * tape.inputs[1]])
    assert evaluate_natively(program, [2**31, 2**31]) == [2**62]
    assert evaluate_natively(program, [2**32, 2**32]) is None


@pytest.fixture
def questions(monkeypatch):
    """How often the engine has asked Python about a call, and for a plan."""
    counts = Counter()

    def counted(name, method):
        return lambda *args: counts.update([name]) or method(*args)

    for name in ("infer_op", "compile"):
        monkeypatch.setattr(
            CompilerCallbacks, name, counted(name, getattr(CompilerCallbacks, name))
        )
    return counts


@pytest.mark.parametrize("backend", ["driver", GPU], indirect=True)
def test_a_decoding_loop_stops_asking_python(backend, device, questions, document):
    def decode(lengths):
        cache, total = torch.randn(2, lengths[0], 8, device=device), 0
        for length in lengths:
            cache = torch.cat([cache, torch.randn(2, 1, 8, device=device)], 1)
            total = total + (cache.transpose(0, 1) * cache.new_ones(length + 1, 1, 1))[-1]
            rf.sync(total, cache)
        return total, cache

    check_against_eager(lambda: decode(range(20, 60)), backend, tolerance=0)
    questions.clear()
    with rf.fuse(backend=backend) as context:
        decode(range(60, 100))
    assert questions.total() <= 4, "only the first step, which has a trace of its own, is new"
    assert "float32[2, 100, 8] = cat(" in str(document(context)["steps"][-2:])
    check_against_eager(lambda: decode(range(100, 120)), backend, tolerance=0)


RESIZED = {
    "broadcast": lambda a, b: a * b,
    "in place": lambda a, b: a.add_(b),
    "copy": lambda a, b: a.clone(),
    "cat": lambda a, b: torch.cat([a, b], 1),
    "reduction": lambda a, b: a.amax(1, keepdim=True),
    "size arguments": lambda a, b: torch.nn.functional.pad(a, (len(b) - 2, b.shape[1] - 3)),
}


@pytest.mark.parametrize("case", RESIZED)
def test_calls_inferred_by_a_tape_have_eagers_layouts_and_errors(set_limit, questions, case):
    set_limit("INFERENCES_PER_TAPE", 1)
    pick = random.Random(0).choice

    def operand(shape, choose):
        shape = [choose([size] * 8 + [1, 3]) for size in shape]
        order, step = choose([(0, 1), (1, 0)]), choose([1, 1, 2])
        whole = torch.randn([shape[d] * step for d in order]).permute(order)[::step, ::step]
        return choose([whole, whole, whole, whole[:1].expand(shape) if len(whole) else whole])

    def outcome(context, operands):
        try:
            with context:
                result = RESIZED[case](*copy.deepcopy(operands))
        except (RuntimeError, IndexError) as error:
            return str(error)
        return result.stride(), result.shape, result.tolist()

    context, sizes = rf.fuse(backend="torch"), [0, 1, 1, *range(2, 40)]
    for turn in range(600):
        # Each kind of layout comes at thirty sizes in a row.
        shape, choose = (pick(sizes), pick(sizes)), random.Random(turn // 30).choice
        operands = operand(shape, choose), operand(shape, choose)
        assert outcome(context, operands) == outcome(rf.fuse(enabled=False), operands)
    assert questions["infer_op"] < 500


def logging_rows(table, width, steps):
    def run():
        history, state = torch.zeros_like(table), table[0, :width]
        for step in steps:
            state = state * 0.5 + table[step, step % 3 :][:width]
            history[step, step % 5 :][:width] = state
            state = state + torch.randint_like(state, 9)  # It runs in PyTorch, and so flushes.
        return history, state

    return run


@pytest.mark.parametrize("width", [32, 37])
def test_rows_at_moving_offsets_equal_eagers(backend, device, width):
    run = logging_rows(torch.randn(60, 48, device=device), width, range(60))
    assert check_against_eager(run, backend, tolerance=0).kernels >= 60


@pytest.mark.parametrize("backend", ["driver", GPU], indirect=True)
def test_new_offsets_ask_python_for_no_plan(backend, device, questions):
    table = torch.randn(400, 48, device=device)
    check_against_eager(logging_rows(table, 32, range(100)), backend, tolerance=0)
    questions.clear()
    stats = check_against_eager(logging_rows(table, 32, range(100, 400)), backend, tolerance=0)
    assert stats.kernels >= 300
    # The first and the last step have traces of their own, whose offsets had not moved before.
    assert questions["compile"] <= 3


def test_a_changing_size_may_meet_the_largest_integer(backend, device):
    def gradient(x, end):
        x = x.clone().requires_grad_()
        (x[:end:2] * 3).sum().backward()
        return x.grad, x.long() << (len(x) - 6)

    for rows, end in itertools.product((5, 9, 13, 20, 31), (None, 4)):
        x = torch.randn(rows, 8, device=device)
        check_against_eager(functools.partial(gradient, x, end), backend, tolerance=0)
