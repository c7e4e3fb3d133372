"""Write random modules whose sizes, integers and floats change from call to call.

A statement is drawn from the tables below. It is kept if it runs at two sets of sizes, and now and
then if it runs at one, so that eager also raises. In a statement, `X` and `Y` are tensors, `I` and
`J` integers, `R` a float, and `A` and `B` axes of `X`.
"""

import random
import re
from typing import NamedTuple

import torch

PRELUDE = """
import functools, math, operator, torch
import torch.nn.functional as F

class Base(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        randn = functools.partial(torch.randn, dtype=torch.float64, device=device)
        self.on = {"dtype": torch.float64, "device": device}
        self.weight, self.filters = randn(8, 8), randn(4, 8, 3)
        self.table, self.buffer = randn(24, 8), randn(6, 24, 8)
        self.cache, self.last, self.log = randn(2, 8), None, []
        self.count, self.rate, self.counts = 2, 0.5, {"seen": 3}
"""

TENSORS = """
    X + Y; X * Y; X - I; I - X; X * R; X / I; R / (X.abs() + 1); X.tanh(); X.abs() ** R; -X
    torch.add(X, Y, alpha=I); X.clamp(-R, R); torch.where(X > R, X, Y); X.masked_fill(X < 0, I)
    X.clone(); X.contiguous(); X.detach(); X.float().double(); torch.lerp(X, Y, R); X % I
    X.transpose(A, B); X.movedim(A, B); X.mT; X.unsqueeze(A); X.squeeze(); X.squeeze(A); X[None]
    X[:I]; X[I:]; X[I:J]; X[-I:]; X[:, :I]; X[:, I:J]; X[:, -I:]; X[..., ::2]; X[:, ::I]; X[:, :0]
    X[I]; X[:, I]; X[:, -1]; X[:, -1:]; X[:1]; X[..., :1]; X[:, 1:]; X[:, :-1]; X.narrow(A, I, J)
    X.select(A, I); X.diagonal(0, A, B); X.diagonal(1, A, B); X.unfold(A, 2, 1); X.unfold(A, 3, 2)
    X.as_strided((2, 3), (3, 1)); X.view(torch.int64).view(torch.float64)
    X.reshape(-1); X.view(-1); X.reshape(I, -1); X.view(-1, I); X.reshape(-1, 8); X.flatten(1)
    X.reshape(X.shape[0], -1); X.unflatten(A, (2, -1)); X.view(*X.shape[:-1], 2, -1)
    X.reshape(Y.shape); X.reshape(tuple(n for n in reversed(X.shape))); X.flatten(0, 1)
    X.expand(I, *X.shape); X[..., None].expand(*X.shape, I); X.expand_as(Y)
    X.clone().unsqueeze_(A); X.clone().transpose_(A, B); X[:1].clone().squeeze_(0)
    X.sum(A); X.mean(A, keepdim=True); X.amax(A); X.max(A).values; X.sum(); X.var(A); X.cumsum(A)
    X.softmax(A); X.logsumexp(A); X.norm(dim=A); X.sort(A).values; X.topk(I, A).values
    F.layer_norm(X, X.shape[-1:]); F.layer_norm(X, (8,)); F.layer_norm(X, (I,)); F.group_norm(X, 2)
    F.normalize(X, dim=A); F.rms_norm(X, (8,), self.weight[0]); F.glu(X, A); F.instance_norm(X)
    X @ self.weight; X @ Y; X @ Y.mT; X.mT @ Y; F.linear(X, self.weight, self.table[I])
    X @ self.weight[0]; X.flatten()[:8] @ self.weight; torch.outer(X.flatten()[:I], Y.flatten()[:5])
    torch.einsum("...id,...jd->...ij", X, Y); torch.baddbmm(X, X, self.weight.expand(len(X), 8, 8))
    F.scaled_dot_product_attention(X[:, None], Y[:, None], Y[:, None])
    F.scaled_dot_product_attention(X[None], X[None], X[None], is_causal=I > 3)
    F.conv1d(X.mT, self.filters); F.conv1d(X.mT, self.filters, Y.flatten()[:4], 2, I)
    F.conv2d(X[:, None], self.filters[:2, None, :3], padding=1, dilation=(2, 1))
    F.conv2d(X[..., None].permute(0, 2, 1, 3), self.filters[..., None])
    F.conv_transpose1d(X.mT, self.filters.transpose(0, 1), stride=2, padding=1)
    F.max_pool2d(X, 2); F.avg_pool2d(X, 3, 2, 1, ceil_mode=True); F.max_pool1d(X.mT, 3, 2)
    F.adaptive_avg_pool2d(X, (2, I)); F.avg_pool1d(X.mT, 2); F.adaptive_avg_pool2d(X, 1)
    F.interpolate(X[None], scale_factor=2); F.interpolate(X[None], (I, J), mode="bilinear")
    F.interpolate(X.mT, scale_factor=R); F.interpolate(X.mT, I, mode="linear")
    F.pad(X, (0, 0, I, 0)); F.pad(X, (1, -I), value=R); F.pad(X, (0, 0, 2, I), mode="reflect")
    F.pad(X, (0, 0, 0, -X.shape[1] % 4)); F.pad(X, (I, 1), mode="replicate")
    F.pad(X, (0, 0, 1, I), mode="circular")
    torch.cat([X, Y], A); torch.cat([X, X], A); torch.stack([X, Y], A); X.chunk(2, A)[-1]
    X.split(I, A)[-1]; X.split([I, X.shape[A] - I], A)[1]; X.unbind(A)[1]; X.tensor_split(2, A)[0]
    X.repeat(I, *[1] * X.dim()); X.tile(2); X.repeat_interleave(2, A); X.repeat_interleave(I, A)
    X.flip(A); X.roll(I, A); X.tril(I); X.triu(1); X.diff(dim=A); torch.diag_embed(X[0])
    X[:, torch.arange(I, device=x.device)]; X[[0, 2]]; X[:, [1, I]]; X.gather(A, X.argsort(A))
    X.index_select(A, torch.arange(1, I, device=x.device)); self.table[ids]; self.table[ids[I]]
    F.embedding(ids + I, self.table); self.table[ids[0]] + self.table[ids[I]]
    X.scatter(A, X.argsort(A), Y); X.index_fill(A, ids[:2], R); F.one_hot(ids, 24).double()
    F.cross_entropy(X[0], ids); X + self.table[: X.shape[1]]; self.table[I : I + J]
    self.buffer[: len(X), :I]; self.cache; torch.zeros_like(X); X.new_full((I, 8), R)
    torch.ones(I, J, **self.on); torch.arange(I, J, **self.on); torch.eye(I, **self.on)
    torch.arange(I, device=x.device).double(); torch.linspace(0, R, I, **self.on)
    torch.tensor(I, **self.on); torch.tensor([R], **self.on); torch.tensor([I, J], **self.on)
    torch.full((3,), I * 30, dtype=torch.uint8, device=x.device).double()
    torch.empty(I, 8, **self.on).fill_(R); torch.empty_like(X).copy_(Y); X.new_empty(I).zero_()
    torch.mul(X, Y, out=torch.empty_like(X)); torch.matmul(X, self.weight, out=X.clone())
    F.dropout(X, 0.3); torch.rand_like(X); torch.randn(I, 8, **self.on); X.clone().normal_()
    torch.randint(3, I, (J,), **self.on); torch.randperm(I, device=x.device).double()
    torch.view_as_real(torch.view_as_complex(X.unflatten(-1, (-1, 2))) * 2)
    X + 1 if I > J else X * 2; X if I % 2 else X.cos(); X.sin() if R < 1 else X
    X * 2 if X.shape == Y.shape else X; X * 2 if X.is_contiguous() else X; sum([X, Y])
    X * 2 if X.sum() > 0 else X; X * 2 if hasattr(X, "shape") else X
"""
INTEGERS = """
    X.shape[A]; X.size(A); len(X); X.numel() // 8; X.stride(A) % 7; I + J; I - J; I + 1; I - 2
    I * 2; I // 2; I % J; -I % 4; (I + 3) // 4; min(I, J); max(I, 4); abs(I - J); I**2 % 11; I & 6
    int(R * I); math.ceil(I / 2); round(R); sum(X.shape) // 2; math.prod(X.shape[:2]); I >> 1
    divmod(I, 3)[0]; len(range(I)); [3, 5, 2][I % 3]; len(f"{I * J}"); I if I in (3, 8) else J
    functools.reduce(operator.add, X.shape) % 9; next(map(I.__add__, [1])); I - (I > J); I or 3
    self.count; self.counts["seen"]; self.cache.shape[0]; (I - J) // 3; (I - 9) % J
"""
FLOATS = """
    R * 2; R + I; I / J; 1 / math.sqrt(I); I**-0.5; -R; max(R, 0.75); float(I); self.rate; R - 1
"""
WRITES = """
    X.add_(1); X.mul_(R); X.add_(Y); X[I] = R; X[:, :I] = 0; X[:, I] = J; X[:, I:J].zero_()
    X.copy_(Y); X[:I] = X[J : J + I]; X[:, :I] += X[:, -I:]; X.masked_fill_(X > R, 0); X[X > 1] = I
    X.flatten()[:I].copy_(X.flatten()[J : J + I]); torch.neg(X[:I], out=X[-I:]); X.tril_(I)
    self.buffer[: len(X), I : I + X.shape[1]] = X; self.table[I] = X.flatten()[:8]
    self.table.index_add_(0, ids, X[0]); self.table[I:J] *= R; self.buffer[:, :, I].fill_(R)
    self.cache = torch.cat([self.cache, X.reshape(-1, 8)[:2]]); self.last = X; self.last = I
    self.cache = torch.cat([self.cache, self.table[I, None]])[-12:]; self.log.append((I, X.shape))
    self.count += 1; self.count = I; self.count = self.count % 9 + 2; self.rate *= 0.9
    self.rate = R; self.counts["seen"] += I % 3; self.counts["last"] = R; assert I != 7
"""
MAX_ELEMENTS = 2**14
MAX_INTEGER = 200


class Sizes(NamedTuple):
    """What the arguments of one call are made from."""

    batch: int
    length: int
    other: int
    width: int
    k: int
    t: float
    layout: str


class Program(NamedTuple):
    """The source of the class `Model`, and the sizes of each call."""

    source: str
    calls: list[Sizes]


def arguments(sizes, device):
    """The arguments of a call, which depend on nothing but its sizes and the global seed."""
    batch, length, other, width, k, t, layout = sizes

    def randn(*shape):
        return torch.randn(*shape, dtype=torch.float64, device=device)

    if layout == "transposed":
        x = randn(length, batch, width).transpose(0, 1)
    elif layout in ("cut", "shared"):
        whole = randn(batch, max(12, length + 1, other), width)
        x = whole[:, 1 : length + 1]
    else:
        x = randn(batch, length, width)
    y = whole[:, -other:] if layout == "shared" else randn(batch, other, width)
    return x, y, torch.randint(8, (length,), device=device), k, t


def generate(seed):
    rng = random.Random(seed)
    calls = _calls(rng)
    torch.manual_seed(seed)
    trials = [_variables(sizes) for sizes in calls[1:3]]
    names = {"X": ["x", "y"], "I": ["k", "n"], "R": ["t"]}
    lines = ["n = x.shape[1]"]
    for number in range(rng.randint(2, 7)):
        table, kind = rng.choices(
            [(TENSORS, "X"), (INTEGERS, "I"), (FLOATS, "R"), (WRITES, None)], [12, 4, 1, 3]
        )[0]
        name, template = f"v{number}", rng.choice(re.split(r"\s*[;\n]\s*", table.strip()))
        for _ in range(6):
            line = _filled(f"{name} = {template}" if kind else template, names, trials[0], rng)
            if _runs(line, name, trials, is_risky=rng.random() < 0.3):
                lines.append(line)
                names.get(kind, []).append(name)
                break
    made = [name for own in names.values() for name in own if name[0] == "v"]
    lines.append(f"return [{', '.join(name for name in made if rng.random() < 0.8)}]")
    heading = "class Model(Base):\n    def forward(self, x, y, ids, k, t):\n"
    return Program(heading + "".join(f"        {line}\n" for line in lines), calls)


def _calls(rng):
    """The first calls have ordinary sizes. Some numbers never change, and some change together."""
    layout = rng.choice(["dense"] * 4 + ["transposed", "cut", "shared"])
    batch, is_tied = rng.choice([1, 2, 3, None, None]), rng.random() < 0.5
    k, t = rng.choice([3, None, None]), rng.choice([0.5, None])
    widths = rng.choice([[8], [8], [8], [4, 6, 8, 8, 10]])
    calls = []
    for call in range(14):

        def size(*usual, is_odd=call > 3):
            odd = [0, 1, 2, 2, 8, 12, 24, 25]
            return rng.choice(odd) if is_odd and rng.random() < 0.15 else rng.randint(*usual)

        length = size(5, 11)
        other = length if is_tied and (call < 5 or rng.random() < 0.9) else size(3, 11)
        floats = [0.0, -0.0, 1.0, 2.0, -1.5] if call > 3 and rng.random() < 0.2 else []
        numbers = k or size(2, 6), t or rng.choice(floats or [rng.uniform(0.2, 1.8)])
        own = layout if call < 5 or rng.random() < 0.9 else "dense"
        rows = batch or min(size(2, 5), 8)
        calls.append(Sizes(rows, length, other, rng.choice(widths), *numbers, own))
    return calls


def _variables(sizes):
    names = {"n": sizes.length}
    exec(PRELUDE, names)
    given = zip(("x", "y", "ids", "k", "t"), arguments(sizes, "cpu"), strict=True)
    return names | dict(given, self=names["Base"]("cpu"))


def _filled(template, names, variables, rng):
    """The statement, with a variable or a constant for each capital letter."""

    def pick(kind, *constants):
        own = names[kind]
        return own[-1] if rng.random() < 0.4 else rng.choice([*own, *constants])

    chosen = {"X": pick("X"), "Y": pick("X"), "I": pick("I"), "J": pick("I", "2", "8")}
    rank = max(variables[chosen["X"]].dim(), 1)
    chosen |= {"R": pick("R"), **{axis: str(rng.randrange(-rank, rank)) for axis in "AB"}}
    return re.sub(r"\b[XYIJRAB]\b", lambda found: chosen[found[0]], template)


def _runs(line, name, trials, is_risky):
    """Run a statement on each set of variables. Returns whether it is worth keeping."""
    for at, variables in enumerate(trials):
        try:
            exec(line, variables)
        except Exception:
            if not at or not is_risky:
                return False
            variables[name] = trials[0].get(name)
        value = variables.get(name)
        if isinstance(value, torch.Tensor) and value.numel() > MAX_ELEMENTS:
            return False
        if type(value) is complex or (type(value) is int and abs(value) > MAX_INTEGER):
            return False
    return True
