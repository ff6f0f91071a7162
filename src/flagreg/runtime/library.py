"""Loads a vendor's runtime library, and finds its functions."""

import ctypes
from pathlib import Path
from typing import Any

from flagreg.errors import ActivationError
from flagreg.manifest.runtime import OPTIONAL, REQUIRED, Runtime

Symbols = dict[str, tuple[str, int]]
"""Each function's name in the library, and its address, which is 0 if it is not there."""


class Absent(Exception):
    """This machine lacks the library, or has no such device."""


def load(runtime: Runtime, folder: Path) -> Symbols:
    """Raises `Absent`, or `ActivationError` if the library is unfit. A path starts at `folder`."""
    name = str(folder / Path(runtime.library).expanduser()) if "/" in runtime.library else None
    try:
        library = ctypes.CDLL(name or runtime.library)
    except OSError as error:
        is_beside = not name and (folder / runtime.library).is_file()
        hint = f'; for the file beside the manifest, write "./{runtime.library}"' * is_beside
        raise Absent(f"cannot load the runtime library {runtime.library}: {error}{hint}") from None
    symbols = {}
    for function in (*REQUIRED, *OPTIONAL):
        found: Any = getattr(library, symbol := runtime.symbol(function), None)
        symbols[function] = symbol, ctypes.cast(found, ctypes.c_void_p).value or 0
    needed = dict.fromkeys([*REQUIRED, *runtime.symbols])
    if missing := [symbols[function][0] for function in needed if not symbols[function][1]]:
        raise ActivationError(
            f"{runtime.library} has no {', '.join(missing)}. Check runtime.prefix, or name each "
            "function in runtime.symbols"
        )
    _require_a_device(library, symbols)
    return symbols


def _require_a_device(library: ctypes.CDLL, symbols: Symbols) -> None:
    name, count = symbols["GetDeviceCount"][0], ctypes.c_int()
    if status := library[name](ctypes.byref(count)):
        describe = symbols["GetErrorString"][1]
        text = describe and ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(describe)(status)
        detail = f": {text.decode(errors='replace')}" if text else ""
        raise Absent(f"{name} failed with error {status}{detail}")
    if count.value < 1:
        raise Absent(f"{name} found no device")
