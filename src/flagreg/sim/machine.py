"""The one simulated machine of a process. PyTorch cannot remove a device, so it stays."""

import os
import re
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from flagreg.compat import modules, torch_runtime
from flagreg.errors import ActivationError
from flagreg.manifest.models import NO_PROVIDER, Device
from flagreg.providers import Provider
from flagreg.sim import backend, drivers, extensions
from flagreg.sim.host import Host, TorchFl, TorchGcu
from flagreg.sim.interpreter import Interpreter, dialects


@dataclass(frozen=True)
class Machine:
    identity: tuple[str, str]
    host: Host
    interpreter: Interpreter

    def pose_as_cuda(self, provider: Provider) -> None:
        """Answers for `torch.cuda` and `is_cuda`, to the provider's code alone."""
        proxy = _TorchWithCuda(self.host)
        for module in provider.loaded_modules():
            if vars(module).get("torch") is torch:
                vars(module)["torch"] = proxy
        folder = str(provider.root)

        def is_cuda(tensor: torch.Tensor) -> bool:
            asked_by_provider = sys._getframe(1).f_code.co_filename.startswith(folder)
            return tensor.device.type in ("cuda", self.host.name if asked_by_provider else "cuda")

        torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


class _TorchWithCuda(ModuleType):
    def __init__(self, cuda: Host) -> None:
        super().__init__("torch")
        self.cuda = cuda

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


_machine: Machine | None = None


def current() -> Machine:
    if _machine is None:
        raise ActivationError("the simulator has not been started")
    return _machine


def start(device: Device, provider: Provider) -> None:
    global _machine
    vendor = provider.spec.vendor
    identity = (vendor, device.name)
    if _machine is not None:
        if _machine.identity != identity:
            raise ActivationError(
                "the simulator in this process is {}'s `{}` device, and FlagGems cannot change "
                "its vendor; use another process".format(*_machine.identity)
            )
        return
    if (taken := torch_runtime.private_use_name()) != "privateuseone":
        raise ActivationError(f"the simulator needs PrivateUse1, which belongs to `{taken}` here")
    if provider.imported:
        raise ActivationError(
            f"{provider.package} {modules.version(provider.package)} is already imported; "
            "start the simulator before anything imports it"
        )
    if os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"):
        raise ActivationError("unset TRITON_INTERPRET: the simulator interprets kernels itself")

    kind = (TorchGcu if device.host == "torch_gcu" else TorchFl) if vendor == "enflame" else Host
    host = kind(device.name, _capability(device.arch))
    backend.register(host)
    # The others' kernels may use what only their own torch plugin and Triton have.
    has_dialect = vendor not in ("amd", "enflame", "nvidia", NO_PROVIDER) and provider.knows_vendor
    interpreter = Interpreter(host, device.arch, has_dialect=has_dialect)
    interpreter.install()
    drivers.install(host, interpreter.benchmark, device, vendor)
    if has_dialect:
        needed = provider.vendors_imports()
        dialects.install([name for name in needed if name.startswith("triton.")])
        for name in (*needed, f"torch.backends.{device.name}"):
            extensions.add(name, host)
    _machine = Machine(identity, host, interpreter)


def _capability(arch: str | None) -> tuple[int, int]:
    """What a GPU reports as its compute capability: sm90 is (9, 0), and gfx950 is (9, 5)."""
    match = re.fullmatch(r"sm(\d+)(\d)a?|gfx(\d+)(\d)\w", arch or "")
    major, minor = filter(None, match.groups()) if match else ("3", "0")
    return int(major), int(minor)
