"""The `libdevice` patch: gives the provider's kernels the target's own math library."""

from flagreg.compat import libdevice
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.manifest.patches import Libdevice


def replace(spec: Libdevice, accelerator: Accelerator, changes: Changes) -> None:
    """Rebinds the provider's globals, so that it works whenever the provider was imported."""
    replacements = libdevice.replacements(spec.backend)
    for module in accelerator.provider.loaded_modules():
        for name, value in list(vars(module).items()):
            if replacements.get(id(value), value) is not value:
                changes.set(module, name, replacements[id(value)], f"now for {spec.backend}")
