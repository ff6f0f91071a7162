"""Finds the vendor/ folder, and the file in it, that a kernel's `entry` names."""

from pathlib import Path
from typing import NamedTuple

from flagreg.manifest.kernels import Kernel
from flagreg.manifest.loading import shipped
from flagreg.manifest.models import Declaration
from flagreg.manifest.repairs import AtenKernel
from flagreg.provenance.record import NAME


class Located(NamedTuple):
    vendor: Path
    module: str
    function: str

    @property
    def folder(self) -> Path:
        return self.vendor / self.module.partition(".")[0]

    @property
    def file(self) -> Path:
        path = self.vendor.joinpath(*self.module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def near(manifest: Path) -> list[Path]:
    """The vendor/ folders beside a manifest, and beside the folder that it is in."""
    return [folder / "vendor" for folder in manifest.resolve().parents[:2]]


def has_records(vendor: Path) -> bool:
    """Whether a vendor/ folder is flagreg's. Other tools keep one too."""
    return any(vendor.glob(f"*/{NAME}"))


def candidates(kernel: Declaration[Kernel | AtenKernel], key: str = "entry") -> list[Located]:
    module, _, function = getattr(kernel.spec, key).partition(":")
    roots = dict.fromkeys([*near(kernel.setter((key,)).path), shipped("vendor")])
    return [Located(root, module, function) for root in roots]


def locate(kernel: Declaration[Kernel | AtenKernel], key: str = "entry") -> Located | None:
    return next((found for found in candidates(kernel, key) if found.folder.is_dir()), None)
