"""Describes a live call: its operands, and the line of the program that made it."""

import linecache
import os
from types import FrameType

from flagreg.compat import torch_runtime
from flagreg.dispatch import call_sites
from flagreg.review.results.diagnose import CallSite, Line, Operand, Source
from flagreg.testing.calls import Call, dtype_name
from flagreg.text import one_line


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


def _line(frame: FrameType, number: int) -> Line:
    file = frame.f_code.co_filename
    return Line(
        file=os.fsencode(file).decode(errors="replace"),
        number=number,
        function=frame.f_code.co_name,
        text=one_line(linecache.getline(file, number), 200),
    )


def _source() -> Source:
    line, library = (place and _line(*place) for place in call_sites.find())
    return Source(line=line, library=library, backward=torch_runtime.running_backward())
