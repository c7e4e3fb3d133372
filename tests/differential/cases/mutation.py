"""Writes in place and through aliases, which must keep their order among the reads."""

import torch
from torch import nn

from tests.differential.cases.common import raised, real


def case_write_after_read(device):
    """A result keeps the values that its inputs had before they were overwritten."""
    x = real(device, 3, 4)
    doubled, total, copy = x * 2, x.sum(0), x.clone()
    x.add_(100)
    shifted = x - doubled
    doubled.zero_()
    x.normal_()
    return doubled, total, copy, shifted, x


def case_writes_through_views_and_older_aliases(device):
    """Every alias of a computed tensor sees writes made through any other alias."""
    y = real(device, 4, 4) + 1
    flat, transposed, detached = y.view(-1), y.t(), y.detach()
    before = transposed * 1
    y[1].mul_(2)
    transposed[2].add_(10)
    middle = flat.sum()
    y.diagonal().zero_()
    flat[::5] -= 3
    detached[y > 12] = -1
    return y, flat, transposed, before, middle


def case_overlapping_writes(device):
    """Writes computed from the same tensor use its old values; unsafe overlap is refused."""
    x, m = real(device, 2000), real(device, 40, 40)
    x[1:] = x[:-1] * 2
    x.copy_(x.flip(0))
    x.sub_(x[0].clone())
    m.copy_(m.t() + m)
    m -= m.amax(0, keepdim=True)
    errors = [
        raised(lambda: x[1:].add_(x[:-1])),
        raised(lambda: x[:1].expand(4).add_(1)),
    ]
    return x, m, errors


def case_out_argument(device):
    """out= returns the same object, and resizes, casts or writes through a view as needed."""
    a, b = real(device, 2, 3), real(device, 2, 3)
    grown = torch.empty(0, device=device)
    same = torch.add(a, b, out=grown) is grown
    wide = torch.zeros(2, 3, dtype=torch.float64, device=device)
    torch.mul(grown, 2, out=wide)
    table = torch.zeros(3, 2, device=device)
    torch.sum(a * b, 0, out=table[:, 1])
    old = a + 0
    torch.sub(b, a, out=a)
    return same, grown, wide, table, old, a


def case_resize_in_place(device):
    """resize_ keeps the leading values of a computed tensor and leaves earlier results alone."""
    x = real(device, 6)
    grown = x * 2
    earlier = grown + 1
    grown.resize_(400)
    grown[6:] = 5
    shrunk = x + 3
    shrunk.resize_(2, 2)
    return earlier, grown, shrunk * 2


def case_data_assignment(device):
    """Assigning .data rebinds the tensor without changing results computed before."""
    p = nn.Parameter(real(device, 4))
    old = p.data
    before = p * 2
    p.data = p.data * 10 + 1
    after = p * 2
    p.data.add_(1)
    y = old + 1
    y.data = real(device, 2, 3, dtype=torch.float64)
    return old, before, after, p, y, y + 1


def case_in_place_shape_changes(device):
    """t_, unsqueeze_ and squeeze_ affect later ops only."""
    x = real(device, 2, 3)
    y = x * 2
    before = y + 1
    x.t_()
    y.t_()
    after = y + x
    y.unsqueeze_(0)
    summed = y.sum(1)
    summed.squeeze_()
    return x, y, before, after, summed


def case_parameter_from_computed_tensor(device):
    """A Parameter made from a computed tensor shares its memory and trains normally."""
    source = real(device, 4) * 0.5
    p = nn.Parameter(source)
    optimizer = torch.optim.SGD([p], lr=0.125, momentum=0.5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        loss = (p * p).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return p, p.grad, source, losses, p.is_leaf


def case_load_state_dict_between_calls(device):
    """Outputs use the weights and running statistics in place at the time of each call."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.LayerNorm(4)).to(device)
    x = torch.randn(8, 3, device=device)
    snapshot = {k: v.clone() for k, v in model.state_dict().items()}
    with torch.no_grad():
        first = model(x * 2)
        model.load_state_dict({k: v * 2 + 1 for k, v in model.state_dict().items()})
        second = model.eval()(x * 2)
        changed = {k: v.clone() for k, v in model.state_dict().items()}
        model.load_state_dict(snapshot)
    return first, second, changed, dict(model.state_dict())
