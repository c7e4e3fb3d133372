"""A lazy fusion compiler for PyTorch: `with ruda_fusion.fuse():` around the code you have."""

import importlib
from typing import TYPE_CHECKING, Any

from ruda_fusion import caching  # noqa: F401 (it notes the time of this import)
from ruda_fusion.engine import exports, imports

if TYPE_CHECKING:
    from ruda_fusion.context import backends, disable, enable, fuse, sync
    from ruda_fusion.contiguous import into_contiguous, into_contiguous_aligned
    from ruda_fusion.own_device import device
    from ruda_fusion.quantization import Quantized, quantize
    from ruda_fusion.replay.saved.loaded import load
    from ruda_fusion.replay.wrappers import capture

__version__ = "0.1.0"
__all__ = [
    "Quantized",
    "backends",
    "capture",
    "device",
    "disable",
    "enable",
    "fuse",
    "into_contiguous",
    "into_contiguous_aligned",
    "load",
    "quantize",
    "sync",
]
_MODULES = {
    "capture": "replay.wrappers",
    "load": "replay.saved.loaded",
    **dict.fromkeys(("into_contiguous", "into_contiguous_aligned"), "contiguous"),
    **dict.fromkeys(("Quantized", "quantize"), "quantization"),
    "device": "own_device",
}


def _register_quantizer(registry: Any, _: str) -> None:
    """Let `from_pretrained` load quantized models. Before version 5 it had other hooks."""
    if hasattr(getattr(registry, "HfQuantizer", None), "get_quantize_ops"):
        importlib.import_module(f"{__name__}.quantization.pretrained")


exports.watch()
imports.ImportWatcher(["transformers.quantizers.auto"], _register_quantizer)


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that importing the package does not load PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Under `ruda-fusion run` this starts fusion, which must find no module of ours half imported.
    importlib.import_module("torch")
    module = _MODULES.get(name, "context")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
