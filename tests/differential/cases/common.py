"""What the cases share."""

import torch


def real(device, *shape, dtype=torch.float32):
    """A tensor that already holds data: whole numbers 1..9, so arithmetic on it is exact."""
    return torch.randint(1, 10, shape, dtype=dtype, device=device)


def raised(fn):
    """The name of the exception that fn() raises, or None."""
    try:
        fn()
    except Exception as error:
        return type(error).__name__
    return None


def needs(owner, name):
    """Marks a case that uses something which newer versions of PyTorch have removed."""

    def mark(case):
        case.is_possible = hasattr(owner, name)
        return case

    return mark
