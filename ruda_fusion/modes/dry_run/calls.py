"""Skip an op that would run in PyTorch.

Fake tensors tell what it returns, or else it runs on copies.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ruda_fusion.engine import binary, dispatcher, memory
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.dispatcher import TensorKind
from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.modes.dry_run.contents import Contents, TensorView
from ruda_fusion.modes.dry_run.values import LazyValue, SkippedWork


def refusal(what: str) -> RuntimeError:
    return RuntimeError(f"a dry run cannot skip {what}")


def is_followed(leaf: Any) -> bool:
    """Whether the run keeps a lazy value for it. Sparse, nested and quantized tensors stay real."""
    if not isinstance(leaf, Tensor) or dispatcher.kind_of(leaf) is TensorKind.HIDDEN:
        return False
    return not (leaf.is_quantized or leaf.is_meta)


def skip_call(contents: Contents, func: Any, args: Any, kwargs: Any, run_now: bool) -> Any:
    """What the op returns, with lazy contents. With `run_now` it does run, on scratch memory."""
    traits = traits_of(func)
    changed = tensors_in([arg for at, arg in arguments(args, kwargs) if at in traits.written])
    if not all(is_followed(tensor) or tensor.is_meta for tensor in changed):
        raise refusal(f"{traits.name}, which writes to a sparse or like tensor")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    operands = {at: leaf for at, leaf in enumerate(leaves) if is_followed(leaf)}
    storages = list(dict.fromkeys(map(memory.storage_of, operands.values())))
    keys = {at: storages.index(memory.storage_of(leaf)) for at, leaf in operands.items()}
    written = {at for at, leaf in operands.items() if any(leaf is own for own in changed)}
    call = _SkippedCall(func, leaves, structure, keys, {keys[at] for at in written})
    inputs = dict(enumerate(map(contents.read, storages)))

    all_are_followed = len(operands) == sum(isinstance(leaf, Tensor) for leaf in leaves)
    predicted = call.predict() if all_are_followed and not run_now else None
    if predicted is None:
        ran = call.run({key: value.computed() for key, value in inputs.items()})
        given, returned = ran[1:]
        work = SkippedWork(lambda _: call.results(*ran), {})
    else:
        given, returned = predicted
        work = SkippedWork(lambda values: call.results(*call.run(values)), inputs)

    for at in written:
        if given[at].shape != operands[at].shape:
            storage, resized = storages[keys[at]], given[at]
            if storage not in contents.made:
                raise refusal(f"{traits.name}, which resizes an older tensor")
            binary.module.give_memory(storage)
            operands[at].set_(storage, resized.storage_offset(), resized.shape, resized.stride())
    results, shape = pytree.tree_flatten(returned)
    same = {id(given[at]): leaf for at, leaf in operands.items()}
    for at, result in enumerate(results):
        if id(result) in same:
            results[at] = same[id(result)]
        elif isinstance(result, Tensor) and (predicted or is_followed(result)):
            view = call.made[at] = TensorView(result)
            results[at] = binary.module.dry_tensor(view.layout, view.device)
            storage = memory.storage_of(results[at])
            contents.made.add(storage)
            contents.write(storage, LazyValue(work, ~at))
    for key in call.written:
        contents.write(storages[key], LazyValue(work, key))
    return pytree.tree_unflatten(results, shape)


class _SkippedCall:
    """A call that can run later. It holds no followed tensor, so those die as in a real run.

    Its inputs, and the inputs that it writes, have keys from 0 up. Its new tensors have the keys
    `~position`, by their positions among the flattened results.
    """

    def __init__(
        self, func: Any, leaves: list[Any], structure: Any, keys: dict[int, int], written: set[int]
    ) -> None:
        self._func, self._structure, self._keys, self.written = func, structure, keys, written
        self._leaves = [TensorView(leaf) if at in keys else leaf for at, leaf in enumerate(leaves)]
        self._default_dtype = torch.get_default_dtype()
        # The new tensors among what it returns, as the program got them.
        self.made: dict[int, TensorView] = {}

    def predict(self) -> tuple[list[Any], Any] | None:
        """Its arguments and its results, as fake tensors.

        It is None if the answer depends on values, or if PyTorch has an error of its own to raise.
        """
        try:
            with dispatcher.as_in_a_kernel(), _fake_mode():
                given = [_blank(x) if type(x) is TensorView else x for x in self._leaves]
                return given, self._apply(given)
        except Exception:
            return None

    def run(self, values: dict[int, Any]) -> tuple[dict[int, Any], list[Any], Any]:
        """Run it on copies of what it writes.

        Returns its storages, its arguments and its results.
        """
        values = values | {key: memory.copy_of(values[key]) for key in self.written}
        given = list(self._leaves)
        for at, key in self._keys.items():
            value = values[key]
            given[at] = value if isinstance(value, Tensor) else given[at].on(value)
        with memory.default_dtype(self._default_dtype), dispatcher.as_in_a_kernel():
            return values, given, self._apply(given)

    def results(self, values: dict[int, Any], given: list[Any], returned: Any) -> dict[int, Any]:
        """The storages that a run has written or made, by their keys."""
        found, leaves = {key: values[key] for key in self.written}, pytree.tree_leaves(returned)
        for at, view in self.made.items():
            result = leaves[at].resolve_conj().resolve_neg()
            # What a library keeps for its backward pass is hard to predict, and goes back as it is.
            kind = (view.layout.shape, view.layout.dtype, view.device)
            as_predicted = (result.shape, result.dtype, result.device) == kind
            found[~at] = memory.storage_laid_out(result, view.layout) if as_predicted else result
        return found

    def _apply(self, given: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(given, self._structure)
        return self._func(*args, **kwargs)


def _blank(like: TensorView) -> Tensor:
    shape, strides, dtype = like.layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


@contextlib.contextmanager
def _fake_mode() -> Iterator[None]:
    """Unlike the meta device, fake tensors know the layouts that each device's libraries return."""
    from torch._subclasses import fake_tensor

    # The mode logs each error, which the op will raise again in PyTorch's own words.
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with fake_tensor.FakeTensorMode(allow_fallback_kernels=False):
            yield
    finally:
        fake_tensor.log.disabled = was_disabled
