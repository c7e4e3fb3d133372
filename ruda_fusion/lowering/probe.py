"""Find an op's errors, result types and stride order by running it on tiny probe tensors.

The meta device is no substitute: it is slow, and its strides and errors are not a real device's.
The caller has switched torch function modes off, so `torch.set_default_device` has no effect here.
"""

import contextlib
import functools
import itertools
import operator
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ruda_fusion.caching import store
from ruda_fusion.caching.package import source_digest
from ruda_fusion.lowering.array import Unfusible, require
from ruda_fusion.lowering.table import Overload
from ruda_fusion.trace.ops import Layout, Number, OpSignature, ScalarArg, SizeArg, TensorArg

# An op whose probe tensor would be larger, because it has many axes, runs eagerly.
_MAX_ELEMENTS = 2**20
# The part of the disk cache that holds the outcomes of slow probes.
_SHELF = "probes"


def probe_layouts(
    operands: Sequence[Layout], size_multiple: int, has_one_size: bool = False
) -> tuple[Layout, ...]:
    """The layouts of the probe tensors for these operands.

    Sizes keep their order, their equalities, and their 0s and 1s. For example, the shapes [512, 1,
    768] and [768] become [4, 1, 5] and [5]. With `has_one_size`, they become [4, 1, 4] and [4].
    """
    shapes = [list(layout.shape) for layout in operands]
    places = [(size, shape, d) for shape in shapes for d, size in enumerate(shape)]
    # Sizes start at 4, which leaves room between two dense strides for the strides of unit axes.
    counter = itertools.count(max(4, 2 * size_multiple), 0 if has_one_size else size_multiple)
    last = small = 0
    # Sizes are only compared, never hashed, so that a `Tape` of this serves others.
    for size, shape, d in sorted(places, key=operator.itemgetter(0)):
        if size != last:
            last, small = size, next(counter) if size > 1 else 1
        shape[d] = small
    return tuple(map(_shrunk, operands, map(tuple, shapes)))


class Probe:
    """One run of the real op on probe tensors. Raises `Unfusible` if PyTorch refuses the call.

    `results` holds the layouts of the tensors that the op returned, and `undefined` the positions
    at which it returned something else.
    """

    def __init__(
        self,
        overload: Overload,
        signature: OpSignature,
        sizes: Sequence[int],
        operands: Sequence[Layout],
        scalars: Sequence[Number],
    ) -> None:
        self.operands = operands

        def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
            if isinstance(arg, TensorArg):
                return _ones(operands[arg.position], signature.device)
            if isinstance(arg, SizeArg):
                return sizes[arg.position]
            value = scalars[arg.position]
            return torch.tensor(value, dtype=arg.dtype) if arg.dtype else value

        named = overload.named(*signature.bind(fill))
        try:
            if overload.rule.shrink:
                overload.rule.shrink(named)
            for name in overload.destinations:
                # An `out` probe tensor may not have the result's shape, so let PyTorch resize it.
                if name != "self":
                    named[name] = named[name].new_empty(0)
            is_slow = overload.rule.is_slow_to_probe(signature.features)
            returned = (_stored_layouts if is_slow else _result_layouts)(overload, signature, named)
            self.counts_writes = not signature.func._schema.returns and _advances_version(
                overload, signature, named
            )
        except (RuntimeError, IndexError, ValueError, TypeError, OverflowError) as error:
            raise Unfusible("PyTorch refuses these arguments") from error
        self.undefined = tuple(at for at, own in enumerate(returned) if own is None)
        self.results = list(filter(None, returned))
        require(self.results, "the result is undefined")

    def layout(self, position: int, shape: tuple[int, ...], operands: Sequence[Layout]) -> Layout:
        """The layout of a result, at its real shape and for the real operands."""
        small = self.results[position]
        if 0 in small.shape:
            return small
        require(len(shape) == len(small.shape) and 0 not in shape, "unexpected shape")
        require(
            all(a > 1 or b == 1 for a, b in zip(small.shape, shape, strict=True)), "stride order"
        )
        order = _inner_first(small, range(len(shape)))
        steps = [_running_products(sizes[d] for d in order) for sizes in (small.shape, shape)]
        require([small.strides[d] for d in order] == steps[0][:-1], "the result is not dense")
        # A unit axis may have any stride. It is a step of the dense layout, or an operand's stride.
        known = dict(zip(*steps, strict=True))
        for probed, real in zip(self.operands, operands, strict=True):
            if (probed.shape, probed.strides, real.shape) == (small.shape, small.strides, shape):
                known = dict(zip(probed.strides, real.strides, strict=True)) | known
        return Layout(shape, tuple(known.get(s, steps[1][-1]) for s in small.strides), small.dtype)


def _result_layouts(
    overload: Overload, signature: OpSignature, named: dict[str, Any]
) -> list[Layout | None]:
    """Run the op. Returns the layout of each value that it gives, or None for no tensor."""
    results = overload.run(signature.func, named)
    for result in filter(torch.is_tensor, results):
        require(result.device == signature.device, "copy between devices")
        require(result.layout == torch.strided, "not a strided tensor")
    return [_layout_of(own) if torch.is_tensor(own) else None for own in results]


def _stored_layouts(
    overload: Overload, signature: OpSignature, named: dict[str, Any]
) -> list[Layout | None]:
    """Like `_result_layouts`, unless the disk cache has the answer."""
    if (digest := source_digest()) is None:
        return _result_layouts(overload, signature, named)
    given = [_layout_of(own) if torch.is_tensor(own) else own for own in named.values()]
    versions = digest, torch.__version__, torch.version.git_version, torch.backends.cudnn.version()
    device = signature.device.type, signature.features, signature.switches
    key = store.key_of(versions, device, str(signature.func), given)
    if (data := store.read(_SHELF, key)) is None:
        store.write(_SHELF, key, data := pickle.dumps(_result_layouts(overload, signature, named)))
    return pickle.loads(data)


def _layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _advances_version(overload: Overload, signature: OpSignature, named: dict[str, Any]) -> bool:
    """Whether the kernel advances the version counter of what it writes.

    Some multi-tensor kernels do not.
    """
    counter = torch._C.DispatchKey.ADInplaceOrView
    with torch.inference_mode(False), torch._C._SetExcludeDispatchKeyGuard(counter, False):
        small = named["self"]
        target = _ones(Layout(tuple(small.shape), small.stride(), small.dtype), signature.device)
        before = target._version
        overload.run(signature.func, named | {"self": target})
        return target._version > before


def _shrunk(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """The layout at a smaller shape.

    Strides keep their order, and stay dense, gapped or overlapping.
    """
    strides = [0] * len(shape)
    last = small_last = 0
    dense = small_dense = 1
    for stride, _, d in sorted(zip(layout.strides, layout.shape, itertools.count())):
        if stride == last:
            strides[d] = small_last
        elif stride == dense:
            strides[d] = small_dense
        else:
            strides[d] = max(small_last, small_dense if stride > dense else 0) + 1
        last, small_last = stride, strides[d]
        if stride and shape[d] > 1:
            dense, small_dense = stride * layout.shape[d], strides[d] * shape[d]
    return Layout(shape, tuple(strides), layout.dtype)


def _inner_first(layout: Layout, dims: Iterable[int]) -> list[int]:
    return sorted((d for d in dims if layout.shape[d] > 1), key=layout.strides.__getitem__)


def _running_products(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, operator.mul, initial=1))


def _ones(layout: Layout, device: torch.device) -> torch.Tensor:
    """A probe tensor, filled with ones so that nothing divides by zero.

    A rule that takes indices makes them valid with `zeroed`.
    """
    count = layout.span // layout.dtype.itemsize
    require(count <= _MAX_ELEMENTS, "too many dimensions")
    flat = torch.ones(count, dtype=layout.dtype, device=device)
    return flat.as_strided(layout.shape, layout.strides)


def convolves_in_tf32(device: torch.device, layouts: Any, settings: Any, groups: int) -> bool:
    """Whether the library is found to lose the last bits of fp32 operands of these layouts.

    The library goes by sizes, so unlike other probes this has the real ones, and it waits for the
    device. `settings` are the strides, paddings and dilations.
    """
    if not torch.get_device_module(device).is_current_stream_capturing():
        with contextlib.suppress(torch.OutOfMemoryError):
            return _loses_bits(device, layouts, settings, groups)
    return False


@functools.lru_cache(maxsize=1024)
def _loses_bits(device: torch.device, layouts: Any, settings: Any, groups: int) -> bool:
    small = 2**-12
    x, weight = (torch.empty_strided(*own, dtype=torch.float32, device=device) for own in layouts)
    x.fill_(1 + small)
    weight.zero_()[:, 0].fill_(1)
    # Each output is `1 + small` times the number of taps that lie within the image.
    taps = torch.ops.aten.convolution(x, weight, None, *settings, False, [0], groups).max().item()
    return taps < round(taps) * (1 + small / 2)


def zeroed(*names: str) -> Any:
    """A shrinker that sets the index tensors of these names to zero, so that they are in range."""

    def shrink(named: dict[str, Any]) -> None:
        for name in names:
            for tensor in named[name] if isinstance(named[name], list) else [named[name]]:
                if tensor is not None and tensor.dtype != torch.bool:
                    tensor.zero_()

    return shrink


def capped(*names: str) -> Any:
    """A shrinker that caps each size at 2 in the shape arguments of these names."""

    def shrink(named: dict[str, Any]) -> None:
        named.update({name: [min(size, 2) for size in named[name]] for name in names})

    return shrink
