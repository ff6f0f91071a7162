"""Imports FlagGems for a vendor, and reads its table of kernels."""

import contextlib
import importlib
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from flagreg.aten.names import to_key
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError
from flagreg.manifest.models import GENERIC_VENDOR
from flagreg.providers.base import Function, Implementation, Provider
from flagreg.providers.digests.graph import SourceGraph
from flagreg.providers.flag_gems import launching, naming, rebinding
from flagreg.providers.flag_gems.callgraph import CallGraph
from flagreg.providers.flag_gems.sources import FlagGemsSources
from flagreg.providers.flag_gems.vendors import Vendor
from flagreg.rules import installed
from flagreg.rules import inventory as inventories

_log = logging.getLogger(__name__)
_environment_at_import: dict[str, str] = {}
_REMOVE = (
    "remove the call to enable(), only_enable() or use_gems(), or make it after flagreg.activate. "
    "If Torch-FL makes it, set FLAGOS_DISABLE_FLAGGEMS_PY=1"
)


class FlagGems(Provider):
    stock_context = "flag_gems:use_gems"

    @property
    def _backends(self) -> Path:
        return self.root / "runtime" / "backend"

    @cached_property
    def knows_vendor(self) -> bool:
        return (self._backends / f"_{self.spec.vendor}").is_dir()

    @property
    def _vendor(self) -> str:
        """The vendor that FlagGems is imported for."""
        return self.spec.vendor if self.knows_vendor else GENERIC_VENDOR

    def load(self) -> None:
        """Imports FlagGems, which reads its vendor then and cannot change it."""
        vendor, wanted = self._vendor, self.spec.arch
        if self.imported is None:
            self._import()
        if self.imported.vendor_name != vendor:
            raise ActivationError(
                f"FlagGems is already imported for {self.imported.vendor_name}, and this manifest "
                f"needs {vendor}; a process can have only one vendor"
            )
        if wanted and (arch := self.backend.partition("/")[2]) != wanted:
            raise ActivationError(f"FlagGems chose its {arch or 'generic'} kernels, not {wanted}")

    @property
    def backend(self) -> str:
        arch = self.imported.runtime.backend.BackendArchEvent().arch
        return f"{self._vendor}/{arch}" if arch else self._vendor

    def sources(self) -> SourceGraph:
        return FlagGemsSources(self.root, self.backend)

    def versions(self) -> dict[str, str]:
        versions = super().versions()
        if (root := installed.root(self.package)) and not installed.version(root):
            # In a source tree, FlagGems 5.3 takes its version from any other copy's metadata.
            versions[self.package] = inventories.version_of(root) or "unknown"
        return versions

    def _import(self) -> None:
        environment, printed = Changes(), io.StringIO()
        environment.environment("GEMS_VENDOR", self._vendor)
        environment.environment("ARCH", None)  # build tools set it, and FlagGems would obey it
        try:
            with contextlib.redirect_stdout(printed):
                importlib.import_module(self.package)
                if not self.imported.runtime.backend.BackendArchEvent().arch:
                    Vendor(self._backends / f"_{self._vendor}").require_its_kernels()
            _environment_at_import.update(os.environ)
        except BaseException:
            # Its singletons would otherwise outlive the failure, half-built.
            stale = {id(module) for module in self.loaded_modules()}
            for name in [name for name, module in sys.modules.items() if id(module) in stale]:
                del sys.modules[name]
            raise
        finally:
            environment.undo()
            _log.debug("FlagGems printed: %s", printed.getvalue())

    def kernels(self) -> dict[str, Implementation]:
        """Reads FlagGems' table, whose rows are `(key, function[, condition[, extra keys]])`."""
        flag_gems = self.imported
        unused = set(flag_gems.registrar((), lib=None).get_vendor_unused_op())
        table: dict[str, Implementation] = {}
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
                own = self._is_vendors(function)
                table[key] = Implementation(function, why, tuple(extra_keys or ()), own)
        return table

    def _is_vendors(self, function: Function) -> bool:
        module = sys.modules.get(getattr(function, "__module__", ""))
        return str(getattr(module, "__file__", "")).startswith(f"{self._backends}{os.sep}")

    def _overridden(self) -> dict[Function, Function]:
        """Each generic function that the vendor has its own version of, and that version."""
        pairs: dict[Function, Function] = {}
        for name, function in vars(self.imported).items():
            if inspect.isfunction(function) and self._is_vendors(function):
                for package in ("flag_gems.ops", "flag_gems.fused"):
                    generic = getattr(sys.modules[package], name, None)
                    if inspect.isfunction(generic) and not self._is_vendors(generic):
                        pairs[generic] = function
        return pairs

    def direct_calls(self, functions: Iterable[Function]) -> dict[Function, set[Function]]:
        kernels, graph = set(functions), CallGraph(self.loaded_modules())
        known = kernels | {generic for generic, own in self._overridden().items() if own in kernels}
        return {each: known.intersection(graph.reachable(each)) - {each} for each in kernels}

    def vendors_imports(self) -> list[str]:
        return Vendor(self._backends / f"_{self._vendor}").imports

    def launch_problem(self) -> str | None:
        return launching.relaunch_problem()

    def language_problem(self) -> str | None:
        return launching.block_pointer_problem()

    def owns_warning(self, file: str) -> bool | None:
        path = Path(file)
        if path == self.root / "utils" / "libentry.py":  # a user's kernel may go through it too
            return None
        return path.is_relative_to(self.root) or path.parent.name == "code_cache"

    def missed(self, variable: str) -> bool:
        return bool(self.imported) and variable not in (_environment_at_import or os.environ)

    def already_registered(self) -> str:
        return f"{super().already_registered()}; {_REMOVE}"

    def too_late(self, target: str) -> ActivationError:
        from flagreg.providers.flag_gems import hosts

        error = super().too_late(target)
        if hosts.has_registered(self.imported):
            return ActivationError(f"{error}. {self.already_registered()}")
        return error

    def take_over(self, changes: Changes, on_change: Callable[[], None]) -> None:
        from flagreg.providers.flag_gems import hosts

        hosts.take_over(self.imported, changes, on_change, self.already_registered())

    def left_out(self) -> set[str]:
        from flagreg.providers.flag_gems import hosts

        return hosts.left_out(self.imported)

    def use_cache(self, changes: Changes, folder: Path) -> None:
        changes.environment("FLAGGEMS_CACHE_DIR", str(folder))
        changes.environment("FLAGGEMS_DB_URL", f"sqlite:///{folder}/tuning.db")

    def use_rank_cache(self, changes: Changes, rank: str | None) -> None:
        from flagreg.providers.flag_gems import caches

        caches.use_own(changes, rank)

    def rename_device(self, changes: Changes, name: str, dispatch_key: str) -> None:
        if self.imported and self.imported.device != name:
            raise self.too_late("FlagGems' vendor descriptor")
        naming.rename_device(changes, self._backends, name, dispatch_key, is_own=self.knows_vendor)

    def rebind_sub_ops(self, changes: Changes) -> None:
        rebinding.rebind(changes, list(self.loaded_modules()), self._overridden())

    def guard_launch_caches(self, changes: Changes) -> None:
        launching.guard_cache(changes)

    def use_pointwise_tile(self, changes: Changes, tile: int) -> None:
        launching.use_tile(changes, tile)

    def prepare_replay(self, changes: Changes, capacity: int) -> None:
        launching.bound_cache(changes, capacity)
