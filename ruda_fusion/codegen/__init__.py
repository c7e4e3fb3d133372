"""Kernel description in, launch record out: a folder for each backend."""

from ruda_fusion.codegen.backend import Backend
from ruda_fusion.codegen.llvm import LlvmBackend
from ruda_fusion.codegen.numpy import NumpyBackend
from ruda_fusion.codegen.triton import TritonBackend

# For each type of device, the first that works is the default.
BACKENDS: dict[str, Backend] = {
    "triton": TritonBackend(),
    "llvm": LlvmBackend(),
    "numpy": NumpyBackend(),
}
