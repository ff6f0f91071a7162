"""Finds the line of a program that made a call."""

import sys
import sysconfig
import threading
import traceback
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Literal

from flagreg.compat import torch_runtime
from flagreg.manifest.models import PROVIDERS

_FRAMEWORKS = ("torch", "triton", "flagreg", *PROVIDERS)

Place = tuple[FrameType, int]


@lru_cache(4096)
def _owner(file: str) -> Literal["user", "library"] | None:
    path = Path(file)
    names = [
        *_FRAMEWORKS,
        *(name for name in list(sys.modules) if name.startswith("flagreg_vendor_")),
    ]
    packages = [at for name in names for at in getattr(sys.modules.get(name), "__path__", ())]
    if any(map(path.is_relative_to, packages)) or file.startswith("<frozen"):
        return None
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return None if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


def find() -> tuple[Place | None, Place | None]:
    """The innermost line of the user's own code, and that of any library which it called."""
    frames = list(traceback.walk_stack(sys._getframe(1)))
    main = threading.main_thread()
    if torch_runtime.running_backward() and threading.current_thread() is not main:
        # Autograd's own thread has no frames of the program, which waits in `backward()`.
        frames += traceback.walk_stack(sys._current_frames()[main.ident or 0])
    library = None
    for place in frames:
        if torch_runtime.is_generated(place[0]):
            continue
        owner = _owner(place[0].f_code.co_filename)
        if owner == "user":
            return place, library
        if owner == "library":
            library = library or place
    return None, library
