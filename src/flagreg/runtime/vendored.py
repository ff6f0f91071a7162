"""The vendored kernels and the workspaces of the manifest that is in effect."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flagreg import envelope
from flagreg.errors import ActivationError
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Manifest, Table
from flagreg.ops.interfaces import INTERFACES
from flagreg.provenance.location import locate
from flagreg.runtime import modules
from flagreg.runtime.admission import Admission
from flagreg.runtime.dispatcher import Args
from flagreg.runtime.stack import Stack
from flagreg.runtime.workspaces import Workspace


class VendoredKernel:
    def __init__(self, table: Table[Kernel], stack: Stack) -> None:
        self.label, self.spec, self.stack = table.label, table.spec, stack
        self.interface = INTERFACES[table.path[1]]
        self.limits = envelope.of_table(table)
        self.host = getattr(torch, stack.device.name)
        self._located = locate(table)
        self._options = [a.name for a in self.interface.signature if not a.is_tensor]

    @cached_property
    def admission(self) -> Admission:
        return Admission(self.interface, self.limits, self.stack)

    @cached_property
    def entry(self) -> Callable[..., Tensor]:
        """Imported on first use, in a package that stands for its vendor/ folder."""
        if self._located is None:
            raise ActivationError(f"{self.spec.entry} is no longer under vendor/")
        vendor, module, function = self._located
        package = modules.blank(
            f"flagreg_vendor_{hashlib.sha256(os.fsencode(vendor)).hexdigest()[:8]}"
        )
        package.__path__ = [str(vendor)]
        sys.modules.setdefault(package.__name__, package)
        found: Any = getattr(importlib.import_module(f"{package.__name__}.{module}"), function)
        return found  # type: ignore[no-any-return]

    def launch(self, args: Args, shape: tuple[int, ...]) -> Tensor:
        """Run an admitted call on its operands' device. The result must be what was traced."""
        count, first = len(self.interface.operands), args[0]
        options = dict(zip(self._options, args[count:], strict=True))
        device = first.device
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
    kernels: dict[str, dict[str, VendoredKernel]] = field(default_factory=dict)
    """By operation, and then by name."""
    workspaces: dict[str, Workspace] = field(default_factory=dict)
    # torch.compile reads these two, so they are plain data.
    defaults: tuple[str, ...] = ()
    """The operations that have a kernel which is not opt-in."""
    differentiable: tuple[str, ...] = ()
    """The labels of the kernels that have a backward."""

    @classmethod
    def of(cls, manifest: Manifest, stack: Stack) -> "Registry":
        tables, kernels = manifest.kernels, {op: dict[str, VendoredKernel]() for op in INTERFACES}
        for table in tables:
            kernels[table.path[1]][table.name] = VendoredKernel(table, stack)
        return cls(
            manifest.name,
            kernels,
            {table.name: Workspace(table.name, table.spec, stack) for table in manifest.workspaces},
            defaults=tuple(table.path[1] for table in tables if not table.spec.opt_in),
            differentiable=tuple(table.label for table in tables if table.spec.envelope.backward),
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
