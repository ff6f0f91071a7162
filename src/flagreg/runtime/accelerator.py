"""The accelerator of a manifest that has `device.runtime`."""

from typing import TYPE_CHECKING

from flagreg.compat import features, modules
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.manifest.models import Manifest
from flagreg.runtime import library

if TYPE_CHECKING:
    from flagreg.dispatch.accounting import Calls


class RuntimeAccelerator(Accelerator):
    """It supplies the PyTorch device itself, and has a compiler if Triton has a driver for it."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._folder = manifest.setter("device", "runtime").path.resolve().parent

    def start(self) -> str | None:
        assert self.device.runtime is not None
        if not modules.find("torch"):
            return "torch is not installed"
        try:
            symbols = library.load(self.device.runtime, self._folder)
        except library.Absent as why:
            return str(why)
        features.require("device.runtime", features.DEVICE)
        from flagreg.runtime import backend

        self._backend = backend.start(self.device.name, symbols)
        self.no_compiler = self._missing_compiler() or self._attach_driver()
        if self.no_compiler:
            return None
        features.require("routing", features.ROUTING)
        return self._missing(self.provider.packages) or self._other_architecture()

    def _attach_driver(self) -> str | None:
        import torch

        from flagreg.compat import cuda_launch, triton_driver

        device, host, native = self.device, self._backend.host, self._backend.native
        if host.triton_driver is None:
            assert device.runtime is not None
            names = {device.name, device.runtime.prefix, device.vendor_name or device.name}
            memory = torch.empty(1, device=device.name)
            driver = triton_driver.find(names, memory.data_ptr(), has_plugin=bool(device.plugins))
            if driver is None:
                return f"Triton has no driver for {device.name}"
            triton_driver.attach(driver, host, native.stream_handle)
            if driver.get_current_target().backend == "cuda":
                cuda_launch.streams[device.name] = native.current_stream_address
            host.triton_driver = driver
        return None

    def architecture(self, index: int | None = None) -> str | None:
        with self.host.device(index):
            target = self.host.triton_driver.get_current_target()
        return f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)

    @property
    def is_renamed(self) -> bool:
        return True  # a provider cannot know what the manifest calls it

    def count_stand_ins(self, calls: "Calls", changes: Changes) -> None:
        changes.set(self._backend, "calls", calls)

    def describe(self) -> str:
        if self.no_compiler:
            return f"{self.device.name}, with every op on the CPU, since {self.no_compiler}"
        return self.device.name
