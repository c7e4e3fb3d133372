"""Unusual tensors, errors, control flow and very large graphs."""

from typing import ClassVar

import numpy as np
import torch
from torch import nn

from tests.differential.cases.common import raised, real

# Unusual tensors


def case_complex_conj_and_neg_views(device):
    """Conjugate and negative views keep their sign when read and when written through."""
    z = torch.complex(real(device, 4) * 2, real(device, 4) + 1)
    conj = z.conj()
    negative = conj.imag
    reads = conj * z, negative + 1, negative.sum()
    negative.add_(5)
    torch.view_as_real(z)[:, 0].mul_(3)
    return reads, z, conj + 0, conj.is_conj(), negative.is_neg(), negative.tolist()


def case_sparse_from_computed_parts(device):
    """A sparse tensor takes computed indices and values, and sees writes to its values."""
    index = torch.arange(3, device=device)
    values = real(device, 3) * 2
    sparse = torch.sparse_coo_tensor(torch.stack([index, 2 - index]), values, (3, 3)).coalesce()
    first = sparse.to_dense()
    stored = sparse.values()
    before = stored + 1
    sparse.mul_(2)
    stored.add_(100)
    product = torch.sparse.mm(sparse, real(device, 3, 2) + 1)
    return first, before, product, (first - 4).relu().to_sparse_csr().to_dense()


def case_meta_tensors_beside_real_ones(device):
    """Meta tensors carry shapes and strides only, and do not disturb real work."""
    y = real(device, 2, 3) * 2
    meta = (y.to("meta").t() + 1).softmax(0)
    with torch.device("meta"):
        huge = (torch.ones(10**6, 10**6) * 2).sum(0)
    facts = meta.device.type, tuple(meta.shape), meta.stride(), tuple(huge.shape)
    return facts, raised(lambda: meta.sum().item()), y + 1


def case_zero_size_and_zero_dim(device):
    """Empty and 0-dim tensors follow the usual rules for reduction and type promotion."""
    empty = real(device, 0, 3) + 1
    scalar = real(device, dtype=torch.float64) * 2
    host_scalar = real("cpu") + 1
    x = real(device, 3)
    scaled = x * host_scalar
    host_scalar.add_(100)
    reductions = empty.sum(0), empty.sum(1), empty.prod(), (empty > 0).all(), empty.mean().isnan()
    mixed = empty * x, torch.cat([empty, x[None]]), x.half() * scalar, scalar.sum(0), scaled
    return reductions, mixed, raised(lambda: empty.amax(0))


def case_equal_scalars_of_different_kinds(device):
    """1, 1.0 and True, or 0.0 and -0.0, compare equal in Python but give different results."""
    flags = real(device, 4) > 4
    x = real(device, 4)
    big = real(device, 4, dtype=torch.int64)
    kinds = [flags + scalar for scalar in (1, 1.0, True)]
    signs = [(x * zero).reciprocal() > 0 for zero in (0.0, -0.0)]
    return kinds, signs, (big + (2**53 + 1)).tolist(), (big.to(torch.uint8) * 100) // 3


class Tagged(torch.Tensor):
    calls: ClassVar = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("add", "mul", "sum", "copy_"):
            cls.calls.append(func.__name__)
        return super().__torch_function__(func, types, args, kwargs)


def case_user_subclass(device):
    """A subclass keeps its type and its __torch_function__ sees only the user's own calls."""
    Tagged.calls.clear()
    source = real(device, 4) * 2
    tagged = source.as_subclass(Tagged)
    result = tagged.mul(3).add(source)
    source.add_(1)
    total = tagged.sum()
    return result, total, result.tolist(), list(Tagged.calls)


@torch.library.custom_op("cases_unusual::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.cumsum((x * 2).cpu().numpy())).to(x.device)


def case_custom_op_using_numpy(device):
    """A custom op sees its computed input and the tensors that it computes itself."""
    x = real(device, 5) + 1
    first = running_total(x) - 1
    x.mul_(2)
    return first, running_total(x)


# Errors and control flow


def case_work_continues_after_shape_and_dtype_errors(device):
    """Shape and dtype errors are raised at their own line and leave other work intact."""
    x = real(device, 2, 3)
    y = x * 2
    n = x.long()
    x.add_(1)
    errors = [
        raised(lambda: y + real(device, 4)),
        raised(lambda: y[0].add_(x)),
        raised(lambda: y.view(5)),
        raised(lambda: y.sum(2)),
        raised(lambda: n.mul_(0.5)),
        raised(lambda: n.mean()),
        raised(lambda: (y > 4) - (x > 4)),
        raised(lambda: y & x),
    ]
    return errors, y + x, n


def case_integer_division_by_zero_on_cpu(device):
    """Integer division by zero raises at its own line, even when the result is unused."""
    n = real("cpu", 4, dtype=torch.int64)
    pending = real(device, 4) * 2
    errors = [
        raised(lambda: n // (n - n)),
        raised(lambda: n % 0),
        raised(lambda: torch.div(n + 1, n * 0, rounding_mode="trunc")),
        raised(lambda: torch.fmod(n, n - n[2])),
    ]
    return errors, pending + 1, n // 2


def case_data_dependent_control_flow(device):
    """Loops, branches and output shapes that depend on values take the same path."""
    n = real(device, 6, dtype=torch.int64)
    path = []
    while (n != 1).any() and len(path) < 50:
        n = torch.where(n == 1, n, torch.where(n % 2 == 0, n // 2, n * 3 + 1))
        path.append(int(n.argmax()) if n.sum() > 20 else len(n[n > 1]))
    return path, n, (n * torch.arange(6, device=device) > 2).nonzero()


# Large graphs and whole modules


def case_chain_of_20000_ops(device):
    """A very long chain finishes without running out of stack or time."""
    x = real(device, 8)
    for step in range(10_000):
        x = step % 7 - x
        x = x + 1
    return x


def case_diamond_60_deep(device):
    """A value used twice at each of 60 levels is computed once per level."""
    x = real(device, 8)
    for _ in range(60):
        x = ((x + 3) + (x - 1)) * 0.5
    return x


def case_transformer_encoder_with_padding_mask(device):
    """An encoder in eval mode gives the same output, padded positions included."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).to(device).eval()
    x = torch.randn(3, 5, 8, device=device) * 2
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3], [2]], device=device)
    with torch.no_grad():
        return encoder(x, src_key_padding_mask=padding)
