"""Send mutated messages to a server of our own: `python -m tests.remote.fuzz 100000`.

The originals are what a real client sends for small programs. Each mutant must be answered, no
worker may die, and no reply may have the bytes of another session, which is alive meanwhile.
"""

import argparse
import copy
import functools
import json
import random
import sys
import tempfile
import warnings
from collections import Counter, deque
from unittest import mock

import torch

import ruda_fusion
from benchmarks.network import Served
from ruda_fusion.remote import codec, entry, protocol
from ruda_fusion.remote.connection import Refused
from ruda_fusion.remote.link import Link
from ruda_fusion.replay.saved.known_ops import SYMBOLS
from tests.remote.raw import RawClient
from tests.tensors import models
from tests.tensors.test_tensors import PROGRAMS

SECRET = b"another's tensor"
NUMBERS = [0, 1, -1, 2, 3, 7, 64, 1000, -1000, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
VALUES = [
    None,
    True,
    False,
    0.5,
    "",
    "sum",
    [],
    [[]],
    {},
    {"float": "nan"},
    2**64,
    {"device": None},
]
OPS = ["from_file.default", "set_.source_Tensor", "as_strided.default", "_print.default"]
MESSAGES_PER_SESSION, UNANSWERED = 10_000, 16


def _training(device):
    model = models.convolutional().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return models.losses(
        model, optimizer, lambda m, _: m(torch.randn(2, 3, 6, 6).to(device)).var(), 1
    )


def _decoding(device):
    model = models.Decoder(layers=1, width=4, dropout=0.1).to(device)
    model.loss(torch.randint(50, (1, 3)).to(device)).backward()
    return model.embedding.weight.grad


def _from_opinfo():
    from tests.tensors import test_opinfo

    for op in test_opinfo.operators():
        if not test_opinfo.LEFT_OUT.fullmatch(op.formatted_name) and op.supports_dtype(
            torch.float32, "cpu"
        ):
            for _, function, sample in dict.fromkeys(test_opinfo.cases(op, torch.float32, 1)):
                yield functools.partial(test_opinfo.outcome, function, sample)


def originals(device, with_opinfo=False):
    """For each program: its commands and their bytes, as one message that needs no other."""
    found, post = [], Link.post

    def note(link, commands, blobs):
        found[-1][0].extend(json.loads(json.dumps(commands)))
        found[-1][1].extend(b"".join(blobs))
        return post(link, commands, blobs)

    for program in [
        *PROGRAMS.values(),
        _training,
        _decoding,
        *(_from_opinfo() if with_opinfo else ()),
    ]:
        torch.remote.synchronize()
        entry._runtime._traces.clear()
        found.append(([], bytearray()))
        with mock.patch.object(Link, "post", note):
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, program(device))
    return [own for own in found if len(own[1]) < 2**16 and any(c[0] == "define" for c in own[0])]


def _places(value):
    """Each list or dict within a value, with each of its keys."""
    for key in range(len(value)) if type(value) is list else value if type(value) is dict else ():
        yield value, key
        yield from _places(value[key])


def _mutate_structure(commands, ops, rng):
    owner, key = rng.choice([*_places(commands)])
    old, choice = owner[key], rng.random()
    if choice < 0.1:
        del owner[key]
    elif choice < 0.2 and type(owner) is list:
        owner.insert(key, copy.deepcopy(rng.choice(owner)))
    elif choice < 0.35:
        owner[key] = copy.deepcopy(rng.choice(VALUES))
    elif type(old) is str:
        owner[key] = rng.choice(ops if key == "op" else [*SYMBOLS])
    elif type(old) is bool:
        owner[key] = not old
    else:
        owner[key] = rng.choice([*NUMBERS, old + 1, old - 1] if type(old) is int else NUMBERS)


def _mutate_call(commands, ops, rng):
    """Another op, type or switch, in a call that stays well formed."""
    calls = [own[2]["calls"] for own in commands if own[0] == "define"]
    places = [own for own in _places(calls) if type(own[0][own[1]]) in (str, bool)]
    owner, key = rng.choice(places)
    types = [name for name, own in SYMBOLS.items() if isinstance(own, torch.dtype)]
    owner[key] = (
        not owner[key] if type(owner[key]) is bool else rng.choice(ops if key == "op" else types)
    )


def _mutate_numbers(commands, rng):
    """Another size, stride, offset or scalar: in one place, or in many that were equal."""
    _, _, (gaps, differences), _ = run = rng.choice(
        [c for c in commands if c[0] in ("run", "measure")]
    )
    words = dict(zip(codec.decode_ascending(gaps), differences, strict=True))
    at = rng.randrange(max(words, default=0) + 1)
    old, share = words.get(at, 0), rng.choice([0, 0, 0.5, 1])
    new = rng.choice([rng.choice(NUMBERS), old + 1, old - 1, old // 2, 0])
    words |= {key: new for key, own in words.items() if own == old and rng.random() < share} | {
        at: new
    }
    run[2] = [codec.encode_ascending(sorted(words)), [words[key] for key in sorted(words)]]


def _repeat_runs(commands, rng):
    """Run a trace until it is compiled, and then at numbers that drift, which become symbols."""
    at = rng.choice([at for at, own in enumerate(commands) if own[0] in ("run", "measure")])
    verb, number, (gaps, differences), _ = commands[at]
    commands[at][3], pairs = (
        [],
        [*zip(codec.decode_ascending(gaps), differences, strict=True)],
    )
    chosen, step = rng.choice(differences or [0]), rng.choice([-1, -1, 1, 1000])
    moving = [key for key, own in pairs if own == chosen and rng.random() < 0.9]
    drift = [codec.encode_ascending(moving), [step] * len(moving)]
    runs = [[[], []]] * rng.choice([0, 2]) + [drift] * 5
    commands[at + 1 : at + 1] = ([verb, number, changes, []] for changes in runs)


def mutant(number, original, ops, rng):
    commands, data, choice = (
        json.loads(json.dumps(original[0])),
        bytearray(original[1]),
        rng.random(),
    )
    if choice < 0.01:
        _repeat_runs(commands, rng)
    elif choice < 0.5:
        for _ in range(rng.choice([1, 1, 2, 3])):
            _mutate_numbers(commands, rng)
    elif choice < 0.65:
        _mutate_call(commands, ops, rng)
    elif choice < 0.87:
        for _ in range(rng.choice([1, 1, 2])):
            _mutate_structure(commands, ops, rng)
    elif choice < 0.95:  # indices, above all
        for _ in range(rng.choice([1, 4, 50]) if data else 0):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255])
    message = bytearray(protocol.pack(number, commands, [data]))
    if choice >= 0.95:
        at = rng.randrange(protocol.NUMBER.size, len(message))
        message[at : rng.choice([at, at + 1, len(message)])] = rng.randbytes(rng.randrange(3))
    return bytes(message)


def _text_of(message):
    try:
        return json.dumps(protocol.unpack(message)[0], separators=(",", ":"))
    except ValueError:
        return message.hex()


def fuzz(ticket, corpus, seeds):
    """Returns a count of the outcomes, and each seed that went wrong, with how."""
    calls = (c[2]["calls"] for commands, _ in corpus for c in commands if c[0] == "define")
    ops = sorted({*OPS, *(call["op"] for own in calls for call in own)})
    outcomes, faults, seeds = Counter(), {}, deque(seeds)

    def run_session(sender):
        """It ends at a fault. The seeds that were sent after that one go back."""
        sent = deque()
        try:
            while sent or (seeds and sender.number < MESSAGES_PER_SESSION):
                while len(sent) < UNANSWERED and seeds and sender.number < MESSAGES_PER_SESSION:
                    rng = random.Random(seeds[0])
                    message = mutant(sender.number, rng.choice(corpus), ops, rng)
                    sent.append((seeds.popleft(), message))
                    sender.send(message)
                other.connection.receive(wait=False)  # it answers pings
                document, data = sender.receive(seconds=12)
                assert SECRET not in data, "a reply has another session's bytes"
                outcomes[next(iter(document), "value")] += 1
                sent.popleft()
            outcomes["compiled runs"] += sender.ask(["count"])[0]["value"]["compiled_runs"]
        except (Refused, OSError, AssertionError) as fault:
            seed, message = sent.popleft()
            faults[seed] = str(fault)
            print(f"seed {seed}: {fault}\n{_text_of(message):.6000}", flush=True)
            seeds.extendleft(seed for seed, _ in reversed(sent))

    with RawClient(ticket) as other:
        for slot in range(1, 41):
            fill = ["grow", slot, 2**12], ["write", slot, 0, 2**12, False]
            other.ask(*fill, ["free", [slot] * (slot % 2)], data=SECRET * 2**8)
        while seeds:
            with RawClient(ticket) as sender:
                run_session(sender)
            print(f"{len(seeds)} left", flush=True)
        assert other.ask(["read", 40, 0, 2**12])[1] == SECRET * 2**8
    return outcomes, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, Served(folder, "--memory", "64M") as served:
        corpus = originals(ruda_fusion.device(served.ticket), with_opinfo=True)
        torch.remote.close()
        seeds = range(options.first, options.first + options.count)
        outcomes, faults = fuzz(served.ticket, corpus, seeds)
    print(
        f"{options.count} mutants of {len(corpus)} messages: {dict(outcomes)}, {len(faults)} faults"
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
