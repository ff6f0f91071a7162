"""The compiled route's C++, and how it is built and imported."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from flagreg.compat.extensions import Extension

_OPTIONS = ("-std=c++20", "-O2", "-DNDEBUG", "-w", "-fvisibility=hidden", "-ltorch_python")
_NAME = "flagreg_route"


def extension(folder: Path | None = None) -> Extension:
    return Extension(Path(__file__).with_name("route.cpp"), _OPTIONS, folder)


def load(prebuilt: Path | None = None, *, retry: bool = False) -> Any:
    """Imports the module, and builds it unless a folder has it already. Raises `OSError`."""
    given = extension(prebuilt)
    path = given.path if given.is_built() else extension().ready(retry=retry)
    if _NAME not in sys.modules:  # one copy has to hold every thread's question
        spec = importlib.util.spec_from_file_location(_NAME, path)
        assert spec is not None
        assert spec.loader is not None
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        except ImportError as error:
            raise OSError(str(error)) from None
        sys.modules[_NAME] = module
    return sys.modules[_NAME]
