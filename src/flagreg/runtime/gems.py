"""The adapter for FlagGems 5.0 to 5.3. Its private APIs stay in this file."""

import contextlib
import importlib
import importlib.util
import inspect
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from flagreg.errors import ActivationError
from flagreg.manifest.models import Provider
from flagreg.ops.names import to_key
from flagreg.runtime import modules
from flagreg.runtime.changes import Changes
from flagreg.runtime.dispatcher import Kernel

_log = logging.getLogger(__name__)
_environment_at_import: dict[str, str] = {}


@dataclass(frozen=True)
class LiveRow:
    function: Kernel
    unused: str | None
    extra_keys: tuple[str, ...]


def root() -> Path:
    spec = modules.find("flag_gems")
    if spec is None or spec.origin is None:
        raise ActivationError("flag_gems is not installed")
    return Path(spec.origin).parent


def imported() -> Any:
    """FlagGems, or None if it has not been imported."""
    return sys.modules.get("flag_gems")


def environment_at_import() -> Mapping[str, str]:
    """The variables that FlagGems was imported under, as far as they are known."""
    return _environment_at_import or os.environ


def loaded_modules() -> Iterator[ModuleType]:
    """FlagGems' modules. The vendors' are imported under names of their own, like `gcu300.ops`."""
    folder = f"{root()}{os.sep}"
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and str(vars(module).get("__file__")).startswith(folder):
            yield module


def load(provider: Provider) -> Any:
    """Import FlagGems for a vendor. It reads its vendor once, at import, and cannot change it."""
    if imported() is None:
        if not (root() / "runtime" / "backend" / f"_{provider.vendor}").is_dir():
            raise ActivationError(f"FlagGems has no vendor `{provider.vendor}`")
        _import(provider.vendor)
    flag_gems = imported()
    if flag_gems.vendor_name != provider.vendor:
        raise ActivationError(
            f"FlagGems is already imported for {flag_gems.vendor_name}, and this manifest needs "
            f"{provider.vendor}; a process can have only one vendor"
        )
    arch = flag_gems.runtime.backend.BackendArchEvent().arch or None
    if provider.arch and arch != provider.arch:
        raise ActivationError(
            f"FlagGems chose its {arch or 'generic'} kernels, not {provider.arch}"
        )
    return flag_gems


def _import(vendor: str) -> None:
    environment, printed = Changes(), io.StringIO()
    environment.environment("GEMS_VENDOR", vendor)
    environment.environment("ARCH", None)  # build tools set it, and FlagGems would obey it
    try:
        with contextlib.redirect_stdout(printed):
            importlib.import_module("flag_gems")
        _environment_at_import.update(os.environ)
    except BaseException:
        # Its singletons would otherwise outlive the failure, half-built.
        stale = {id(module) for module in loaded_modules()}
        for name in [name for name, module in sys.modules.items() if id(module) in stale]:
            del sys.modules[name]
        raise
    finally:
        environment.undo()
        _log.debug("FlagGems printed: %s", printed.getvalue())


def rename_device(changes: Changes, name: str, dispatch_key: str) -> None:
    """Make the vendor's descriptor name another device. It must be called before `load`."""
    if "backend_utils" not in sys.modules:  # vendors import this file as a top-level module
        path = root() / "runtime" / "backend" / "backend_utils.py"
        spec = importlib.util.spec_from_file_location("backend_utils", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise LookupError("flag_gems.runtime.backend.backend_utils")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    namespace = vars(sys.modules["backend_utils"])
    descriptor = namespace.get("VendorDescriptor") or namespace.get("VendorInfoBase")
    if descriptor is None:
        raise LookupError("flag_gems.runtime.backend.backend_utils.VendorDescriptor")
    construct = descriptor.__init__

    @wraps(construct)
    def renamed(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        # The name also selects Triton's libdevice, which must stay the vendor's.
        self.triton_extra_name = getattr(self, "triton_extra_name", None) or self.device_name
        self.device_name, self.dispatch_key = name, dispatch_key

    how = f"names `{name}`; FlagGems keeps that name until the process ends"
    changes.set(descriptor, "__init__", renamed, how)
    if modules.find(f"torch.backends.{name}") is None:  # FlagGems imports it
        changes.module(modules.blank(f"torch.backends.{name}"))


def rows() -> dict[str, LiveRow]:
    """FlagGems' table, by key. A row is `(key, function[, condition[, extra dispatch keys]])`."""
    flag_gems = imported()
    unused = set(flag_gems.registrar((), lib=None).get_vendor_unused_op())
    table: dict[str, LiveRow] = {}
    for name, function, *rest in flag_gems._FULL_CONFIG:
        condition, extra_keys = (*rest, None, None)[:2]
        why = None
        if condition is not None and not condition():
            why = "FlagGems turns it off for these versions"
        elif function.__name__ in unused:
            why = f"FlagGems lists `{function.__name__}` as unused for this vendor"
        elif name in flag_gems.aten_patch_list:
            why = "FlagGems' C++ extension registers it"
        key = to_key(name)
        if why is None or key not in table:
            table[key] = LiveRow(function, why, tuple(extra_keys or ()))
    return table


def is_vendors(function: Any) -> bool:
    """Whether a function comes from a vendor's folder, rather than being generic."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    return Path(getattr(module, "__file__", "")).is_relative_to(root() / "runtime" / "backend")


def relaunch_problem() -> str | None:
    """Why FlagGems' cached relaunch will pass the wrong arguments to this Triton's kernels."""
    libentry: Any = sys.modules["flag_gems.utils.libentry"]
    source = inspect.getsource(libentry.LibEntry.run)
    limit = re.search(r"minor_version <= (\d+)", source)
    if limit is None or (libentry.major_version, libentry.minor_version) <= (3, int(limit[1])):
        return None
    return f"its cached relaunch supports Triton up to 3.{limit[1]}"


def bound_launch_caches(changes: Changes, most: int) -> None:
    """Each kernel remembers its launches by their exact sizes, and never forgets one."""
    entry = getattr(sys.modules.get("flag_gems.utils.libentry"), "LibEntry", None)
    if entry is None:
        raise LookupError("flag_gems.utils.libentry.LibEntry")
    run = entry.run

    @wraps(run)
    def bounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if sum(map(len, self.kernel_cache)) > most:  # another thread may be reading the old ones
            self.kernel_cache = tuple({} for _ in self.kernel_cache)
        return run(self, *args, **kwargs)

    changes.set(entry, "run", bounded, f"remembers at most {most} launches of each kernel")


def wrap_pointwise(changes: Changes, wrap: Callable[[Kernel], Kernel]) -> None:
    """Go around each call of a generated kernel. A vendor's own generator is left alone."""
    module = sys.modules.get("flag_gems.utils.pointwise_dynamic")
    if (function := getattr(module, "PointwiseDynamicFunction", None)) is None:
        raise LookupError("flag_gems.utils.pointwise_dynamic.PointwiseDynamicFunction")
    how = "repeats a known launch with other numbers"
    changes.set(function, "__call__", wrap(function.__call__), how)


def overridden() -> dict[Kernel, Kernel]:
    """Each generic function that the vendor has its own version of, and that version."""
    flag_gems = imported()
    pairs: dict[Kernel, Kernel] = {}
    for name, function in vars(flag_gems).items():
        if inspect.isfunction(function) and is_vendors(function):
            for package in ("flag_gems.ops", "flag_gems.fused"):
                generic = getattr(sys.modules[package], name, None)
                if inspect.isfunction(generic) and not is_vendors(generic):
                    pairs[generic] = function
    return pairs
