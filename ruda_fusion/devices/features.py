"""The features of each device."""

import torch

from ruda_fusion.trace.features import DeviceFeatures

CPU = DeviceFeatures(checks_operands_at_once=True)
CUDA = DeviceFeatures(checks_operands_at_once=False)


def features_of(device: torch.device) -> DeviceFeatures:
    return CPU if device.type == "cpu" else CUDA
