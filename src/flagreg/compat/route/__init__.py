"""The compiled route's C++, and how it is built and imported."""

from pathlib import Path
from typing import Any

from flagreg.compat.extensions import Extension

_OPTIONS = ("-std=c++20", "-O2", "-DNDEBUG", "-w", "-fvisibility=hidden", "-ltorch_python")


def extension(folder: Path | None = None) -> Extension:
    return Extension(Path(__file__).with_name("route.cpp"), _OPTIONS, folder)


def load(prebuilt: Path | None = None, *, retry: bool = False) -> Any:
    """Imports the module, and builds it unless a folder has it already. Raises `OSError`."""
    return extension(prebuilt).load("flagreg_route", retry=retry)
