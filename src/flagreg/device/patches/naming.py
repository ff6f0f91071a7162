"""Patches that run before the provider is imported, because it reads these things only then."""

import os

import torch

from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.device.patches import plugin
from flagreg.errors import ActivationError
from flagreg.manifest.patches import DeviceName, Environment


def environment(spec: Environment, accelerator: Accelerator, changes: Changes) -> None:
    for name, value in spec.variables.items():
        if spec.lasting:
            _set_for_good(name, value, accelerator, changes)
            continue
        if accelerator.provider.missed(name):
            raise accelerator.provider.too_late(f"${name}")
        if name not in os.environ:
            changes.environment(name, value)


def _set_for_good(name: str, value: str, accelerator: Accelerator, changes: Changes) -> None:
    """Sets a variable that decides how tensors are stored, and so must never change under one."""
    if os.environ.get(name) == value:
        return
    if name in os.environ or accelerator.may_hold_tensors:
        why = (
            f"is `{os.environ[name]}`"
            if name in os.environ
            else "is unset, and the device is in use"
        )
        raise ActivationError(f"${name} {why}; start the program with {name}={value}")
    os.environ[name] = value
    changes.note(f"${name}: set to {value}, until the process ends")


def device_name(spec: DeviceName, accelerator: Accelerator, changes: Changes) -> None:
    device, host = accelerator.device, accelerator.host
    name, vendor_name = device.name, str(device.vendor_name)
    if name == vendor_name:
        return
    for constant in spec.constants:
        for module, attribute in plugin.targets(accelerator.device, constant):
            changes.set(module, attribute, name, f"set to `{name}`")
    methods = {
        "get_active_torch_device": lambda self: torch.device(name, host.current_device()),
        "get_device_interface": lambda self: host,
    }
    for driver in plugin.classes(accelerator.device, spec.driver, *methods) if spec.driver else ():
        for method, replacement in methods.items():
            changes.set(driver, method, replacement, f"answers for `{name}`")
    if not hasattr(torch, vendor_name):
        changes.set(torch, vendor_name, host, f"alias of torch.{name}")
    accelerator.provider.rename_device(changes, name, device.dispatch_key)
