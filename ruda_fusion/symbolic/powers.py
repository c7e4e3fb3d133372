"""Rounding to powers of two."""


def power_above(size: int) -> int:
    """The least power of two that is at least a positive size."""
    return 1 << (size - 1).bit_length()


def power_below(size: float) -> int:
    """The greatest power of two that is at most the size, and at least 1."""
    return 1 << max(int(size).bit_length() - 1, 0)
