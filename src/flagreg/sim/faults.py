"""The error that stands for a fault on the device."""

from flagreg.compat.torch_runtime import AcceleratorError


class DeviceFault(AcceleratorError):
    """The simulator has refused something that would fault on hardware."""
