"""Sizes that PyTorch's kernels take on trust from their callers, and its meta device lets pass."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

# Each is given a call's arguments by name, with tensors on the meta device.
Rule = Callable[[dict[str, Any]], bool]


def _holds(tensor: Any, count: int, optional: bool = False) -> bool:
    if tensor is None:
        return optional
    return tensor.numel() == count and tensor.is_contiguous()


def _gradient_fits(named: dict[str, Any]) -> bool:
    gradient = named.get("grad_out", named.get("grad_output", named["input"]))
    return gradient.shape == named["input"].shape


def _affine_fits(named: dict[str, Any], count: int) -> bool:
    return all(_holds(named.get(name), count, optional=True) for name in ("weight", "bias"))


def _batch_norm(named: dict[str, Any]) -> bool:
    channels, training = named["input"].shape[1], named.get("training", named.get("train", True))
    running = [named["running_mean"], named["running_var"]]
    saved = [value for name, value in named.items() if name.startswith("save_") and training]
    statistics = [_holds(x, channels, optional=training) for x in running]
    statistics += [_holds(x, channels) for x in saved]
    return all(statistics) and _affine_fits(named, channels) and _gradient_fits(named)


def _layer_norm(named: dict[str, Any]) -> bool:
    shape, row = named["input"].shape, named["normalized_shape"]
    rows = math.prod(shape[: len(shape) - len(row)])
    statistics = all(_holds(named[name], rows) for name in ("mean", "rstd") if name in named)
    return statistics and _affine_fits(named, math.prod(row)) and _gradient_fits(named)


def _group_norm(named: dict[str, Any]) -> bool:
    x, batch, channels, groups = (named[name] for name in ("input", "N", "C", "group"))
    sizes = (*x.shape[:2], math.prod(x.shape[2:])) == (batch, channels, named["HxW"])
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    dense = all(
        own.is_contiguous()
        or own.is_contiguous(memory_format=formats.get(x.ndim, torch.contiguous_format))
        for own in (x, named.get("grad_out", x))
    )
    statistics = all(_holds(named[n], batch * groups) for n in ("mean", "rstd") if n in named)
    divides = groups > 0 and not channels % groups
    return all(
        (sizes, dense, divides, statistics, _affine_fits(named, channels), _gradient_fits(named))
    )


def _convolution(named: dict[str, Any]) -> bool:
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    forward = torch.convolution(named["input"], named["weight"], None, *(named[n] for n in names))
    return forward.shape == named["grad_output"].shape


def _same_planes(axes: int) -> Rule:
    return lambda named: named["grad_output"].shape[:-axes] == named["self"].shape[:-axes]


def _windows(named: dict[str, Any]) -> bool:
    whole = named["grad_in"].new_empty(named["input_sizes"])
    return whole.unfold(named["dim"], named["size"], named["step"]).shape == named["grad_in"].shape


def _half_spectrum(named: dict[str, Any]) -> bool:
    return named["self"].shape[named["dim"][-1]] == named["last_dim_size"] // 2 + 1


def _pooled(axes: int) -> Rule:
    """A max pooling's gradient, which is added to the elements that the indices name."""

    def rule(named: dict[str, Any]) -> bool:
        gradient, x = named["grad_output"], named["self"]
        has_room = x.numel() > 0 or gradient.numel() == 0
        return has_room and named["indices"].shape == gradient.shape and _same_planes(axes)(named)

    return rule


def _looked_up(named: dict[str, Any]) -> bool:
    indices = named["indices"]
    has_room = named["num_weights"] > 0 or indices.numel() == 0
    return has_room and named["grad_output"].shape[:-1] == indices.shape


def _sampled(named: dict[str, Any]) -> bool:
    x, grid = named["input"], named["grid"]
    modes = named["interpolation_mode"], named["padding_mode"]
    shape = *x.shape[:2], *grid.shape[1:-1]
    is_known = all(0 <= mode <= 2 for mode in modes)
    return is_known and ("grad_output" not in named or named["grad_output"].shape == shape)


def _scaled(named: dict[str, Any]) -> bool:
    """An upsampling finds its sources by the scales, if it has any, and not by the sizes."""
    sides = named["input_size"][2:] if "input_size" in named else named["self"].shape[2:]
    scales = [value for name, value in named.items() if name.startswith("scales")]
    triples = zip(scales, sides, named["output_size"], strict=False)
    return all(not scale or side * scale > wanted - 0.5 for scale, side, wanted in triples)


def _updated_alike(named: dict[str, Any]) -> bool:
    """A fused optimizer walks through the memory of a parameter and of its state in step."""
    parameters, steps = named["self"], named.get("state_steps")
    lists = [own for own in named.values() if type(own) is list and own is not steps and own]
    if any(len(own) != len(parameters) for own in [*lists, steps or parameters]):
        return False
    layouts = (
        {(own.shape, own.dtype, *_steps_of(own)) for own in row} for row in zip(*lists, strict=True)
    )
    numbers = [*(steps or ()), *filter(torch.is_tensor, named.values())]
    is_alike = all(len(own) == 1 for own in layouts) and all(map(_is_dense, parameters))
    return is_alike and all(own.numel() == 1 for own in numbers)


def _steps_of(tensor: Any) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(tensor: Any) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


_RULES: dict[str, Rule] = {
    r".*batch_norm(_backward)?": _batch_norm,
    r".*(layer|rms)_norm(_backward)?": _layer_norm,
    r".*group_norm(_backward)?": _group_norm,
    r".*softmax_backward_data": lambda named: named["grad_output"].shape == named["output"].shape,
    r"convolution_backward": _convolution,
    r"unfold_backward": _windows,
    r"_fft_c2r": _half_spectrum,
    **{rf".*(avg_pool|pad){axes}d_backward": _same_planes(axes) for axes in (1, 2, 3)},
    **{rf".*max_pool{axes}d(_with_indices)?_backward": _pooled(axes) for axes in (2, 3)},
    r"embedding_dense_backward": _looked_up,
    r"grid_sampler_\dd(_backward)?": _sampled,
    r"_?upsample_\w+": _scaled,
    r"_fused_(adamw?|sgd)_": _updated_alike,
}


def sizes_agree(name: str, named: dict[str, Any]) -> bool:
    return all(rule(named) for pattern, rule in _RULES.items() if re.fullmatch(pattern, name))
