"""The simulator as an accelerator. It supplies a device and a Triton driver, as a vendor does."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg.compat import features, modules
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.errors import ActivationError, NotSimulated
from flagreg.manifest.models import Device, Manifest
from flagreg.runtime.accelerator import RuntimeAccelerator
from flagreg.text import choose_from

if TYPE_CHECKING:
    from flagreg.device.graphs import Graphs

DEFECTS = (
    *("float-modulo", "int64-fill", "int64-widening", "zero-stride"),
    *("64-bit-arguments", "libdevice", "tuple-arguments"),
)
COMPILE = "compile"
"""Turned on as a defect model is. It gives launches to Triton's compiler for `device.arch` too."""
MODELS = (COMPILE, *DEFECTS)


@cache
def _cache_folder() -> str:
    """A temporary folder, so that real hardware never reads modelled timings."""
    folder, owner = tempfile.mkdtemp(prefix="flagreg-simulator-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def can_compile(device: Device) -> bool:
    """Whether Triton's own backends compile for a device, with no vendor's toolchain."""
    return bool(re.fullmatch(r"sm\d+a?|gfx\w+", device.arch or "")) and not device.plugins


class Simulator(Accelerator):
    is_simulated = True

    def __init__(self, manifest: Manifest, defects: Collection[str] = ()) -> None:
        super().__init__(manifest)
        self.defects = frozenset([defects] if isinstance(defects, str) else defects)
        for name in self.defects.difference(MODELS):
            raise ValueError(f"unknown defect model `{name}`: {choose_from(name, MODELS)}")
        # A device that PyTorch has built in, such as CUDA, moves to PrivateUse1.
        self._is_moved = self.device.dispatch_key != "PrivateUse1"
        if self._is_moved:
            moved = {"name": "flagos", "dispatch_key": "PrivateUse1"}
            self.device = self.device.model_copy(update=moved)

    def start(self) -> str | None:
        for name in ("torch", "triton", *self.provider.packages):
            if not modules.find(name):
                return f"{name} is not installed; the simulator needs flagreg[simulator]"
        if COMPILE in self.defects and not can_compile(self.device):
            raise ActivationError(f"`{COMPILE}` needs a device.arch such as sm90 or gfx950")
        features.require("the simulator", features.SIMULATOR)
        from flagreg.sim import machine

        machine.start(self.device, self.provider)
        return None

    @property
    def is_renamed(self) -> bool:
        return self._is_moved or bool(self.device.runtime) or super().is_renamed

    @property
    def may_hold_tensors(self) -> bool:
        return False  # how it stores them depends on no variable

    def architecture(self, index: int | None = None) -> str | None:
        return self.device.arch

    def graphs(self) -> "Graphs":
        from flagreg.sim.graphs import ModelledGraphs

        return ModelledGraphs(self.device.name, self.host, self.is_capturing)

    def before_import(self, changes: Changes) -> None:
        from flagreg.sim import machine

        self.provider.use_cache(changes, Path(_cache_folder()))
        changes.set(machine.current().interpreter, "defects", self.defects)
        changes.set(machine.current().interpreter, "device", self.device)
        super().before_import(changes)

    def after_import(self) -> None:
        from flagreg.sim import machine

        if self._is_moved:
            machine.current().pose_as_cuda(self.provider)

    def check_stack(self) -> str | None:
        return self.provider.language_problem()  # its launches take either form of arguments

    def is_own_error(self, error: Exception) -> bool:
        from flagreg.compat.triton_hooks import is_compile_error
        from flagreg.dispatch.recovery import causes

        # A kernel that insists on a CUDA device would have one, on the hardware.
        mentions_cuda = "cuda" in str(error).lower() and not is_compile_error(error)
        wants_cuda = self._is_moved and mentions_cuda
        return wants_cuda or any(isinstance(each, NotSimulated) for each in causes(error))

    def step_limit(self, steps: int) -> AbstractContextManager[None]:
        from flagreg.sim.interpreter import budget

        return budget.at_most(steps)

    def draw_configs(self, seed: int | None) -> None:
        from flagreg.compat import tuners
        from flagreg.sim import machine

        tuners.draw(seed, machine.current().interpreter.trial)

    def describe(self) -> str:
        defects = sorted(self.defects - {COMPILE})
        modelled = f", modelling {', '.join(defects)}" if defects else ""
        compiling = f", compiling for {self.device.arch}" if COMPILE in self.defects else ""
        return f"the simulator ({self.device.name}{modelled}{compiling})"


def accelerator_for(
    manifest: Manifest, simulate: bool, defects: Collection[str] = ()
) -> Accelerator:
    if simulate:
        return Simulator(manifest, defects)
    return (RuntimeAccelerator if manifest.device.runtime else Accelerator)(manifest)
