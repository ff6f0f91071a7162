"""The error that stands for a fault on the device."""

import torch


class DeviceFault(torch.AcceleratorError):
    """The simulator refuses what would fault on hardware."""
