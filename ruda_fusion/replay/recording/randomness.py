"""The states of the generators that a function may draw from."""

import random
from typing import Any

import numpy as np
import torch

from ruda_fusion.replay.internals import bytes_of


def torch_states() -> list[bytes]:
    """The caller is under `dispatcher.BelowDispatch()`."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    return [bytes_of(generator.get_state()) for generator in generators]


def python_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
