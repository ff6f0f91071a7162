"""The software under FlagGems: a PyTorch device and a Triton driver. Imports none of it early."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg.errors import ActivationError
from flagreg.manifest.models import Device
from flagreg.runtime import modules
from flagreg.runtime.changes import Changes

if TYPE_CHECKING:
    from flagreg.runtime.graphs import Graphs


class Stack:
    """A vendor's own stack, as [device] describes it. The simulator supplies another."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def missing(self) -> str | None:
        """The software that is not installed. This imports nothing."""
        device = self.device
        if device.plugins and not any(map(modules.find, device.plugins)):
            return f"the Triton plugin is not installed ({' or '.join(device.plugins)})"
        if toolchain := device.toolchain:
            root = os.environ.get(toolchain.root_variable or "") or toolchain.root
            for path in (Path(root, name) for name in toolchain.files):
                if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
                    return f"the toolchain has no {path}"
        needed = ["torch", "triton", "flag_gems"]
        if device.host and not hasattr(sys.modules.get("torch"), device.name):
            needed.append(device.host)
        return next((f"{name} is not installed" for name in needed if not modules.find(name)), None)

    def connect(self) -> str | None:
        """Import the host, and say what hardware is absent. Raises if the stack is broken."""
        import torch

        device = self.device
        if device.host and not hasattr(torch, device.name):
            importlib.import_module(device.host)
            if not hasattr(torch, device.name):
                raise ActivationError(f"importing {device.host} did not add torch.{device.name}")
        host = getattr(torch, device.name, None)
        if host is None or not host.is_available():
            return f"torch has no {device.name} device"
        if device.arch and (arch := self.architecture()) != device.arch:
            return f"the GPU is {arch}, not {device.arch}"
        return None

    def architecture(self, index: int | None = None) -> str | None:
        """What [device] would call a GPU, such as `sm90` or `gfx950`."""
        import torch

        gpu = getattr(torch, self.device.name).get_device_properties(index)
        name = str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else None
        return name or f"sm{gpu.major}{gpu.minor}"

    def graphs(self) -> "Graphs":
        """What workspaces need to know of this stack's streams and graphs."""
        from flagreg.runtime import cuda_graphs, graphs

        is_cuda = self.device.dispatch_key == "CUDA" and cuda_graphs.is_available()
        return (cuda_graphs.CudaGraphs if is_cuda else graphs.Graphs)(self.device.name)

    def before_import(self, changes: Changes) -> None:
        """Called before FlagGems is imported, ahead of the manifest's patches."""

    def after_import(self) -> str | None:
        """Called once FlagGems is imported. Returns a warning for the user, if there is one."""
        import triton

        from flagreg.runtime import gems

        if problem := gems.relaunch_problem():
            return f"expect FlagGems to fail on Triton {triton.__version__}: {problem}"
        return None

    def excuses(self, error: Exception) -> bool:
        """Whether an error from a kernel is this stack's doing, and says nothing of the kernel."""
        return False

    def describe(self) -> str:
        return self.device.name

    def host_calls(self) -> Mapping[str, int]:
        """How often the host's own fallback has run each op, where it counts that."""
        return {}
