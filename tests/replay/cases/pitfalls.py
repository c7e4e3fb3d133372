"""Programs of the kinds that replaying tools get wrong."""

import collections
import copy
import dataclasses
import io
import math
import os
import random
import tempfile
import threading
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion


def _x(device, i=0, *shape):
    shape = shape or (4,)
    return (torch.arange(math.prod(shape), device=device).reshape(shape) * 7 + i) % 11 + 1.0


def _before_and_after(call, change):
    """Four calls, the change, and three more."""
    with torch.no_grad():
        seen = [call(i) for i in range(4)]
        change()
        return seen + [call(i) for i in range(4, 7)]


def _attempt(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__


def case_attribute_moves_to_another_row_of_a_buffer(device, wrap):
    """A write goes to the row that the attribute views now, however that was moved."""
    out = {}
    for how in ("assign", "data", "set_"):
        m = nn.Module()
        m.register_buffer("table", torch.zeros(3, 4, device=device))
        m.row = m.table[0]
        f = wrap(lambda x, m=m: m.row.add_(x) * 2)
        move = {
            "assign": lambda: setattr(m, "row", m.table[2]),
            "data": lambda: setattr(m.row, "data", m.table[2]),
            "set_": lambda: m.row.set_(m.table[2]),
        }[how]
        out[how] = _before_and_after(lambda i: f(_x(device, i)), move), m.table
    return out


def case_setting_held_in_each_kind_of_container(device, wrap):
    """A module's setting is followed whichever ordinary container holds it."""

    @dataclasses.dataclass(slots=True)
    class Slotted:
        gain: float

    @dataclasses.dataclass
    class Plain:
        gain: float

    by_name = (lambda h: h.gain, lambda h: setattr(h, "gain", 5.0))
    by_item = (lambda h: float(h[0]), lambda h: h.__setitem__(0, 5.0))
    holders = {
        "dataclass": (Plain(2.0), *by_name),
        "namespace": (types.SimpleNamespace(gain=2.0), *by_name),
        "list": ([2.0], *by_item),
        "UserDict": (collections.UserDict({0: 2.0}), *by_item),
        "slots dataclass": (Slotted(2.0), *by_name),
        "deque": (collections.deque([2.0]), *by_item),
        "numpy": (np.array([2.0]), *by_item),
        "numpy to tensor": (
            np.full(4, 2.0, "f"),
            lambda h: torch.tensor(h, device=device),
            by_item[1],
        ),
    }
    out = {}
    for name, (holder, read, write) in holders.items():

        class Gain(nn.Module):
            def forward(self, x):
                return x * read(self.holder)

        m = Gain()
        m.holder = holder
        f = wrap(m)
        out[name] = _before_and_after(lambda i: f(_x(device)), lambda: write(holder))
    return out


def case_python_attribute_of_a_tensor(device, wrap):
    """A Python attribute on an argument or on a parameter is read anew."""
    f = wrap(lambda x: x * x.gain)

    def tagged(i):
        x = _x(device)
        x.gain = 2.0 if i < 4 else 5.0
        return f(x)

    m = nn.Linear(4, 1).to(device)
    m.weight.multiplier = 1.0
    g = wrap(lambda x: F.linear(x, m.weight * m.weight.multiplier))
    return {
        "argument": [tagged(i) for i in range(7)],
        "parameter": _before_and_after(
            lambda i: g(_x(device)), lambda: setattr(m.weight, "multiplier", 0.0)
        ),
    }


GAIN = 2.0


class _NamesAGlobal(nn.Module):
    def forward(self, x):
        return x * GAIN


def case_global_named_by_forward(device, wrap):
    """A global that `forward` names is followed, whether the module or its method is wrapped."""
    out = {}
    for name, target in (("method", _NamesAGlobal().forward), ("module", _NamesAGlobal())):
        globals()["GAIN"] = 2.0
        f = wrap(target)
        out[name] = _before_and_after(lambda i: f(_x(device)), lambda: globals().update(GAIN=5.0))
    return out


def case_scalars_that_change_or_compare_equal(device, wrap):
    """1, 1.0, True, signed zeros and numpy scalars are distinct, and so is each eps."""
    ints = torch.arange(4, device=device)
    f = wrap(lambda x, s: (x * s, 1 / (x.float() * s)))
    g = wrap(
        lambda x, s: (
            F.layer_norm(x, (4,), eps=s),
            F.huber_loss(x, x * 2, delta=s),
            x.round(decimals=int(s)),
        )
    )
    values = [1, 1.0, True, 0.0, -0.0, np.float32(0.1), 0.1, math.nan]
    return [f(ints, s) for s in values for _ in range(3)], [
        g(_x(device) / 7, s) for s in (0.5, 1.5, 2.5, 0.5) for _ in range(3)
    ]


def case_arguments_begin_to_overlap(device, wrap):
    """A write to one argument shows in the other exactly when they share memory."""

    def step(a, b):
        a.mul_(2)
        return b + 1

    f, out = wrap(step), {}
    for shift in (8, 2, 1, 0):
        data = _x(device, 0, 16)
        out[f"shift {shift}"] = [f(data[:4], data[shift : shift + 4]) for _ in range(4)], data
    if device == "cpu":
        g = wrap(step)
        apart = [g(_x(device), _x(device)) for _ in range(4)]
        array = np.ones(4, "f")
        out["one numpy array"] = (
            apart,
            [g(torch.from_numpy(array), torch.from_numpy(array)) for _ in range(3)],
        )
        h, long = wrap(lambda a, b: a.add_(1) + b), np.ones(4200, "f")
        apart = [h(torch.ones(4096), torch.ones(4096)).sum() for _ in range(4)]
        out["numpy windows"] = (
            apart,
            [
                h(torch.from_numpy(long[:4096]), torch.from_numpy(long[104:])).sum()
                for _ in range(3)
            ],
        )
    return out


def case_results_fed_back_and_kept(device, wrap):
    """A rolling window that is its own next argument; every earlier result stays as it was."""

    def roll(window, frame):
        joined = torch.cat([window[1:], frame[None]])
        return joined, joined[:1], window[0], torch.zeros(2, device=device)

    f, window, kept = wrap(roll), _x(device, 0, 5, 300), []
    for i in range(8):
        window, *others = f(window, _x(device, i, 300))
        others[2] += i
        kept.append((window, *others))
    window += 1
    return kept


def case_returned_alias_counts_versions(device, wrap):
    """Writing through a returned view or buffer invalidates a graph that saved it, as in eager."""
    m = nn.Module()
    m.register_buffer("memory", torch.ones(4, device=device))
    view, state, write = (
        wrap(lambda x: (x[1:], x + 1)),
        wrap(lambda x: (m.memory, x + m.memory)),
        wrap(lambda x: x.mul_(2)),
    )
    out = collections.defaultdict(list)
    for i in range(6):
        for name, saved, spoil in (
            ("view", _x(device), lambda x: view(x)[0].mul_(2)),
            ("buffer", m.memory, lambda _: state(_x(device))[0].mul_(2)),
            ("in place", _x(device), write),
        ):
            w = torch.ones(4, device=device, requires_grad=True)
            loss = (w * saved).sum()
            spoil(saved)
            out[name].append(_attempt(lambda: torch.autograd.grad(loss, w)[0]))
    return dict(out)


def case_result_containers(device, wrap):
    """Each kind of result comes back with its type, its contents and its extra attributes."""

    class Pair(collections.namedtuple("Pair", "a b")):
        pass

    class Record(dict):
        def __init__(self, logits):
            super().__init__(logits=logits)

    class Attributes(dict):
        __getattr__ = dict.get

    class Noted(dict):
        pass

    class Two(tuple):
        def __new__(cls, a, b):
            return super().__new__(cls, (a, b))

    def with_note(made, x):
        made.note = x * 3
        return made

    def grouped(x):
        groups = collections.defaultdict(list)
        groups["a"].append(x + 1)
        return groups

    kinds = {
        "defaultdict": (grouped, lambda r: r["a"][0]),
        "Counter": (lambda x: collections.Counter(a=x + 1), lambda r: r["a"]),
        "dict with own init": (lambda x: Record(x + 1), lambda r: r["logits"]),
        "attribute dict": (lambda x: Attributes(a=x + 1), lambda r: r.a),
        "dict with attribute": (lambda x: with_note(Noted(a=x + 1), x), lambda r: r.note),
        "namedtuple with attribute": (lambda x: with_note(Pair(x + 1, x + 2), x), lambda r: r.note),
        "tuple with own new": (lambda x: Two(x + 1, x + 2), lambda r: r[1]),
        "namespace": (lambda x: types.SimpleNamespace(a=x + 1), lambda r: r.a),
        "deque": (lambda x: collections.deque([x + 1]), lambda r: r[0]),
        "return_types": (lambda x: x.max(0), lambda r: r.values),
        "size": (lambda x: (x + 1, x.shape), lambda r: r[1]),
        "distribution": (
            lambda x: torch.distributions.Normal(x * 2, x),
            lambda r: r.log_prob(r.mean + 1),
        ),
        "categorical": (lambda x: torch.distributions.Categorical(logits=x), lambda r: r.probs),
        "closure": (lambda x: lambda y=x + 1: y, lambda r: r()),
    }
    out = {}
    for name, (make, read) in kinds.items():
        f = wrap(make)
        out[name] = [_attempt(lambda: read(f(_x(device, i)))) for i in range(6)]
    return out


def case_whole_step_with_schedule_and_reload(device, wrap):
    """A captured step follows a schedule, a reloaded optimizer and a second model's average."""
    m = nn.Linear(4, 2).to(device)
    average = torch.optim.swa_utils.AveragedModel(
        m, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    options = {"fused": True} if device == "cpu" else {"capturable": True}
    optimizer = torch.optim.AdamW(m.parameters(), torch.tensor(0.1, device=device), **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def step(x):
        loss = m(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    f, update, seen = wrap(step), wrap(lambda: average.update_parameters(m)), []
    for i in range(16):
        seen.append(f(_x(device, i, 3, 4)))
        schedule.step()
        update()
        if i == 4:
            saved = copy.deepcopy(optimizer.state_dict())
        if i == 9:
            optimizer.load_state_dict(saved)
    return seen, m.weight.detach(), average.module.weight.detach(), average.n_averaged


def case_sampling_in_a_worker_thread(device, wrap):
    """Draws go on from the seed, in a worker thread too."""
    f = wrap(
        lambda p: (
            torch.multinomial(p.softmax(0), 2),
            F.dropout(p, 0.5),
            torch.rand(2, device=device).mul(0),
        )
    )
    seen = [f(_x(device) / 9) for _ in range(3)]
    torch.manual_seed(5)
    worker = threading.Thread(target=lambda: seen.extend(f(_x(device) / 9) for _ in range(5)))
    worker.start()
    worker.join()
    return seen, torch.rand(2, device=device)


def case_layer_drop_from_each_generator(device, wrap):
    """A branch taken at random stays random, whichever generator decides it."""
    random.seed(1)
    np.random.seed(1)
    own = torch.Generator().manual_seed(1)
    out = {}
    for name, source, draw in (
        ("torch", None, lambda _: torch.rand(()).item()),
        ("torch.Generator", own, lambda g: torch.rand((), generator=g).item()),
        ("random", None, lambda _: random.random()),
        ("np.random", None, lambda _: np.random.rand()),
        ("random.Random", random.Random(1), lambda g: g.random()),
        ("default_rng", np.random.default_rng(1), lambda g: g.random()),
        ("RandomState", np.random.RandomState(1), lambda g: g.rand()),
    ):

        class Dropped(nn.Module):
            def forward(self, x):
                return x + 0 if draw(self.source) < 0.5 else x * 2

        m = Dropped()
        m.source = source
        f = wrap(m)
        out[name] = "".join(str(int(f(torch.ones((), device=device)))) for _ in range(24))
    return out


def case_values_that_steer_an_op(device, wrap):
    """Sizes, cuts and scalars that come from a tensor follow its new values."""
    x = _x(device, 0, 12)
    logits = _x(device, 0, 12, 2, 4).log_softmax(2)
    labels = torch.tensor([[1, 2, 3], [3, 1, 2]], device=device)
    programs = {
        "slice": lambda n: x[: n[0]] * 2,
        "narrow": lambda n: x.narrow(0, n[0], 2) * 2,
        "tensor_split": lambda n: [piece.sum() for piece in x.tensor_split(n)],
        "tensor_split count": lambda n: [piece.sum() for piece in x.tensor_split(n[0])],
        "split": lambda n: x[: n.sum()].split(list(n))[0] * 2,
        "one_hot": lambda n: F.one_hot(n),
        "arange": lambda n: torch.arange(n[1]),
        "linspace": lambda n: torch.linspace(n[0], n[1], 3),
        "full": lambda n: torch.full((2,), n[0]),
        "tensor of tensors": lambda n: torch.tensor([n[0], n[1]]),
        "legacy constructor": lambda n: torch.Tensor([n[0], n[1]]),
        "deepcopy": lambda n: copy.deepcopy(n) + 1,
        "format": lambda n: x * float(f"{n[0]}"),
        "numpy function": lambda n: x * float(np.sqrt(n[0])),
        "repeat_interleave": lambda n: x[:2].repeat_interleave(n.to(device)),
        "roll": lambda n: x.roll(int(n[0])),
        "pad": lambda n: F.pad(x, tuple(n)),
        "quantile": lambda n: x.quantile(n.to(device) / 10),
        "ctc lengths": lambda n: F.ctc_loss(logits, labels, n + 3, torch.tensor([2, 2])),
        "bag offsets": lambda n: F.embedding_bag(x.long(), x[:, None], (n - n[0]).to(device)),
        "segments": lambda n: torch.segment_reduce(x, "sum", offsets=n.to(device)),
        "bincount": lambda n: n.bincount(),
        "masked_fill": lambda n: x.masked_fill(x > 4, n[0]),
        "in": lambda n: x * (3 in n),
        "pad_packed": lambda n: nn.utils.rnn.pad_packed_sequence(
            nn.utils.rnn.PackedSequence(x[:8, None], torch.stack([n[1], 8 - n[1]]))
        )[0],
    }
    out = {}
    for name, fn in programs.items():
        f = wrap(fn)
        out[name] = [f(torch.tensor(n)) for n in [[2, 5]] * 4 + [[3, 7], [1, 4], [2, 5]]]
    return out


def case_handler_for_an_error_that_comes_later(device, wrap):
    """The function's own `except` handles an error that the first calls did not have."""
    eye = torch.eye(2, device=device)

    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 3 * eye)

    def solve(a):
        try:
            return torch.linalg.inv(a)
        except RuntimeError:
            return torch.linalg.pinv(a)

    def look_up(ids):
        try:
            return eye[ids] * 2
        except IndexError:
            return eye[:1] * 0

    f, g, h = wrap(factor), wrap(solve), wrap(look_up)
    out = {
        "cholesky": [_attempt(lambda: f(eye * s)) for s in (1, 2, 3, 4, -2, 5)],
        "inverse": [_attempt(lambda: g(eye * s)) for s in (1, 2, 3, 4, 0, 5)],
    }
    if device == "cpu":
        out["index"] = [_attempt(lambda: h(torch.tensor([i]))) for i in (0, 1, 0, 1, 9, 0)]
    return out


def case_handler_in_a_function_that_updates_state(device, wrap):
    """The same handlers, where the function also counts its calls in a tensor or takes a step."""
    eye, calls = torch.eye(2, device=device), torch.zeros(1, device=device)
    noise = nn.Parameter(torch.zeros((), device=device))
    optimizer = torch.optim.SGD([noise], 0.01)

    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 3 * eye)

    def counted(a):
        calls.add_(1)
        return factor(a)

    def train(a):
        loss = factor(a + noise * eye).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def look_up(ids):
        calls.add_(1)
        try:
            return eye[ids] * 2
        except IndexError:
            return eye[:1] * 0

    f, g, h = wrap(counted), wrap(train), wrap(look_up)
    out = {
        "counted": [_attempt(lambda: f(eye * s)) for s in (1, 2, 3, 4, -2, 5)],
        "training": [_attempt(lambda: g(eye * s)) for s in (1, 2, 3, 4, -2, 5)],
    }
    if device == "cpu":
        out["index"] = [_attempt(lambda: h(torch.tensor([i]))) for i in (0, 1, 0, 1, 9, 0)]
    return out


def case_schedule_that_the_function_advances(device, wrap):
    """A warm-up counter that the function itself advances ends the warm-up on time."""
    out = {}

    class Warm(nn.Module):
        def __init__(self, source):
            super().__init__()
            self.steps, self.source = 0, source

        def forward(self, x):
            if self.source is None:
                self.steps += 1
                return x * (self.steps > 4)
            return x * (next(self.source) > 4)

    for name, source in (("int", None), ("iterator", iter(range(1, 99)))):
        f = wrap(Warm(source))
        out[name] = [f(_x(device)) for _ in range(7)]
    return out


def case_copy_of_a_model_with_a_wrapped_forward(device, wrap):
    """A deep copy, as for an averaged model, runs on its own weights; pickling works."""

    def copied(how):
        m = nn.Linear(4, 2).to(device)
        m.forward = wrap(m.forward)
        with torch.no_grad():
            seen = [m(_x(device, i)) for i in range(4)]
            twin = how(m)
            twin.weight.zero_()
            return seen + [net(_x(device, i)) for i in range(3) for net in (twin, m)]

    def pickled(m):
        torch.save(m, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    return {
        "deepcopy": _attempt(lambda: copied(copy.deepcopy)),
        "pickle": _attempt(lambda: copied(pickled)),
    }


def _reloaded(f, device):
    if not hasattr(f, "save"):
        return f, 0
    with tempfile.TemporaryDirectory() as folder:
        f.save(path := os.path.join(folder, "f.graph"))
        return ruda_fusion.load(path, device=device), os.path.getsize(path)


def case_saved_graph_holds_only_what_it_reads(device, wrap):
    """A function that reads 16 bytes of a 16 MB array saves to a small file."""
    row = torch.ones(2**20, 4, device=device)[7]
    f = wrap(lambda x: x * row)
    return [f(_x(device, i)) for i in range(6)], _reloaded(f, device)[1] // 2**20


def case_quantized_transformer_layers(device, wrap):
    """PyTorch's own transformer runs quantized, also on its fast path and after it was wrapped."""
    out = {}
    for kind, block in (("int8", None), ("int4", 8), ("fp8_e5m2", 16), ("fp4_e2m1", 4)):
        m = (
            nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 1)
            .to(device)
            .eval()
        )
        f = wrap(m)
        out[kind] = _before_and_after(
            lambda i: f(_x(device, i, 1, 3, 16) / 9), lambda: ruda_fusion.quantize(m, kind, block)
        )
    return out


def case_update_of_a_quantized_weight_is_not_lost(device, wrap):
    """Merging a delta into a quantized layer's weight, as LoRA does, takes effect or raises."""
    out = {}
    for name, merge in {
        "add_": lambda w: w.add_(1),
        "data": lambda w: setattr(w, "data", w.data + 1),
        "init": nn.init.zeros_,
    }.items():
        m = ruda_fusion.quantize(nn.Linear(4, 2).to(device), "int8")
        f, raised = wrap(m), []
        seen = _before_and_after(
            lambda i: f(_x(device)),
            lambda: raised.append(isinstance(_attempt(lambda: merge(m.weight)), str)),
        )
        # Both runs share the quantizer, so the plain run states what a user expects.
        out[name] = raised[0] or not torch.equal(seen[0], seen[-1]) if hasattr(f, "stats") else True
    return out
