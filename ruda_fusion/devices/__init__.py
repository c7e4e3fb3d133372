"""What each kind of device supports, and how to allocate, load, launch, order and time on it.

A device is one file with a subclass of `Device`, and a line in the table below.
"""

import functools

import torch

from ruda_fusion.devices.base import Device
from ruda_fusion.devices.cpu import CpuDevice
from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.devices.hip import HipDevice

__all__ = ["DEVICES", "Device", "device_for"]

# By PyTorch's name for their type. A ROCm build also calls its devices "cuda".
DEVICES: dict[str, type[Device]] = {
    "cpu": CpuDevice,
    "cuda": HipDevice if torch.version.hip else CudaDevice,
}


@functools.cache
def device_for(place: torch.device) -> Device:
    """The device of this name. For a type that is not in the table, tensors only pass through."""
    return DEVICES.get(place.type, Device)(place)
