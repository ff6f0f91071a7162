"""Runs a Gluon kernel by compiling it for gfx950, and emulating its assembly."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flagreg.compat import triton_ir
from flagreg.errors import NotSimulated
from flagreg.sim import wave64


def prepare(
    arch: str | None,
    function: Any,
    arguments: dict[str, Any],
    options: dict[str, Any],
    spans: list[tuple[int, int]],
) -> Callable[[tuple[int, int, int]], None]:
    """Compiles a launch. The result takes its grid, and runs it."""
    if arch != "gfx950":
        raise NotSimulated(
            f"{function.__name__} is a Gluon kernel, and the simulator runs those for gfx950 alone"
        )
    kernel = triton_ir.compile_for(arch, function, arguments, options)
    values = []
    for name, kind in kernel.src.signature.items():
        if not isinstance(kind, str) or kind == "bf16":
            raise NotSimulated(f"the gfx950 emulator cannot pass `{name}`, which is {kind}")
        if kind != "constexpr":
            values.append(arguments[name].data_ptr() if kind[0] == "*" else arguments[name])
    return partial(
        wave64.launch,
        kernel.asm["amdgcn"],
        arguments=values,
        waves=kernel.metadata.num_warps,
        lds_bytes=kernel.metadata.shared,
        spans=spans,
    )
