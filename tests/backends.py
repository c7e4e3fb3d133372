"""Backends that let a machine without a GPU test the Triton emitter, and small tensors test tiling.

`interpreter` compiles each kernel for sm_90, and runs it on CPU tensors in Triton's interpreter.
`interpreter-portable` does the same with the kernels for Turing and AMD's GPUs.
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
from ruda_fusion.codegen.backend import Backend
from ruda_fusion.codegen.llvm import LlvmBackend
from ruda_fusion.codegen.numpy import NumpyBackend
from ruda_fusion.codegen.numpy.scalar import from_bfloat16, to_bfloat16
from ruda_fusion.codegen.triton import PortableBackend, TritonBackend
from ruda_fusion.codegen.triton.helpers import portable
from ruda_fusion.codegen.triton.toolchain import compile_for_cuda, compile_for_rocm
from ruda_fusion.trace.plan import Code
from tests.driver import Driver, HipRuntime

_TORCH_NAMES = {"nearbyint": "round"}


class Interpreter(TritonBackend):
    device_type = "cpu"

    def __init__(self, compile_too=True):
        super().__init__()
        self.compile_too = compile_too
        # The PTX of each kernel, by its source.
        self.ptx = {}

    def unavailable(self, device=None):
        return None

    def for_device(self, device):
        return self

    def fingerprint(self, device):
        """Its kernels need their sources' arguments, which the disk cache does not keep."""
        return None

    expect, compile_ahead = Backend.expect, Backend.compile_ahead

    def build(self, sources, device):
        for source in sources if self.compile_too else ():
            self.ptx[source.text] = self._compile(source)
        return [Code(s.name, s.text, functools.partial(self._run, s)) for s in sources], len(
            sources
        )

    def _compile(self, source):
        return compile_for_cuda(source, 90).assembly

    def _run(self, source, storages, numbers, scalars, grid):
        dtypes = [dtype.name.replace("bool", "int8") for _, dtype in source.arguments.buffers]
        buffers = [
            torch.empty(0, dtype=getattr(torch, dtype)).set_(storage)
            for dtype, storage in zip(dtypes, storages, strict=True)
        ]
        named = dict(zip(source.arguments.numbers.values(), numbers, strict=True))
        numbers = [number for name, number in named.items() if name in source.options["types"]]
        kinds = list(source.options["types"].values())[len(buffers) :]
        values = map(_typed, [*numbers, *scalars], kinds)
        text = portable(source.text)
        # In their own order, the parts of a launch would hide a race. A scatter needs that order.
        if "tl.program_id(0) >=" in text and not source.options["asserts"]:
            text = text.replace("tl.program_id(0)", "(tl.num_programs(0) - 1 - tl.program_id(0))")
        with np.errstate(all="ignore"):
            _interpreted(source.name, text)[(grid,)](*buffers, *values)


class PortableInterpreter(Interpreter, PortableBackend):
    def _compile(self, source):
        for chip in ("gfx942", "gfx1100"):
            compile_for_rocm(source, chip)
        return compile_for_cuda(source, 75).assembly


def _typed(value, kind):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    name = kind.replace("fp", "float").replace("i", "int")
    with np.errstate(over="ignore"):
        return tl.tensor(
            TensorHandle(np.array([value], name), getattr(tl, name)), getattr(tl, name)
        )


@functools.cache
def _mend_bfloat16():
    """The interpreter truncates to bf16, and does its arithmetic on the bit patterns."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def cast_impl(self, source, kind):
        if tl.bfloat16 not in (source.dtype.scalar, kind.scalar):
            return cast(self, source, kind)
        convert = to_bfloat16 if kind.scalar == tl.bfloat16 else from_bfloat16
        return TensorHandle(convert(source.data), kind.scalar)

    def binary_op(self, a, b, op):
        if a.dtype.scalar != tl.bfloat16:
            result = binary(self, a, b, op)
            # It also gives a comparison the type of its operands.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        return TensorHandle(
            to_bfloat16(op(from_bfloat16(a.data), from_bfloat16(b.data))), tl.bfloat16
        )

    def create_dot(self, a, b, total, *_):
        a, b = (from_bfloat16(x.data) if x.dtype == tl.bfloat16 else x.data for x in (a, b))
        return TensorHandle(np.matmul(a, b, dtype=np.float32) + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast_impl, binary_op


@functools.cache
def _mend_atomics():
    """The interpreter reads the operands of an atomic as dense arrays, even broadcast ones."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    atomic = InterpreterBuilder.create_atomic_rmw

    def create_atomic_rmw(self, op, address, value, mask, *rest):
        dense = (TensorHandle(own.data.copy(), own.dtype) for own in (address, value, mask))
        return atomic(self, op, *dense, *rest)

    InterpreterBuilder.create_atomic_rmw = create_atomic_rmw


@functools.lru_cache(maxsize=256)
def _interpreted(name, text):
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    _mend_bfloat16()
    _mend_atomics()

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
    def reduce(x, axis, combine, keep_dims=False):
        data = getattr(np, combine.__name__).reduce(
            x.handle.data, axis, x.handle.data.dtype, None, True
        )
        if not keep_dims:
            return tl.tensor(interpreter.TensorHandle(data.reshape(1), x.dtype), x.dtype)
        return tl.tensor(
            interpreter.TensorHandle(data, x.dtype), tl.block_type(x.dtype, [*data.shape])
        )

    def scan(x, axis, combine):
        return like(
            x, getattr(np, combine.__name__).accumulate(x.handle.data, axis, x.handle.data.dtype)
        )

    path = f"<interpreted {hash(text)}>"
    text = text.replace("tl.reduce(", "quick.reduce(").replace(
        "tl.associative_scan(", "quick.scan("
    )
    # A loop's bound arrives as an array, which numpy 2.4 no longer takes for an integer.
    text = text.replace("tl.range(", "quick.range(")
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope = {"__name__": __name__}
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        exec(compile(text, path, "exec"), scope)

    def steps(*ends, num_stages=None, flatten=False):
        return range(*(end.handle.data.item() if hasattr(end, "handle") else end for end in ends))

    scope["libdevice"] = Libdevice()
    scope["quick"] = types.SimpleNamespace(reduce=reduce, scan=scan, range=steps)
    return scope[name]


def _like_hopper(backend):
    backend.target = dataclasses.replace(backend.target, persistent_tiles=2)
    return backend


def _with_small_tiles(backend):
    backend.target = dataclasses.replace(
        backend.target,
        launch_cost=0,
        stream_tile=16,
        square_tile=16,
        longest_row=8,
        parallel_tiles=2,
        recomputed_bytes=0,
    )
    return backend


def register():
    BACKENDS.setdefault("driver", Driver())
    BACKENDS.setdefault("interpreter", Interpreter())
    BACKENDS.setdefault("interpreter-portable", PortableInterpreter())
    BACKENDS.setdefault("interpreter-hopper", _like_hopper(Interpreter()))
    BACKENDS.setdefault("hip", HipRuntime())
    BACKENDS.setdefault("interpreter-small", _with_small_tiles(Interpreter(compile_too=False)))
    BACKENDS.setdefault("llvm-small", _with_small_tiles(LlvmBackend()))
    BACKENDS.setdefault("numpy-small", _with_small_tiles(NumpyBackend()))
