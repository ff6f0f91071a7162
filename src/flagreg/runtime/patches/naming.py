"""Patches that run before FlagGems is imported, because it reads these things only then."""

import os

import torch

from flagreg.manifest.patches import DeviceName, Environment
from flagreg.runtime import gems
from flagreg.runtime.patches.context import Context, missing, too_late


def environment(spec: Environment, context: Context) -> None:
    for name, value in spec.variables.items():
        if gems.imported() and name not in gems.environment_at_import():
            raise too_late(f"${name}")
        if name not in os.environ:
            context.changes.environment(name, value)


def device_name(spec: DeviceName, context: Context) -> None:
    device, host, changes = context.device, context.host, context.changes
    name, vendor_name = device.name, str(device.vendor_name)
    if name == vendor_name:
        return
    if gems.imported() and gems.imported().device != name:
        raise too_late("FlagGems' vendor descriptor")

    for constant in spec.constants:
        for module, attribute in context.targets(constant):
            changes.set(module, attribute, name, f"set to `{name}`")
    methods = {
        "get_active_torch_device": lambda self: torch.device(name, host.current_device()),
        "get_device_interface": lambda self: host,
    }
    for driver in context.classes(spec.driver, *methods) if spec.driver else ():
        for method, replacement in methods.items():
            changes.set(driver, method, replacement, f"answers for `{name}`")
    if not hasattr(torch, vendor_name):
        changes.set(torch, vendor_name, host, f"alias of torch.{name}")
    try:
        gems.rename_device(changes, name, device.dispatch_key)
    except LookupError as error:
        raise missing(error.args[0]) from None
