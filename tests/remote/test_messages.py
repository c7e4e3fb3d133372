"""The server trusts nothing in a message."""

import zlib

import pytest
import torch

import ruda_fusion
from ruda_fusion.remote import codec, protocol
from ruda_fusion.remote.connection import Refused
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.traces import SizedCall, TraceStep, assemble, split
from ruda_fusion.trace.ops import Layout
from tests.remote import fuzz
from tests.remote.raw import RawClient

aten = torch.ops.aten


@pytest.fixture(scope="module")
def raw(server):
    with RawClient(server.ticket) as own:
        yield own


def ref(slot, *shape, strides=None, offset=0, dtype=torch.float32):
    dense = torch.empty(shape, device="meta").stride()
    return TensorRef(slot, Layout(shape, strides or dense, dtype), offset)


def commands_for(func, args, result):
    """The commands that define a trace of one op, and that run it."""
    step = RecordedOp(func, args, (), (result,))
    form, integers, floats = split(step)
    slots, offsets = (
        [own.slot for own in (*step.operands, result)],
        [own.offset for own in step.operands],
    )
    only = TraceStep(SizedCall(form, integers), slots, offsets, floats)
    run = assemble(internals.current_settings(), [only], bool)
    changes = codec.encode_changes(codec.words_of(run), 0)
    return ["define", 0, codec.encode_form(run.form)], ["run", 0, changes, []]


def put(raw, slot, tensor):
    data = tensor.numpy().tobytes()
    raw.ask(
        ["free", [slot]], ["grow", slot, len(data)], ["write", slot, 0, len(data), False], data=data
    )


@pytest.mark.parametrize(
    ("operand", "result", "complaint"),
    [
        (ref(1, 5), ref(2, 5), "beyond its storage"),
        (ref(1, 4, offset=1), ref(2, 4), "beyond its storage"),
        (ref(1, 4, offset=-1), ref(2, 4), "beyond its storage"),
        (ref(1, 4, offset=2**62), ref(2, 4), "beyond its storage"),
        (ref(1, 4, strides=(-1,)), ref(2, 4), "out of range"),
        (ref(1, 4), ref(2, 4, strides=(2,)), "gaps"),
        (ref(1, 4), ref(2, 8), "other shapes"),
        (ref(1, 2**35, strides=(0,)), ref(2, 2**35), "34,359,738,368 elements"),
        (ref(9, 4), ref(2, 4), "session that has ended"),
    ],
)
def test_an_op_stays_within_its_storages(raw, operand, result, complaint):
    put(raw, 1, torch.ones(4))
    reply, data = raw.ask(*commands_for(aten.neg.default, (operand,), result), ["read", 2, 0, 4])
    assert complaint in reply["error"]
    assert not data


def test_a_compiled_trace_stays_within_its_storages(raw):
    put(raw, 1, torch.arange(9.0))
    define, run = commands_for(aten.neg.default, (ref(1, 2, offset=2),), ref(2, 2))
    before = raw.ask(["count"])[0]["value"]["compiled_runs"]
    further, read = ["run", 0, [[4], [1]], []], ["read", 2, 0, 8]
    assert (
        raw.ask(define, run, *[further] * 5, read)[1] == torch.tensor([-7.0, -8]).numpy().tobytes()
    )
    assert raw.ask(["count"])[0]["value"]["compiled_runs"] == before + 4
    assert "beyond its storage" in raw.ask(further, read)[0]["error"]


def test_indices_that_a_kernel_would_trust_are_clamped(raw):
    put(raw, 1, torch.tensor([1.0, 2]))
    put(raw, 2, torch.tensor([-(2**40), 2**40]))
    args = ref(1, 2, 1), ref(2, 2, dtype=torch.int64), 3, -1, False
    commands = commands_for(aten.embedding_dense_backward.default, args, ref(3, 3, 1))
    assert raw.ask(*commands, ["read", 3, 0, 12])[1] == torch.tensor([1.0, 0, 2]).numpy().tobytes()


@pytest.mark.parametrize("name", [*fuzz.OPS, "max_unpool2d.default", "__class__.__init__"])
def test_only_listed_ops_are_taken(raw, name):
    define, _ = commands_for(aten.neg.default, (ref(1, 4),), ref(2, 4))
    define[2]["calls"][0]["op"] = name
    assert "is not one that a server runs" in raw.ask(define)[0]["refused"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"[" * 10**6, "nested too deeply"),
        (b" " * (protocol.MAX_DOCUMENT_BYTES + 1), "over 16 MB"),
        (b'[["exec", "1"]]', "not known"),
        (b'[["grow", 1, 4], ["read", 1, 0, 999]]', "beyond a tensor's storage"),
    ],
    ids=range(4),
)
def test_a_bad_message_is_refused(raw, text, complaint):
    packed = zlib.compress(text, 1)
    message = protocol.NUMBER.pack(raw.number) + protocol.LENGTH.pack(len(packed)) + packed
    assert complaint in raw.exchange(message)[0]["refused"]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (bytes(protocol.MAX_MESSAGE_BYTES + 1), "exceeds|closed|reset|pipe"),
        (b"\x05" * 9, "out of order"),
    ],
    ids=["too large", "out of order"],
)
def test_a_bad_envelope_ends_the_session(server, message, complaint):
    with RawClient(server.ticket) as own:
        with pytest.raises((Refused, OSError), match=f"{complaint}|EOF"):
            own.exchange(message)
        with pytest.raises(Refused, match="no longer has this session"):
            RawClient(server.ticket, **own.headers, **{protocol.RESUME_HEADER: "0"})


def test_no_session_reads_anothers_slots(raw, server):
    put(raw, 1, torch.ones(4))
    with RawClient(server.ticket) as other:
        assert "error" in other.ask(["read", 1, 0, 16])[0]
        assert other.ask(["grow", 1, 16], ["read", 1, 0, 16])[1] == bytes(16)


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_mutated_messages_do_no_harm(client, server, count):
    corpus = fuzz.originals(ruda_fusion.device(server.ticket))
    torch.remote.close()
    outcomes, faults = fuzz.fuzz(server.ticket, corpus, range(count))
    assert not faults
    assert min(outcomes[kind] for kind in ("value", "error", "refused")) > count / 20
