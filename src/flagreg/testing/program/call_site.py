"""Describes a live call: its operands, and the line of the program that made it."""

import linecache
import os
import sys
import sysconfig
import threading
import traceback
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

from flagreg.compat import torch_runtime
from flagreg.manifest.models import PROVIDERS
from flagreg.review.results.diagnose import CallSite, Line, Operand, Source
from flagreg.testing.calls import Call, dtype_name
from flagreg.text import one_line

_FRAMEWORKS = ("torch", "triton", "flagreg", *PROVIDERS)


def of(call: Call) -> CallSite:
    operands = [
        Operand(
            name=place,
            dtype=dtype_name(tensor.dtype),
            shape=tensor.shape,
            strides=tensor.stride(),
            device=str(tensor.device),
        )
        for place, tensor in call.operands.items()
    ]
    return CallSite(call=call.brief, operands=operands, source=_source())


@cache
def _owner(file: str) -> Literal["user", "library"] | None:
    path = Path(file)
    packages = [at for name in _FRAMEWORKS for at in getattr(sys.modules.get(name), "__path__", ())]
    if any(map(path.is_relative_to, packages)) or file.startswith("<frozen"):
        return None
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return None if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


def _line(frame: FrameType, number: int) -> Line:
    file = frame.f_code.co_filename
    return Line(
        file=os.fsencode(file).decode(errors="replace"),
        number=number,
        function=frame.f_code.co_name,
        text=one_line(linecache.getline(file, number), 200),
    )


def _source() -> Source:
    backward, frames = torch_runtime.running_backward(), list(traceback.walk_stack(sys._getframe()))
    if backward and threading.current_thread() is not threading.main_thread():
        # Autograd's own thread has no frames of the program, which waits in `backward()`.
        frames += traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    library = None
    for frame, number in frames:
        owner = _owner(frame.f_code.co_filename)
        if owner == "user":
            return Source(line=_line(frame, number), library=library, backward=backward)
        if owner == "library":
            library = library or _line(frame, number)
    return Source(library=library, backward=backward)
