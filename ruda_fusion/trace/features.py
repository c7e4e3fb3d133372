"""What PyTorch's own kernels do on a device, as far as a lowering rule must follow them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DeviceFeatures:
    """The habits of one device's eager kernels. Lowering asks these, and never a device's name."""

    # Whether a bad index or an integer division by zero raises at the op's own line.
    checks_operands_at_once: bool
