"""Finds and starts what kernels run on: a PyTorch device and its Triton driver."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from flagreg import providers
from flagreg.compat import features, modules
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError
from flagreg.manifest.models import Manifest
from flagreg.review.results.warm import Index

if TYPE_CHECKING:
    import torch

    from flagreg.device.graphs import Graphs


class Accelerator:
    """A vendor's device, as a manifest describes it. Nothing is imported before `start`."""

    is_simulated: ClassVar[bool] = False

    def __init__(self, manifest: Manifest) -> None:
        self.device, self.provider = manifest.device, providers.create(manifest.provider)
        self.warmed: Index | None = None
        """What `flagreg warm` left for it, once it is installed."""
        self.no_compiler: str | None = None
        """Why a device that has started cannot run Triton's kernels."""

    @property
    def is_renamed(self) -> bool:
        """Whether the provider has another name for the device."""
        return not self.provider.knows_vendor

    @property
    def host(self) -> Any:
        """The device's module, such as `torch.cuda`."""
        return getattr(sys.modules["torch"], self.device.name)

    @property
    def has_graphs(self) -> bool:
        return hasattr(self.host, "is_current_stream_capturing")

    @property
    def may_hold_tensors(self) -> bool:
        return not hasattr(self.host, "is_initialized") or self.host.is_initialized()

    @property
    def is_capturing(self) -> Callable[[], bool]:
        """Tests whether the current stream is capturing. On a device without graphs it never is."""
        from flagreg.compat import torch_runtime

        return torch_runtime.capture_test(self.host) if self.has_graphs else bool

    @cached_property
    def has_several(self) -> bool:
        """Whether a tensor may be on another device than the current one."""
        can_switch = all(hasattr(self.host, name) for name in ("current_device", "set_device"))
        return can_switch and getattr(self.host, "device_count", lambda: 2)() > 1

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Makes a device current for a block."""
        if not self.has_several:
            yield
        elif hasattr(self.host, "device"):  # unlike `set_device`, it does not start the one before
            with self.host.device(index):
                yield
        else:
            before = self.host.current_device()
            self.host.set_device(index)
            try:
                yield
            finally:
                self.host.set_device(before)

    def start(self) -> str | None:
        """Starts the device, or says what is absent. Raises if its software is broken."""
        return self._missing_software() or self._connect()

    def _missing_software(self) -> str | None:
        device = self.device
        if device.dispatch_key == "CPU":  # diverted calls and references run there
            return "flagreg does not route the CPU's own ops"
        is_there = hasattr(sys.modules.get("torch"), device.name)
        host = [device.host] if device.host and not is_there else []
        return self._missing_compiler("torch") or self._missing([*self.provider.packages, *host])

    def _missing_compiler(self, *first: str) -> str | None:
        device = self.device
        if device.plugins and not any(map(modules.find, device.plugins)):
            return f"the Triton plugin is not installed ({' or '.join(device.plugins)})"
        if toolchain := device.toolchain:
            root = os.environ.get(toolchain.root_variable or "") or toolchain.root
            for path in (Path(root, name) for name in toolchain.files):
                if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
                    return f"the toolchain has no {path}"
        return self._missing([*first, "triton"])

    def _missing(self, names: Iterable[str]) -> str | None:
        return next((f"{name} is not installed" for name in names if not modules.find(name)), None)

    def _connect(self) -> str | None:
        import torch

        device = self.device
        if device.host and not hasattr(torch, device.name):
            importlib.import_module(device.host)
            if not hasattr(torch, device.name):
                raise ActivationError(f"importing {device.host} did not add torch.{device.name}")
        if not (hasattr(torch, device.name) and self.host.is_available()):
            return f"torch has no {device.name} device"
        if other := self._other_architecture():
            return other
        features.require("routing", features.ROUTING)
        return None

    def _other_architecture(self) -> str | None:
        wanted = self.device.arch
        is_other = wanted and (found := self.architecture()) != wanted
        return f"the GPU is {found}, not {wanted}" if is_other else None

    def architecture(self, index: int | None = None) -> str | None:
        """What [device] would call a GPU, such as `sm90` or `gfx950`."""
        import torch

        gpu = self.host.get_device_properties(index)
        name = str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else None
        return name or f"sm{gpu.major}{gpu.minor}"

    def graphs(self) -> "Graphs":
        """What workspaces need to know of this device's streams and graphs."""
        from flagreg.compat import cuda_runtime
        from flagreg.device.graphs import CudaGraphs, Graphs

        is_cuda = self.device.dispatch_key == "CUDA" and cuda_runtime.is_available()
        return (CudaGraphs if is_cuda else Graphs)(self.device.name, self.host, self.is_capturing)

    def before_import(self, changes: Changes) -> None:
        """Runs before the provider is imported, ahead of the manifest's patches."""
        if self.is_renamed:
            self.provider.rename_device(changes, self.device.name, self.device.dispatch_key)

    def count_stand_ins(self, calls: Any, changes: Changes) -> None:
        """Has the kernels that flagreg gave the device count their calls, if there are any."""

    def offer_collectives(self, changes: Changes) -> None:
        """Lets `torch.distributed` work on a device that has no collective library."""
        from flagreg.compat import collectives

        if self.device.dispatch_key == "PrivateUse1":
            collectives.stage_through_host(self.device.name, changes)

    def after_import(self) -> None:
        """Runs once the provider is imported."""

    def check_stack(self) -> str | None:
        """Raises if the provider is known not to work with this Triton. May return a warning."""
        if problem := self.provider.launch_problem():
            raise ActivationError(problem)
        return None

    def is_own_error(self, error: Exception) -> bool:
        """Whether an error from a kernel is the simulator's doing, and not the kernel's."""
        return False

    def step_limit(self, steps: int) -> AbstractContextManager[None]:
        """Makes the simulator give up on a block, so that a slow call is not taken for a hang."""
        return nullcontext()

    def generator(self, device: "torch.device | str") -> "torch.Generator":
        """A new generator for a device's random ops."""
        import torch

        return torch.Generator(device)

    def draw_configs(self, seed: int | None) -> None:
        """Makes autotuners draw a configuration by the seed while a manifest is installed.

        They then time nothing, and leave their caches alone. None ends that. It follows `start`.
        """
        from flagreg.compat import tuners

        tuners.draw(seed)

    def describe(self) -> str:
        return self.device.name
