"""Python imports this at start-up under `flagreg run`. It waits for torch, and then activates.

It runs in every Python process that the command starts, whichever interpreter that is. So it uses
only the standard library, and hands over to any `sitecustomize` that it hides.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These import torch to manage other processes, and run no model.
_SUPERVISORS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


class _Watcher:
    """Activates when the outermost import of torch, Triton, flagreg or the host has finished."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.names = {"torch", "triton", (settings["host"] or "torch").partition(".")[0]}
        self.provider: str = settings["provider"]["name"]
        self.depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        outermost = not self.depth and (name == self.provider or name.startswith("flagreg."))
        if name not in self.names and not outermost:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None and spec.loader is not None:
                    spec.loader = _Loader(self, spec.loader)  # type: ignore[assignment]
                    return spec
        return None

    def activate(self, *, now: bool) -> None:
        """Activates once, however often it is called. With `now` it does not wait for CUDA."""
        try:
            self.depth += 1
            import_module("torch")
            child = import_module("flagreg.launch.child")
        except ImportError as error:
            message = f"flagreg: cannot activate in {sys.executable}: {error}"
            if self.settings["strict"]:
                sys.exit(message)
            print(message, file=sys.stderr)
        else:
            if not child.start(self.settings, now=now):
                return
        finally:
            self.depth -= 1
        if self in sys.meta_path:
            sys.meta_path.remove(self)


class _Loader:
    def __init__(self, watcher: _Watcher, loader: Any) -> None:
        self._watcher, self._loader, self._done = watcher, loader, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        if spec.name == self._watcher.provider:  # patches come first, so activation imports it
            self._watcher.activate(now=True)
            self._done = spec.name in sys.modules
        return sys.modules[spec.name] if self._done else self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if self._done:
            return
        watcher = self._watcher
        watcher.depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            watcher.depth -= 1
        if not watcher.depth and "torch" in sys.modules and watcher in sys.meta_path:
            watcher.activate(now=False)


def watch(settings: dict[str, Any]) -> None:
    """Activates as soon as this process is ready, which may be now."""
    sys.meta_path.insert(0, watcher := _Watcher(settings))
    if "torch" in sys.modules:  # a .pth file, or a server, has imported it
        watcher.activate(now=watcher.provider in sys.modules)


def _is_supervisor() -> bool:
    words = getattr(sys, "orig_argv", ())
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return program.rpartition(os.sep)[2] in _SUPERVISORS or "compile_worker" in program


def _hand_over() -> None:
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


if __name__ == "sitecustomize":
    if "FLAGREG_RUN" in os.environ and not _is_supervisor():
        watch(json.loads(os.environ["FLAGREG_RUN"]))
    _hand_over()
