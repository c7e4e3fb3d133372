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


_RULES: dict[str, Rule] = {
    r".*batch_norm(_backward)?": _batch_norm,
    r".*(layer|rms)_norm(_backward)?": _layer_norm,
    r".*group_norm(_backward)?": _group_norm,
    r".*softmax_backward_data": lambda named: named["grad_output"].shape == named["output"].shape,
    r"convolution_backward": _convolution,
    r"unfold_backward": _windows,
    r"_fft_c2r": _half_spectrum,
    **{rf".*(avg_pool|pad){axes}d_backward": _same_planes(axes) for axes in (1, 2, 3)},
}


def sizes_agree(name: str, named: dict[str, Any]) -> bool:
    return all(rule(named) for pattern, rule in _RULES.items() if re.fullmatch(pattern, name))
