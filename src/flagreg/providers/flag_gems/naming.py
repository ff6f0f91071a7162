"""Makes FlagGems' vendor descriptor name another device."""

import importlib.util
import sys
from functools import wraps
from pathlib import Path
from typing import Any

from flagreg.compat import modules
from flagreg.compat.changes import Changes


def rename_device(
    changes: Changes, backends: Path, name: str, dispatch_key: str, *, is_own: bool
) -> None:
    """Unless the descriptor `is_own` to the vendor, it only stands in for one."""
    if "backend_utils" not in sys.modules:  # vendors import this file as a top-level module
        path = backends / "backend_utils.py"
        spec = importlib.util.spec_from_file_location("backend_utils", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise modules.missing("flag_gems.runtime.backend.backend_utils")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    # Other vendors import it under its full name.
    sys.modules.setdefault("flag_gems.runtime.backend.backend_utils", sys.modules["backend_utils"])
    namespace = vars(sys.modules["backend_utils"])
    descriptor = namespace.get("VendorDescriptor") or namespace.get("VendorInfoBase")
    if descriptor is None:
        raise modules.missing("flag_gems.runtime.backend.backend_utils.VendorDescriptor")
    construct = descriptor.__init__

    @wraps(construct)
    def renamed(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        # The name also selects Triton's libdevice, which must stay the vendor's. For a name that
        # Triton lacks, FlagGems takes the module that every backend maps to its own.
        extra = getattr(self, "triton_extra_name", None) or self.device_name
        self.triton_extra_name = extra if is_own else name
        self.device_name, self.dispatch_key = name, dispatch_key

    how = f"names `{name}`; FlagGems keeps that name until the process ends"
    changes.set(descriptor, "__init__", renamed, how)
    if modules.find(f"torch.backends.{name}") is None:  # FlagGems imports it
        changes.module(modules.blank(f"torch.backends.{name}"))
