"""Quantizing a model: which of its layers are swapped, how, and what is said of the others."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ruda_fusion.quantization.adapters import adapter_layers
from ruda_fusion.quantization.kinds import KINDS
from ruda_fusion.quantization.modules import is_quantized, load_quantized_weight, set_weight
from ruda_fusion.quantization.tensor import DTYPES, Quantized, check_options

# Below 8 bits, a layer's blocks have this many elements by default. With 8, a block is a whole row.
DEFAULT_BLOCK = 32
# A warning lists this many of the layers that were left alone for one reason.
MAX_NAMES = 3

# Nobody expects these to be quantized, so they go unmentioned.
_OTHER_LAYERS = (
    *(nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Scheme(NamedTuple):
    """How one layer's weight is quantized. Blocks run along `axis`, which meets the input."""

    kind: str
    block: int
    axis: int

    def apply(self, weight: Tensor) -> Quantized:
        rows = weight.detach().transpose(self.axis, 1)
        return Quantized._of(rows, self.kind, self.block).transpose(self.axis, 1)


def quantize_layers(model: nn.Module, kind: str, block: int | None, skip: Iterable[str]) -> None:
    """Swap the model's linear layers. All are checked first, so an error changes nothing."""
    unsaved = _unsaved_buffers(model)
    if empty := [name for name, buffer in unsaved.items() if buffer.is_meta]:
        raise ValueError(
            f"{empty[0]} is on the meta device, and no state dict holds it, so loading could not "
            "restore it. Build the model under accelerate.init_empty_weights(), which keeps buffers"
        )
    schemes = choose_schemes(model, kind, block, skip)
    for name, layer in model.named_modules():
        if name in schemes:
            weight = layer.get_parameter("weight")
            set_weight(layer, schemes[name].apply(weight))
            if weight.is_meta:
                vars(layer)["unsaved_buffer"] = next(iter(unsaved), None)
        elif type(layer) is nn.Linear:
            # A state dict may have this one quantized too.
            layer.register_load_state_dict_pre_hook(load_quantized_weight)


def choose_schemes(
    model: nn.Module, kind: str, block: int | None, skip: Iterable[str]
) -> dict[str, Scheme]:
    """Return a scheme for each layer to swap, by name, and warn of those that are left alone."""
    check_options(kind, block)
    skipped = _modules_named(model, skip) | adapter_layers(model)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    schemes, reasons, others = {}, {}, {}
    for name, layer in model.named_modules():
        if layer in skipped or is_quantized(layer) or isinstance(layer, _OTHER_LAYERS):
            continue
        if (axis := _input_axis(layer)) is None:
            others[name] = layer
        elif reason := _why_not(layer, owners):
            reasons[name] = reason
        else:
            length = layer.get_parameter("weight").shape[axis]
            if block and length % block:
                raise ValueError(
                    f"{name or 'the layer'}: block {block} does not divide its {length} inputs. "
                    "Give another block or none, or name the layer in skip"
                )
            schemes[name] = Scheme(kind, block or _default_block(kind, length), axis)
    if not schemes:
        why = "".join(f"; {line}" for line in _by_reason(reasons))
        if any(map(is_quantized, model.modules())):
            why = f"; some are quantized already{why}"
        raise ValueError(f"{type(model).__name__} has no nn.Linear to quantize{why}")
    # Such as a stack of experts, or the projections of `nn.MultiheadAttention`.
    least = min(model.get_submodule(name).get_parameter("weight").numel() for name in schemes)
    reasons |= {
        name: "not a linear layer" for name, layer in others.items() if _holds(layer, least)
    }
    if reasons:
        count = f"{len(reasons)} of {len(reasons) + len(schemes)}"
        listed = "; ".join(_by_reason(reasons))
        warnings.warn(f"quantize left {count} layers in full size: {listed}", stacklevel=4)
    return schemes


def _default_block(kind: str, length: int) -> int:
    """A smaller block than 8 would spend more on scales than on values."""
    block = math.gcd(length, DEFAULT_BLOCK)
    return block if KINDS[kind].bits < 8 and block >= 8 else length


def _modules_named(model: nn.Module, names: Iterable[str]) -> set[nn.Module]:
    """Return the modules whose paths end with any of the names, and all that those contain."""
    found: set[nn.Module] = set()
    modules = list(model.named_modules(remove_duplicate=False))
    for name in [names] if isinstance(names, str) else names:
        named = [module for path, module in modules if f".{path}".endswith(f".{name}")]
        if not named:
            raise ValueError(f"skip names {name!r}, but {type(model).__name__} has no such module")
        found.update(inner for module in named for inner in module.modules())
    return found


def _input_axis(layer: nn.Module) -> int | None:
    """Return the axis of a linear layer's weight that meets its input, or None for other layers."""
    return 1 if isinstance(layer, nn.Linear) else 0 if _is_transposed_linear(layer) else None


def _is_transposed_linear(layer: nn.Module) -> bool:
    """Whether a layer computes `x @ weight + bias`, as found by trying a copy of it.

    A quantized layer still runs its own `forward`, so no result depends on this answer.
    """
    parameters = dict(layer.named_parameters())
    weight = parameters.get("weight")
    is_leaf = not [*layer.children(), *layer.buffers()] and parameters.keys() <= {"weight", "bias"}
    if not is_leaf or type(weight) is not nn.Parameter or weight.ndim != 2:
        return False
    rows, columns = weight.shape
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng([]):
        row = (torch.arange(columns) % 7 - 3).float()
        try:
            trial = copy.copy(layer)
            trial._parameters = layer._parameters | {
                name: nn.Parameter(row.expand(p.shape), requires_grad=False)
                for name, p in parameters.items()
            }
            trial.training = False
            result = type(layer).forward(trial, torch.eye(1, rows).float())
            return torch.equal(result.float(), row[None] * len(parameters))
        except Exception:  # it takes other arguments, and may raise anything
            return False


def _why_not(layer: nn.Module, owners: Counter[int]) -> str | None:
    """Return why a linear layer cannot be swapped, if it cannot."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None or parametrize.is_parametrized(layer):
        return "the weight is computed by a hook or a parametrization"
    if type(weight) is not nn.Parameter:
        return f"the weight's class is {type(weight).__name__}"
    is_matrix = weight.ndim == 2 and weight.layout == torch.strided and weight.numel()
    if not is_matrix or weight.dtype not in DTYPES:
        return "the weight is no dense matrix in fp16, bf16, fp32 or fp64"
    return "the weight is tied to another module's" if owners[id(weight)] > 1 else None


def _holds(module: nn.Module, count: int) -> bool:
    """Whether the module itself has a matrix, or a stack of them, of at least so many elements."""
    own = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    return any(p.ndim > 1 and p.numel() >= count for p in own)


def _by_reason(reasons: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name or "the model")
    lines = []
    for reason, names in groups.items():
        more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
        lines.append(f"{', '.join(names[:MAX_NAMES])}{more} ({reason})")
    return lines


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are not in the model's state dict, by name."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    }
