"""The vendored kernels and the workspaces of the manifest that is in effect."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.interfaces import ATTENTION, INTERFACES
from flagreg.compat import features, modules, torch_runtime
from flagreg.compat.ops import Args, Op, op_of
from flagreg.device.accelerator import Accelerator
from flagreg.device.workspaces import Workspace
from flagreg.dispatch.evaluator import EnvelopeCheck
from flagreg.dispatch.replay import tracing
from flagreg.errors import ActivationError
from flagreg.manifest.kernels import Kernel
from flagreg.manifest.models import Declaration, Device, Manifest
from flagreg.provenance.location import Located, locate
from flagreg.rules import envelope
from flagreg.rules.table import RuleTable

CustomOp = tuple[Op, Callable[..., Any]]
"""An op outside aten, and the function that computes it."""


def load(entry: str, located: Located | None) -> Any:
    """Imports an entry point, in a package that stands for its vendor/ folder."""
    if located is None:
        raise ActivationError(f"{entry} is no longer under vendor/")
    vendor, module, name = located
    package = modules.blank(f"flagreg_vendor_{hashlib.sha256(os.fsencode(vendor)).hexdigest()[:8]}")
    package.__path__ = [str(vendor)]
    sys.modules.setdefault(package.__name__, package)
    return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)


def custom_ops(table: RuleTable) -> list[CustomOp]:
    """The ops that the differentiable kernels in use name as theirs, if they may be replayed."""
    repairs = (found for route in table.all_routes.values() for found in route.repairs.values())
    used = {repair.remedy.kernel for found in repairs for repair in found}
    kernels = [k for k in table.manifest.aten_kernels if k.name in used and k.spec.differentiable]
    entries = (load(k.spec.entry, locate(k)) for k in kernels if k.spec.replayable)
    named = (pair for entry in entries for pair in getattr(entry, "custom_ops", {}).items())
    return [(op_of(overload), function) for overload, function in named]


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
    def backward(self) -> Callable[..., Sequence[Tensor]]:
        assert self.spec.backward is not None
        function: Callable[..., Sequence[Tensor]] = load(
            self.spec.backward, locate(self._declared, "backward")
        )
        return function

    @cached_property
    def _training_check(self) -> EnvelopeCheck:
        return EnvelopeCheck(self.interface, self.limits, self.accelerator, training=True)

    @cached_property
    def _lacking(self) -> str | None:
        return features.lacking_for(self._declared)

    def objections(
        self, args: Args, kv_lengths: Tensor | None = None, *, training: bool = False
    ) -> Sequence[str]:
        """The limits that a call breaks, or else the release that the kernel needs.

        `training` says that a gradient is needed, where that can no longer be seen.
        """
        if self._lacking:
            return [self._lacking]
        found = (self._training_check if training else self.check).objections(args)
        if kv_lengths is not None and not self.spec.envelope.kv_lengths:
            return [*found, "it does not take kv_lengths"]
        if kv_lengths is not None and self.spec.backward and self._needs_gradient(args):
            return [*found, "it requires that kv_lengths is None, if a gradient is needed"]
        return found

    def _needs_gradient(self, args: Args) -> bool:
        return torch_runtime.needs_gradient(each for each in args if isinstance(each, Tensor))

    def launch(self, args: Args, kv_lengths: Tensor | None = None) -> Tensor:
        """Runs a call that is inside the envelope, with its backward if it needs one."""
        if kv_lengths is not None:
            return self.run(args, kv_lengths=kv_lengths)
        if self.spec.backward and self._needs_gradient(args):
            result: Tensor = torch.ops.flagreg.attention_forward(*args, self._declared.name)[0]
            return result
        return self.run(args)

    def _prepare_trace(self) -> None:
        if not self.spec.replayable:
            tracing.refuse()
        for name in self.spec.workspaces:
            tracing.hold(active.workspaces[name]._of_this_stream())

    def on_device(self, device: torch.device) -> AbstractContextManager[object]:
        is_current = device.index == self.host.current_device()
        return nullcontext() if is_current else self.host.device(device.index)

    def run(self, args: Args, **more: Tensor) -> Tensor:
        """Calls the entry point, and checks the form of its result."""
        if tracing.is_tracing():
            self._prepare_trace()
        count, first = len(self.interface.operands), args[0]
        options = dict(zip(self._options, args[count:], strict=True))
        device, shape = first.device, self.interface.result_shape(*args)
        with self.on_device(device):
            result = self.entry(*args[:count], **options, **more)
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
    # torch.compile reads these three, so they are plain data.
    defaults: tuple[str, ...] = ()
    """The operations that have a kernel which is not opt-in."""
    differentiable: tuple[str, ...] = ()
    """The labels of the kernels that give gradients."""
    trained: tuple[str, ...] = ()
    """Those of them that declare a `backward`, which `dispatch.training` calls."""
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
            trained=tuple(
                each.label
                for each in declarations
                if each.spec.backward and each.spec.envelope.backward
            ),
            device=manifest.device,
        )

    def replayable_ops(self) -> list[CustomOp]:
        """The custom ops that have a kernel whose calls may be replayed."""
        kernels = self.kernels.items()
        names = [name for name, own in kernels if any(k.spec.replayable for k in own.values())]
        return [operations[name] for name in names if name in operations]

    def enter(self) -> None:
        global active
        for workspace in self.workspaces.values():
            workspace._open()
        last_activated.update(self.kernels.get(ATTENTION.key, {}))
        active = self

    def leave(self) -> None:
        global active
        active = Registry()
        for workspace in self.workspaces.values():
            workspace._close()


active = Registry()
last_activated: dict[str, LoadedKernel] = {}
"""The attention kernels by name. A backward may run after its activation has closed."""
operations: dict[str, CustomOp] = {}
"""The custom op of each interface, once `flagreg.kernels` has defined it."""
