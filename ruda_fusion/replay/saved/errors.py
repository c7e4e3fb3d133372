"""How a file is refused."""

from typing import Any, TypeVar

Expected = TypeVar("Expected")


class InvalidFile(ValueError):
    """What is wrong with a file, as a phrase."""


class TooIntricate(InvalidFile):
    """A file's expressions exceed the format's limits."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise InvalidFile(complaint)


def expect(value: Any, kind: type[Expected], length: int | None = None) -> Expected:
    if type(value) is not kind:
        raise InvalidFile(f"it has {value!r:.40} in place of a {kind.__name__}")
    if length is not None and len(value) != length:  # type: ignore[arg-type]
        raise InvalidFile(f"{value!r:.40} has the wrong length")
    return value


def expect_integer(value: Any, least: int = -(2**63), below: int = 2**63) -> int:
    if not least <= expect(value, int) < below:
        raise InvalidFile(f"the number {value!r:.40} is out of range")
    return value
