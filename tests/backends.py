"""Backends that let a machine without a GPU test the Triton emitter, and small tensors test tiling.

`interpreter` compiles each kernel for sm_90, and runs it on CPU tensors in Triton's interpreter.
The `small` ones have tiles of a few elements and free launches, so that small tensors take the
paths of large ones.
"""

import dataclasses
import functools
import linecache
import types

import numpy as np
import torch

from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.backend import Arguments
from ruda_fusion.codegen.numpy import NumpyBackend
from ruda_fusion.codegen.triton import TritonBackend
from ruda_fusion.codegen.triton.toolchain import compile_for_cuda
from ruda_fusion.program.plan import Code

_UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_TORCH_NAMES = {"rint": "round"}


class Interpreter(TritonBackend):
    device_type = "cpu"

    def __init__(self, compile_too=True):
        super().__init__()
        self.compile_too = compile_too
        # The PTX of each kernel by its source, and how many were run in the interpreter.
        self.ptx = {}
        self.interpreted = 0
        self._stand_ins = {}

    def unavailable(self):
        return None

    def emit(self, name, kernel, arguments):
        source = super().emit(name, kernel, arguments)
        taken = len(arguments.numbers)
        # The interpreter's bf16 arithmetic is wrong, so numpy runs those kernels instead.
        if any(node.dtype.name == "bfloat16" for node in kernel.nodes):
            portable = BACKENDS["numpy"].emit(name, kernel, Arguments(arguments.home))
            self._stand_ins[id(portable)] = source
            return portable
        arguments.numbers[_Grid(source.grid)] = "grid"
        return dataclasses.replace(source, options=source.options | {"numbers": taken})

    def build(self, sources, device):
        codes = []
        for source in sources:
            original = self._stand_ins.pop(id(source), source)
            if self.compile_too and original.text not in self.ptx:
                self.ptx[original.text] = compile_for_cuda(original, 90).ptx
            if original is source:
                codes.append(Code(source.name, source.text, functools.partial(self._run, source)))
            else:
                entry = BACKENDS["numpy"].build([source], device)[0][0].entry
                codes.append(Code(source.name, original.text, entry))
        return codes, len(codes)

    def _run(self, source, storages, numbers, scalars):
        self.interpreted += 1
        dtypes = [dtype.name.replace("bool", "int8") for _, dtype in source.arguments.buffers]
        buffers = [
            torch.empty(0, dtype=getattr(torch, dtype)).set_(storage)
            for dtype, storage in zip(dtypes, storages, strict=True)
        ]
        *numbers, grid = numbers
        kinds = list(source.options["types"].values())[len(buffers) :]
        values = map(_typed, [*numbers, *scalars], kinds)
        with np.errstate(all="ignore"):
            _interpreted(source.name, source.text)[(grid,)](*buffers, *values)


class _Grid:
    """The grid as one more number, also where it is a constant or equals another."""

    def __init__(self, size):
        self.size = size

    def __repr__(self):
        return repr(self.size)


def _typed(value, kind):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    name = kind.replace("fp", "float").replace("i", "int")
    with np.errstate(over="ignore"):
        return tl.tensor(TensorHandle(np.array([value], name), getattr(tl, name)), getattr(tl, name))


@functools.lru_cache(maxsize=256)
def _interpreted(name, text):
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    def like(model, data):
        return tl.tensor(interpreter.TensorHandle(data, model.dtype), model.type)

    class Libdevice:
        def __getattr__(self, function):
            def call(*args):
                operands = (torch.from_numpy(np.array(arg.handle.data)) for arg in args)
                result = getattr(torch, _TORCH_NAMES.get(function, function))(*operands).numpy()
                shape = np.broadcast_shapes(*(tuple(map(int, arg.shape)) for arg in args))
                kind = tl.block_type(args[0].dtype, list(shape)) if shape else args[0].dtype
                return tl.tensor(interpreter.TensorHandle(result, args[0].dtype), kind)

            return call

    # The interpreter would call a combining function once for each element.
    def reduce(x, axis, combine, keep_dims):
        data = _UFUNCS[combine.__name__].reduce(x.handle.data, axis, x.handle.data.dtype, None, True)
        return tl.tensor(interpreter.TensorHandle(data, x.dtype), tl.block_type(x.dtype, data.shape))

    def scan(x, axis, combine):
        return like(x, _UFUNCS[combine.__name__].accumulate(x.handle.data, axis, x.handle.data.dtype))

    path = f"<interpreted {hash(text)}>"
    text = text.replace("tl.reduce(", "quick.reduce(").replace("tl.associative_scan(", "quick.scan(")
    # A loop's bound arrives as an array, which numpy 2.4 no longer takes for an integer.
    text = text.replace("in range(", "in quick.range(")
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope = {"__name__": __name__}
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        exec(compile(text, path, "exec"), scope)

    def steps(*ends):
        return range(*(end.handle.data.item() if hasattr(end, "handle") else end for end in ends))

    scope["libdevice"] = Libdevice()
    scope["quick"] = types.SimpleNamespace(reduce=reduce, scan=scan, range=steps)
    return scope[name]


def _with_small_tiles(backend):
    backend.target = dataclasses.replace(
        backend.target, launch_cost=0, stream_tile=16, square_tile=16, longest_row=8, parallel_tiles=2
    )
    return backend


def register():
    BACKENDS.setdefault("interpreter", Interpreter())
    BACKENDS.setdefault("interpreter-small", _with_small_tiles(Interpreter(compile_too=False)))
    BACKENDS.setdefault("numpy-small", _with_small_tiles(NumpyBackend()))
