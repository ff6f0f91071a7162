"""The error that stands for a fault on the device."""

import torch


class DeviceFault(torch.AcceleratorError):
    """The simulator has refused something that would fault on hardware."""
