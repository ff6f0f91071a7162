"""The simulator as an accelerator. It supplies a device and a Triton driver, as a vendor does."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.errors import NotSimulated
from flagreg.manifest.models import Manifest
from flagreg.text import choose_from

if TYPE_CHECKING:
    from flagreg.device.graphs import Graphs

DEFECTS = ("float-modulo", "int64-fill", "int64-widening", "zero-stride")


@cache
def _cache_folder() -> str:
    """A temporary folder, so that real hardware never reads modelled timings."""
    folder, owner = tempfile.mkdtemp(prefix="flagreg-simulator-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


class Simulator(Accelerator):
    is_simulated = True

    def __init__(self, manifest: Manifest, defects: Collection[str] = ()) -> None:
        super().__init__(manifest)
        self.defects = frozenset([defects] if isinstance(defects, str) else defects)
        for name in self.defects.difference(DEFECTS):
            raise ValueError(f"unknown defect model `{name}`: {choose_from(name, DEFECTS)}")
        # A device that PyTorch has built in, such as CUDA, moves to PrivateUse1.
        self._is_renamed = self.device.dispatch_key != "PrivateUse1"
        if self._is_renamed:
            moved = {"name": "flagos", "dispatch_key": "PrivateUse1"}
            self.device = self.device.model_copy(update=moved)

    def start(self) -> str | None:
        for name in ("torch", "triton", self.provider.package):
            if not modules.find(name):
                return f"{name} is not installed; the simulator needs flagreg[runtime]"
        from flagreg.sim import machine

        machine.start(self.device, self.provider)
        return None

    def architecture(self, index: int | None = None) -> str | None:
        return self.device.arch

    def graphs(self) -> "Graphs":
        from flagreg.sim.graphs import ModelledGraphs

        return ModelledGraphs(self)

    def before_import(self, changes: Changes) -> None:
        from flagreg.sim import machine

        self.provider.use_cache(changes, Path(_cache_folder()))
        changes.set(machine.current().interpreter, "defects", self.defects)
        changes.set(machine.current().interpreter, "device", self.device)
        if self._is_renamed:
            self.provider.rename_device(changes, self.device.name, self.device.dispatch_key)

    def after_import(self) -> None:
        from flagreg.sim import machine

        if self._is_renamed:
            machine.current().pose_as_cuda(self.provider)

    def is_own_error(self, error: Exception) -> bool:
        # A kernel that insists on a CUDA device would have one, on the hardware.
        wants_cuda = self._is_renamed and "cuda" in str(error).lower()
        return wants_cuda or isinstance(error, NotSimulated)

    def step_limit(self, steps: int) -> AbstractContextManager[None]:
        from flagreg.sim.interpreter import budget

        return budget.at_most(steps)

    def draw_configs(self, seed: int | None) -> None:
        from flagreg.compat import tuners
        from flagreg.sim import machine

        tuners.draw(seed, machine.current().interpreter.trial)

    def describe(self) -> str:
        modelled = f", modelling {', '.join(sorted(self.defects))}" if self.defects else ""
        return f"the simulator ({self.device.name}{modelled})"


def accelerator_for(
    manifest: Manifest, simulate: bool, defects: Collection[str] = ()
) -> Accelerator:
    return Simulator(manifest, defects) if simulate else Accelerator(manifest)
