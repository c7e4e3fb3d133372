"""Record a whole function, replay it without its Python, and save it to a file."""

from ruda_fusion.replay.captured import capture
from ruda_fusion.replay.saved.loaded import load

__all__ = ["capture", "load"]
