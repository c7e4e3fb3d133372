"""Where built things are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("RUDA_FUSION_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ruda-fusion"
