"""Record a whole function, replay it without its Python, and save it to a file."""

from ruda_fusion.replay.saved.loaded import load
from ruda_fusion.replay.wrappers import capture

__all__ = ["capture", "load"]
