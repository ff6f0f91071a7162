"""The vendored kernels and the workspaces of the manifest that is in effect."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from flagreg.aten.interfaces import INTERFACES
from flagreg.compat import features, modules
from flagreg.compat.ops import Args
from flagreg.device.accelerator import Accelerator
from flagreg.device.workspaces import Workspace
from flagreg.dispatch.evaluator import EnvelopeCheck
from flagreg.errors import ActivationError
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Declaration, Device, Manifest
from flagreg.provenance.location import Located, locate
from flagreg.rules import envelope


def load(entry: str, located: Located | None) -> Any:
    """Imports an entry point, in a package that stands for its vendor/ folder."""
    if located is None:
        raise ActivationError(f"{entry} is no longer under vendor/")
    vendor, module, name = located
    package = modules.blank(f"flagreg_vendor_{hashlib.sha256(os.fsencode(vendor)).hexdigest()[:8]}")
    package.__path__ = [str(vendor)]
    sys.modules.setdefault(package.__name__, package)
    return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)


class LoadedKernel:
    """A kernel that the manifest declares. Its module is imported by its first launch."""

    def __init__(self, declared: Declaration[Kernel], accelerator: Accelerator) -> None:
        self.label, self.spec, self.accelerator = declared.label, declared.spec, accelerator
        self.interface = declared.interface
        self.limits = envelope.of_kernel(declared)
        self.host = accelerator.host
        self._declared, self._located = declared, locate(declared)
        self._options = [a.name for a in self.interface.arguments if not a.is_tensor]

    @cached_property
    def check(self) -> EnvelopeCheck:
        return EnvelopeCheck(self.interface, self.limits, self.accelerator)

    @cached_property
    def entry(self) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = load(self.spec.entry, self._located)
        return function

    @cached_property
    def _lacking(self) -> str | None:
        return features.lacking_for(self._declared)

    def objections(self, args: Args) -> Sequence[str]:
        """The limits that a call breaks, or else the release that the kernel needs."""
        return [self._lacking] if self._lacking else self.check.objections(args)

    def launch(self, args: Args) -> Tensor:
        """Runs a call that is inside the envelope, and checks the form of its result."""
        count, first = len(self.interface.operands), args[0]
        options = dict(zip(self._options, args[count:], strict=True))
        device, shape = first.device, self.interface.result_shape(*args)
        if device.index == self.host.current_device():
            result = self.entry(*args[:count], **options)
        else:
            with self.host.device(device.index):
                result = self.entry(*args[:count], **options)
        found = isinstance(result, Tensor) and (result.shape, result.dtype, result.device)
        if found != (shape, first.dtype, device):
            raise RuntimeError(
                f"{self.spec.entry} must return {first.dtype} of shape {tuple(shape)} on {device}, "
                f"and returned {found or type(result).__name__}"
            )
        return result.contiguous()


@dataclass(frozen=True)
class Registry:
    manifest: str | None = None
    kernels: dict[str, dict[str, LoadedKernel]] = field(default_factory=dict)
    """By operation, and then by name."""
    workspaces: dict[str, Workspace] = field(default_factory=dict)
    # torch.compile reads these two, so they are plain data.
    defaults: tuple[str, ...] = ()
    """The operations that have a kernel which is not opt-in."""
    differentiable: tuple[str, ...] = ()
    """The labels of the kernels that have a backward."""
    device: Device | None = None

    @classmethod
    def of(cls, manifest: Manifest, accelerator: Accelerator) -> "Registry":
        declarations, kernels = (
            manifest.kernels,
            {op: dict[str, LoadedKernel]() for op in INTERFACES},
        )
        for declared in declarations:
            kernels[declared.interface.key][declared.name] = LoadedKernel(declared, accelerator)
        return cls(
            manifest.name,
            kernels,
            {
                declared.name: Workspace(declared.name, declared.spec, accelerator)
                for declared in manifest.workspaces
            },
            defaults=tuple(
                declared.interface.key for declared in declarations if not declared.spec.opt_in
            ),
            differentiable=tuple(
                declared.label for declared in declarations if declared.spec.envelope.backward
            ),
            device=manifest.device,
        )

    def enter(self) -> None:
        global active
        for workspace in self.workspaces.values():
            workspace._open()
        active = self

    def leave(self) -> None:
        global active
        active = Registry()
        for workspace in self.workspaces.values():
            workspace._close()


active = Registry()
