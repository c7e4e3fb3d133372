"""Random modules for the training fuzzer. Each of their values is [batch, length, WIDTH]."""

import torch
import torch.nn.functional as F  # noqa: F401 (the random source uses it)
from torch import nn

WIDTH = 4

# `a` and `b` are earlier values, `w` is a matrix, `v` a vector, and `ids` are indices.
EXPRESSIONS = [
    *("{a} + {b}", "{a} * {b}", "{a} - 0.5 * {b}", "{a} / (2 + {b}.square())", "{a} + {v}"),
    *("{a} * {v}", "{a}.tanh()", "{a}.sigmoid()", "F.gelu({a})", "F.silu({a})", "{a}.relu()"),
    *("({a} * 0.1).tanh().exp()", "{a}.softmax(-1)", "{a}.log_softmax(1)", "{a}.cumsum(1) * 0.1"),
    *("F.linear({a}, {w})", "F.linear({a}, {w}, {v})", "{a} @ {w}", "{a} @ {w}.t()"),
    *("F.linear({a}, {w}, {v}).relu_()", "({a} + 1).mul_({b})", "({a} * 2).add_({v})"),
    *("({a} + {v}).tanh_()", "F.layer_norm({a}, (WIDTH,), {v}, {v})", "F.dropout({a}, 0.3)"),
    *("{a} - {a}.mean(1, keepdim=True)", "{a} * {b}.amax(-1, keepdim=True)", "{a}.flip(1)"),
    *("{a} * {b}.detach()", "torch.where({b} > 0, {a}, {v})", "{a}.masked_fill({b} > 0.5, 0.0)"),
    *("{a}.roll(1, 2)", "{a}.transpose(0, 1).contiguous().transpose(0, 1)", "{a}.clamp(-0.5, 0.5)"),
    *("torch.cat([{a}[..., 2:], {b}[..., :2]], -1)", "torch.cat({a}.chunk(2, -1)[::-1], -1)"),
    *("torch.stack({a}.unbind(-1)[::-1], -1)", "{a} + {b}[:, :1]", "{a} + {w}[0]"),
    *(
        "{a} + F.embedding(ids, {w})",
        "{a} + {w}[ids]",
        "{a}.sort(-1).values",
        "{a}.var(1, keepdim=True) + {b}",
    ),
    "{a} + {b}.gather(-1, ids[..., None])",
    "{a} * {b}.prod(-1, keepdim=True).tanh()",
    "({a} @ {b}.mT).softmax(-1) @ {b}",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {b}[None], is_causal=True)[0]",
    "F.conv1d({a}.mT, {w}[..., None], {v}).mT",
    "self.norm({a}.mT).mT",
    "self.linear({a})",
    "F.pad({a}, (1, 0), mode='circular')[..., :WIDTH]",
    "{a} + {b}.sum(1).unsqueeze_(1)",
    "({a}.mT * 2).transpose_(1, 2)",
    "{a}.view_as({a})",
    "overwritten({a}, {b})",
    "without_grad({a}) * {b}",
    "{a} * self.scale",
]
# These keep the whole call from being replayed, so they are rare.
UNUSUAL = ["Doubled.apply({a})", "spoiled({a})", "{a} + torch.ones_like({b}).requires_grad_()"]


def overwritten(a, b):
    result = a.clone()
    result[..., 1:3] = b[..., :2] * 2
    result[:, 0] *= 0.5
    return result


def without_grad(a):
    with torch.no_grad():
        return a.sin()


def spoiled(a):
    """A backward pass through this raises."""
    return a.sigmoid().add_(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def random_source(random):
    """The source of a `forward`. Its results feed each other, or are never used."""
    values, lines = ["x"], []
    for at in range(random.randint(2, 12)):
        pool = UNUSUAL if random.random() < 0.01 else EXPRESSIONS
        operands = {name: random.choice(values[-3:]) for name in "ab"}
        weights = {"w": f"self.w{random.randrange(3)}", "v": f"self.v{random.randrange(3)}"}
        lines.append(f"h{at} = {random.choice(pool).format(**operands, **weights)}")
        values.append(f"h{at}")
    results = [values[-1], *random.sample(values[1:-1], min(len(values) - 2, random.randrange(3)))]
    if random.random() < 0.5:
        results.insert(0, f"{values[-1]}.square().mean()")
    if random.random() < 0.2:
        lines.append(f"self.kept = {random.choice(values)}")
    body = [*lines, f"return [{', '.join(results)}]"]
    return "def forward(self, x, ids):\n" + "".join(f"    {line}\n" for line in body)


def random_model(random, source, device):
    scope = dict(globals())
    exec(source, scope)
    model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
    for at in range(3):
        setattr(model, f"w{at}", nn.Parameter(torch.randn(WIDTH, WIDTH) / 2))
        setattr(model, f"v{at}", nn.Parameter(torch.randn(WIDTH) / 2))
    model.linear, model.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
    model.scale, model.kept = 0.5, None
    if random.random() < 0.3:
        model.linear.weight = model.w0
    for parameter in model.parameters():
        parameter.requires_grad_(random.random() < 0.8)
    model.v2.requires_grad_()
    return model.to(device, torch.float64)
