"""Small models that need no other library."""

import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, cache):
        q, k, v = (
            t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        p = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=not cache)
        x = x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))
        return x, None if x.requires_grad else (k, v)


class Decoder(nn.Module):
    def __init__(self, layers=2, width=16, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(layers))

    def forward(self, ids, caches=None):
        x, grown = self.embedding(ids), []
        for at, layer in enumerate(self.layers):
            x, cache = layer(x, caches and caches[at])
            grown.append(cache)
        return self.head(x), grown

    def tokens(self, ids):
        """An endless greedy decoding, which reads each token."""
        caches = None
        while True:
            with torch.no_grad():
                logits, caches = self(ids, caches)
                ids = logits[:, -1:].argmax(-1)
            yield ids.item()

    def loss(self, ids):
        return F.cross_entropy(self(ids)[0].flatten(0, 1), ids.roll(-1, 1).flatten())


class Attending(nn.Module):
    """It has state, attention, and an op that no lazy device has."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8).requires_grad_(False)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        heads = self.project(x).view(1, -1, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        self.total += y.transpose(1, 2).reshape(-1, 8).sum(0)
        return (x + self.total).frexp()[1] + x * 2


def saved_attention(path):
    """Save a graph of an `Attending` for any length, and return the module."""
    captured = ruda_fusion.capture(model := Attending())
    for rows in (5, 5, 6, 6, 7, 7):
        captured(torch.randn(rows, 8))
    captured.save(path)
    return model


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


def losses(model, optimizer, loss_of, steps):
    """The loss of each of some training steps."""
    found = []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        optimizer.step()
        found.append(loss.item())
    return found
