"""Record a whole function, replay it without its Python, and save it to a file."""

from ruda_fusion.capturing.function import capture

__all__ = ["capture"]
