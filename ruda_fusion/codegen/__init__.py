"""Code generators: each turns a kernel of the IR into source, and that into runnable code.

There is a folder for each backend. `backend.py` defines what a backend must provide.
"""

from ruda_fusion.codegen.backend import Backend
from ruda_fusion.codegen.llvm import LlvmBackend
from ruda_fusion.codegen.numpy import NumpyBackend
from ruda_fusion.codegen.triton import TritonBackend

# For each type of device, the default is the first backend here that works on this machine.
BACKENDS: dict[str, Backend] = {
    "triton": TritonBackend(),
    "llvm": LlvmBackend(),
    "numpy": NumpyBackend(),
}
