"""Describes a live call: its operands, and the line of the program that made it."""

import linecache
import os
import sys
import sysconfig
import threading
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

from flagreg.runtime import dispatcher
from flagreg.runtime.dispatcher import Args, Kwargs, Op
from flagreg.text import one_line
from flagreg.verify.calls import Call, dtype_name
from flagreg.verify.program.logbook import Line, Operand, Sighting, Source

_PLUMBING = ("torch", "triton", "flag_gems", "flagreg")


def bound(op: Op, args: Args, kwargs: Kwargs) -> Call:
    """A call on the program's own tensors."""
    call = Call.bind(op, args, kwargs)
    return replace(call, on_cpu=frozenset(at for at, t in call.operands.items() if t.is_cpu))


def of(call: Call) -> Sighting:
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
    return Sighting(call=call.brief, operands=operands, source=_source())


@cache
def _owner(file: str) -> Literal["user", "library"] | None:
    path = Path(file)
    packages = [sys.modules[name].__path__[0] for name in _PLUMBING if name in sys.modules]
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
    backward, frames = dispatcher.running_backward(), list(traceback.walk_stack(sys._getframe()))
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
