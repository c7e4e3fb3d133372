"""Record a whole function, replay it without its Python, and save it to a file."""

from ruda_fusion.capturing.function import capture
from ruda_fusion.capturing.loaded import load

__all__ = ["capture", "load"]
