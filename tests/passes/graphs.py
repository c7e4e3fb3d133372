'''Build small graphs by hand, and check what one pass does to their printed form.

To test a new pass, copy test_cse.py to test_<pass>.py. Give `check` an empty `""""""` as its
expected text, and let expecttest fill that in. Read what it wrote, and delete the .bak it leaves.

    EXPECTTEST_ACCEPT=1 python -m pytest tests/passes/test_<pass>.py

Nothing here runs or allocates a tensor, so a large size costs no more than a small one.
'''

from dataclasses import dataclass, replace
from types import SimpleNamespace

from expecttest import assert_expected_inline

from ruda_fusion.ir.dtypes import FLOAT32, DType
from ruda_fusion.ir.graph import Graph, Kernel, Stage, make_axes
from ruda_fusion.ir.library import LibraryCall, View
from ruda_fusion.ir.node import Node, Reduction, Value, load
from ruda_fusion.ir.printer import show
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import flatten, product

# These resemble the Triton and LLVM backends' targets. They are spelt out so that retuning a
# backend changes no expected text.
GPU = Target(
    byte_cost=5,
    launch_cost=6e7,
    stream_tile=1024,
    square_tile=4096,
    longest_row=16384,
    parallel_tiles=256,
    loops=True,
    half_arithmetic=True,
    is_gpu=True,
    matrix_units=True,
)
CPU = Target(
    byte_cost=3,
    launch_cost=1e6,
    stream_tile=2**14,
    square_tile=2**12,
    longest_row=2**16,
    parallel_tiles=32,
    loops=True,
    half_arithmetic=False,
    is_gpu=False,
)
# As with `numerics="fast"`.
FAST_GPU = replace(GPU, rounds_as_eager=False)

# Enough elements that no pass skips a loop as negligible.
MANY = 1_000_000


@dataclass(frozen=True)
class Tensor:
    """A value in row-major order. `x[i, j]` loads one element."""

    value: Value
    shape: tuple
    dtype: DType

    def __getitem__(self, index):
        return load(self.value, self.dtype, _flat(index, self.shape))

    def view(self, *shape):
        return replace(self, shape=shape)


class GraphBuilder:
    """Collects stages and library calls in program order.

    A formula is a function from the loop variables to a node, such as `lambda i: x[i] * 2`.
    """

    def __init__(self):
        self._inputs, self._stages, self._calls = [], [], []

    def input(self, name, shape, dtype=FLOAT32):
        self._inputs.append(_tensor(name, shape, dtype))
        return self._inputs[-1]

    def compute(self, name, shape, formula):
        """`name[i, ...] = formula(i, ...)`, in new memory."""
        axes = make_axes(shape)
        return self._new(name, axes, formula(*_variables(axes)))

    def reduce(self, name, shape, reduced_shape, formula, combine="add", op="reduce"):
        """`name[i, ...] = sum(formula(i, ..., k, ...) for k, ... in reduced_shape)`."""
        axes = make_axes([*shape, *reduced_shape])
        term = formula(*_variables(axes))
        total = Node(op, term.dtype, (term,), Reduction(combine, axes[len(shape) :]))
        return self._new(name, axes if op == "scan" else axes[: len(shape)], total)

    def scan(self, name, shape, formula):
        """The cumulative sum of `formula` along the last axis."""
        return self.reduce(name, shape[:-1], shape[-1:], formula, op="scan")

    def update(self, name, base, shape, formula, at=lambda *index: index):
        """`base[at(i, ...)] = formula(i, ...)`, in place. Returns the new version of `base`."""
        axes, new = make_axes(shape), _tensor(name, base.shape, base.dtype)
        index = _variables(axes)
        self._add(new, axes, _flat(at(*index), base.shape), formula(*index), base.value)
        return new

    def call(self, name, shape, func, *operands):
        """`name = func(*operands)`, by a library. The function "mm" is a matmul."""
        result = _tensor(name, shape, operands[0].dtype)
        signature, views = SimpleNamespace(func=func), tuple(map(_view, operands))
        self._calls.append(
            LibraryCall(signature, views, (_view(result),), self._position, is_matmul=func == "mm")
        )
        return result

    def stages(self, *outputs):
        """The graph before grouping."""
        values = [tensor.value for tensor in (*self._inputs, *outputs)]
        slots = list(enumerate(values))
        graph = Graph(dict(slots[: len(self._inputs)]), dict(slots[len(self._inputs) :]))
        return replace(graph, calls=self._calls).with_stages(self._stages)

    def kernels(self, *outputs):
        """The graph after grouping, with a kernel for each stage and each call."""
        kernels = [Kernel(stage.loops, (stage,), stage.source_ops) for stage in self._stages]
        kernels += [Kernel((), (), frozenset([call.origin]), call=call) for call in self._calls]
        return self.stages(*outputs).with_kernels(sorted(kernels, key=lambda k: min(k.source_ops)))

    def one_kernel(self, *outputs, **fields):
        """The graph after grouping, with all the stages in one kernel."""
        axes = tuple(dict.fromkeys(axis for stage in self._stages for axis in stage.loops))
        kernel = Kernel(axes, tuple(self._stages), frozenset(range(self._position)))
        return self.stages(*outputs).with_kernels([replace(kernel, **fields)])

    @property
    def _position(self):
        return len(self._stages) + len(self._calls)

    def _new(self, name, axes, expr):
        result = _tensor(name, [axis.size for axis in axes], expr.dtype)
        self._add(result, axes, _flat(_variables(axes), result.shape), expr, None)
        return result

    def _add(self, result, axes, at, expr, base):
        self._stages.append(Stage(result.value, axes, at, expr, base, frozenset([self._position])))


def check(run_pass, graph, target, expected):
    """Assert that the graph, printed before the pass and after it, is the expected text."""
    before, after = show(graph), show(run_pass(graph, target))
    assert after != before, "the pass changed nothing"
    assert_expected_inline(f"{before}\n--- after ---\n{after}\n", expected, skip=1)


def check_unchanged(run_pass, graph, target):
    assert show(run_pass(graph, target)) == show(graph)


def _tensor(name, shape, dtype):
    return Tensor(Value(name, product(shape) * dtype.itemsize), tuple(shape), dtype)


def _variables(axes):
    return tuple(axis.expr for axis in axes)


def _flat(index, shape):
    return flatten(index if isinstance(index, tuple) else (index,), shape)


def _view(tensor):
    strides = tuple(product(tensor.shape[at + 1 :]) for at in range(len(tensor.shape)))
    return View(tensor.value, tensor.shape, strides, 0, tensor.dtype)
