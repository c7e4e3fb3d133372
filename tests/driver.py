"""Stand-ins for CUDA's driver and HIP's runtime, so that a CPU tests how plans are launched.

Each is also a backend, which wraps numpy's kernels as device binaries. They get nothing but the
bytes of their parameters, as the executor lays them out.
"""

import ctypes
import struct
from typing import NamedTuple

from ruda_fusion.codegen.numpy import NumpyBackend
from ruda_fusion.trace.plan import Code, DeviceBinary

_POINTER = ctypes.c_void_p
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, *[ctypes.c_uint] * 7, _POINTER, _POINTER, ctypes.POINTER(_POINTER)
)
_SUCCEED = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)(lambda _: 0)
_FAILED = 719
_APART = 2**48
_LETTERS = {"float32": "f", "float64": "d"}


class _Memory(NamedTuple):
    address: int
    size: int

    def data_ptr(self):
        return self.address

    def nbytes(self):
        return self.size


class Driver(NumpyBackend):
    END_TAG = 0
    cuCtxPushCurrent_v2 = cuCtxPopCurrent_v2 = cuStreamIsCapturing = _SUCCEED

    def __init__(self):
        super().__init__()
        self.cuLaunchKernel = _LAUNCH(self._launch)
        # By their handles, which start at 1.
        self._kernels = [None]
        self._entries = {}

    def __getattr__(self, name):
        """The rest of the driver has nothing to do."""
        if not name.startswith("cu"):
            raise AttributeError(name)
        return lambda *_: 0

    def cuModuleGetFunction(self, handle, module, symbol):
        handle._obj.value = int(symbol)
        return 0

    def fingerprint(self, device):
        """Its kernels need their sources' arguments, which the disk cache does not keep."""
        return None

    def emit(self, name, kernel, arguments):
        source = super().emit(name, kernel, arguments)
        # numpy checks what a GPU does not, so each buffer's bytes come as more numbers. Being keys,
        # they must all differ.
        for at, (value, _) in enumerate(arguments.buffers, 1):
            arguments.numbers[value.nbytes + at * _APART] = ""
        return source

    def build(self, sources, device):
        codes, compiled = super().build(sources, device)
        return list(map(self._wrap, sources, codes)), compiled

    def _wrap(self, source, code):
        if code not in self._entries:
            arguments = source.arguments
            buffers, numbers = len(arguments.buffers), len(arguments.numbers)
            scalars = "".join(_LETTERS.get(node.dtype.name, "q") for node in arguments.scalars)
            layout = "P" * buffers + ("iq" * numbers)[: numbers - buffers] + "q" * buffers + scalars
            entry = DeviceBinary(b"", str(len(self._kernels)), layout, 1, 0)
            self._kernels.append((code.compiled, layout, buffers, buffers + numbers))
            self._entries[code] = Code(code.name, code.source, entry)
        return self._entries[code]

    def _launch(self, handle, *others):
        try:
            assert [others[-1][at] or 0 for at in (0, 2, 4)] == [1, 2, self.END_TAG]
            run, layout, buffers, scalars = self._kernels[handle]
            values = struct.unpack(layout, ctypes.string_at(others[-1][1], struct.calcsize(layout)))
            sizes = [size % _APART for size in values[scalars - buffers : scalars]]
            storages = list(map(_Memory, values[:buffers], sizes))
            run(storages, values[buffers:scalars], values[scalars:], 1)
        except Exception:
            return _FAILED
        return 0


class HipRuntime(Driver):
    """Its kernels launch only on device 0, while device 1 is the program's current one."""

    END_TAG = 3
    hipModuleGetFunction = Driver.cuModuleGetFunction

    def __init__(self):
        super().__init__()
        self.current = 1
        self.hipModuleLoadData = lambda *_: 0
        self.hipModuleLaunchKernel = _LAUNCH(lambda *args: self.current or self._launch(*args))
        self.hipGetDevice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))(self._get)
        self.hipSetDevice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(self._set)

    def _get(self, into):
        into[0] = self.current
        return 0

    def _set(self, index):
        self.current = index
        return 0
