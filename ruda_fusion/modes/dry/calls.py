"""An op that would run in PyTorch. Fake tensors tell what it returns, or else it runs on copies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ruda_fusion.devices import memory
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.dispatcher import Storing
from ruda_fusion.engine.kinds import Traits
from ruda_fusion.modes.dry.contents import Contents, Viewer
from ruda_fusion.modes.dry.values import Step, Value


def refusal(what: str) -> RuntimeError:
    return RuntimeError(f"a dry run cannot skip {what}")


def is_followed(leaf: Any) -> bool:
    """Sparse, nested and quantized tensors are not: they are always real."""
    if not isinstance(leaf, Tensor) or dispatcher.storing(leaf) is Storing.HIDDEN:
        return False
    return not (leaf.is_quantized or leaf.is_meta)


def skip(contents: Contents, traits: Traits, func: Any, args: Any, kwargs: Any, now: bool) -> Any:
    """What the op returns. With `now` it does run, on scratch memory."""
    changed = tensors_in([arg for at, arg in arguments(args, kwargs) if at in traits.written])
    if not all(is_followed(tensor) or tensor.is_meta for tensor in changed):
        raise refusal(f"{traits.name}, which writes to a sparse or like tensor")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    operands = {at: leaf for at, leaf in enumerate(leaves) if is_followed(leaf)}
    storages = list(dict.fromkeys(map(memory.storage_of, operands.values())))
    keys = {at: storages.index(memory.storage_of(leaf)) for at, leaf in operands.items()}
    written = {at for at, leaf in operands.items() if any(leaf is own for own in changed)}
    call = _Call(func, leaves, structure, keys, {keys[at] for at in written})
    inputs = dict(enumerate(map(contents.read, storages)))

    plain = len(operands) == sum(isinstance(leaf, Tensor) for leaf in leaves)
    predicted = call.predict() if plain and not now else None
    if predicted is None:
        ran = call.run({key: value.computed() for key, value in inputs.items()})
        given, returned = ran[1:]
        step = Step(lambda _: call.results(*ran), {})
    else:
        given, returned = predicted
        step = Step(lambda values: call.results(*call.run(values)), inputs)

    for at in written:
        if given[at].shape != operands[at].shape:
            if storages[keys[at]] not in contents.made:
                raise refusal(f"{traits.name}, which resizes an older tensor")
            operands[at].set_(storages[keys[at]], *_place(given[at]))
    results, shape = pytree.tree_flatten(returned)
    same = {id(given[at]): leaf for at, leaf in operands.items()}
    for at, result in enumerate(results):
        if id(result) in same:
            results[at] = same[id(result)]
        elif isinstance(result, Tensor) and (predicted or is_followed(result)):
            viewer = call.made[at] = Viewer(result)
            results[at] = memory.pending_tensor(viewer.layout, viewer.device)
            contents.made.add(memory.storage_of(results[at]))
            contents.write(memory.storage_of(results[at]), Value(step, ~at))
    for key in call.written:
        contents.write(storages[key], Value(step, key))
    return pytree.tree_unflatten(results, shape)


def _place(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class _Call:
    """It holds no tensor that is followed, so that those die when they would in a real run."""

    def __init__(
        self, func: Any, leaves: list[Any], structure: Any, keys: dict[int, int], written: set[int]
    ) -> None:
        self._func, self._structure, self._keys, self.written = func, structure, keys, written
        self._leaves = [Viewer(leaf) if at in keys else leaf for at, leaf in enumerate(leaves)]
        self._default_dtype = torch.get_default_dtype()
        # The new tensors among what it returns, as the program got them.
        self.made: dict[int, Viewer] = {}

    def predict(self) -> tuple[list[Any], Any] | None:
        """None if the answer depends on values, or if PyTorch has an error of its own to raise."""
        try:
            with _fake_mode():
                given = [_blank(leaf) if type(leaf) is Viewer else leaf for leaf in self._leaves]
                return given, self._apply(given)
        except Exception:
            return None

    def run(self, values: dict[int, Any]) -> tuple[dict[int, Any], list[Any], Any]:
        values = values | {key: memory.copy_of(values[key]) for key in self.written}
        given = list(self._leaves)
        for at, key in self._keys.items():
            given[at] = (
                values[key] if isinstance(values[key], Tensor) else given[at].on(values[key])
            )
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            with dispatcher.as_in_eager():
                return values, given, self._apply(given)
        finally:
            torch.set_default_dtype(previous)

    def results(self, values: dict[int, Any], given: list[Any], returned: Any) -> dict[int, Any]:
        found, leaves = {key: values[key] for key in self.written}, pytree.tree_leaves(returned)
        for at, viewer in self.made.items():
            result = leaves[at].resolve_conj().resolve_neg()
            # What a library keeps for its backward pass is hard to predict, and goes back as it is.
            kind = (viewer.layout.shape, viewer.layout.dtype, viewer.device)
            as_predicted = (result.shape, result.dtype, result.device) == kind
            found[~at] = memory.adopt(None, viewer.layout, result) if as_predicted else result
        return found

    def _apply(self, given: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(given, self._structure)
        return self._func(*args, **kwargs)


def _blank(like: Viewer) -> Tensor:
    shape, strides, dtype = like.layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


@contextlib.contextmanager
def _fake_mode() -> Iterator[None]:
    """Unlike the meta device, it knows the layouts that each device's libraries return."""
    from torch._subclasses import fake_tensor

    # It logs each error, which the op will raise again in PyTorch's own words.
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with fake_tensor.FakeTensorMode(allow_fallback_kernels=False):
            yield
    finally:
        fake_tensor.log.disabled = was_disabled
