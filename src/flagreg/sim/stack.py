"""The simulator as a stack. It supplies a device and a Triton driver, as a vendor does."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING

from flagreg.errors import NotSimulated
from flagreg.manifest.models import Manifest
from flagreg.runtime import modules
from flagreg.runtime.changes import Changes
from flagreg.runtime.stack import Stack
from flagreg.text import choose_from

if TYPE_CHECKING:
    from flagreg.runtime.graphs import Graphs

DEFECTS = ("float-modulo", "int64-fill", "int64-widening", "zero-stride")


@cache
def _cache_folder() -> str:
    """Modelled timings must not land where real hardware would read them."""
    folder, owner = tempfile.mkdtemp(prefix="flagreg-simulator-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


class Simulator(Stack):
    def __init__(self, manifest: Manifest, defects: Collection[str] = ()) -> None:
        self.defects = frozenset([defects] if isinstance(defects, str) else defects)
        for name in self.defects.difference(DEFECTS):
            raise ValueError(f"unknown defect model `{name}`: {choose_from(name, DEFECTS)}")
        self.vendor = manifest.provider.vendor
        # A device that PyTorch has built in, such as CUDA, moves to PrivateUse1.
        self.rehosted = manifest.device.dispatch_key != "PrivateUse1"
        moved = {"name": "flagos", "dispatch_key": "PrivateUse1"} if self.rehosted else {}
        super().__init__(manifest.device.model_copy(update=moved))

    def missing(self) -> str | None:
        for name in ("torch", "triton", "flag_gems"):
            if not modules.find(name):
                return f"{name} is not installed; the simulator needs flagreg[runtime]"
        return None

    def connect(self) -> None:
        from flagreg.sim import machine

        machine.start(self.device, self.vendor)

    def architecture(self, index: int | None = None) -> str | None:
        return self.device.arch

    def graphs(self) -> "Graphs":
        from flagreg.sim.graphs import ModelledGraphs

        return ModelledGraphs(self.device.name)

    def before_import(self, changes: Changes) -> None:
        from flagreg.runtime import gems
        from flagreg.sim import machine

        changes.environment("FLAGGEMS_CACHE_DIR", _cache_folder())
        changes.environment("FLAGGEMS_DB_URL", f"sqlite:///{_cache_folder()}/tuning.db")
        changes.set(machine.current().interpreter, "defects", self.defects)
        if self.rehosted:
            gems.rename_device(changes, self.device.name, self.device.dispatch_key)

    def after_import(self) -> None:
        from flagreg.sim import machine

        if self.rehosted:
            machine.current().stand_in_for_cuda()

    def excuses(self, error: Exception) -> bool:
        # A kernel that insists on a CUDA device would have one, on the hardware.
        return isinstance(error, NotSimulated) or (self.rehosted and "cuda" in str(error).lower())

    def describe(self) -> str:
        modelled = f", modelling {', '.join(sorted(self.defects))}" if self.defects else ""
        return f"the simulator ({self.device.name}{modelled})"

    def host_calls(self) -> Mapping[str, int]:
        from flagreg.sim import backend

        return dict(backend.fallback_calls)
