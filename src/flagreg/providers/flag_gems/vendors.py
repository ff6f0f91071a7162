"""What FlagGems' source says of each vendor. Nothing here needs torch, or the vendor's software."""

import ast
import importlib
import re
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flagreg.errors import ActivationError, FlagregWarning, cause_of

_UNGUARDED_IMPORT = re.compile(rb"(?m)^(?:import|from) ((?:torch_|triton\.)[\w.]+)")


@dataclass(frozen=True)
class Vendor:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix("_")

    @cached_property
    def descriptor(self) -> dict[str, str]:
        """The constant fields of its `vendor_info`."""
        for node in ast.walk(ast.parse((self.folder / "__init__.py").read_bytes())):
            match node:
                case ast.Assign([ast.Name("vendor_info")], ast.Call(keywords=fields)):
                    values = ((f.arg, getattr(f.value, "value", None)) for f in fields)
                    return {str(name): value for name, value in values if isinstance(value, str)}
        return {}

    @cached_property
    def imports(self) -> list[str]:
        """The modules of a host or of Triton without which its kernels cannot be imported."""
        texts = (file.read_bytes() for file in self.folder.rglob("*.py"))
        names = {name.decode() for text in texts for name in _UNGUARDED_IMPORT.findall(text)}
        if extra := self.descriptor.get("triton_extra_name", self.descriptor.get("device_name")):
            names.add(f"triton.language.extra.{extra}.libdevice")
        return sorted(names)

    def require_its_kernels(self) -> None:
        """Raises if FlagGems, for want of a package, has gone on with its generic kernels."""
        for part in ("ops", "fused"):
            name = f"{self.folder.name}.{part}"
            is_loaded = name in sys.modules or f"flag_gems.runtime.backend.{name}" in sys.modules
            if not is_loaded and (self.folder / part / "__init__.py").is_file():
                try:
                    importlib.import_module(name)
                except ImportError as error:
                    message = f"FlagGems cannot import {self.name}'s own kernels: {cause_of(error)}"
                    if not str(error.name).startswith(("flag_gems", self.folder.name)):
                        raise ActivationError(message) from error
                    # The mistake is FlagGems' own, and no installation can put it right.
                    warnings.warn(f"{message}. It uses generic ones", FlagregWarning, stacklevel=2)


def installed(root: Path) -> dict[str, Vendor]:
    """The vendors that FlagGems can load. It has folders for some that it does not list."""
    listed = re.findall(
        r"(?m)^ +([A-Z]+) = \d+", (root / "runtime" / "common.py").read_text("utf-8")
    )
    found = (Vendor(root / "runtime" / "backend" / f"_{name.lower()}") for name in sorted(listed))
    return {vendor.name: vendor for vendor in found if vendor.folder.is_dir()}
