"""Imports kernels that were written for a vendor's own Triton, and says what else they need."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from flagreg.errors import NotSimulated
from flagreg.sim import extensions


def install(modules: list[str]) -> None:
    """Stands in for the Triton modules that are missing, and for two vendors' tuning options."""
    driver = SimpleNamespace(BangUtils=lambda: triton.runtime.driver.active.utils)  # Cambricon's
    for name in modules:
        extensions.add(name, libdevice if name.endswith(".libdevice") else driver)
    construct, autotune = triton.Config.__init__, triton.autotune

    @wraps(construct)
    def config(*args: Any, num_ldmatrixes: int = 0, **kwargs: Any) -> None:
        construct(*args, **kwargs)  # Hygon's option changes no result

    @wraps(autotune)
    def tuner(*args: Any, generate_configs: str | None = None, **kwargs: Any) -> Any:
        if generate_configs is None:
            return autotune(*args, **kwargs)
        # Kunlunxin's compiler chooses the block sizes, so there are none to run the kernel with.
        refuse = extensions.missing("triton.autotune", "generate_configs")
        return autotune([triton.Config({}, pre_hook=refuse)], kwargs["key"])

    triton.Config.__init__, triton.autotune = config, tuner


@contextmanager
def naming_extensions() -> Iterator[None]:
    """Turns stock Triton's refusal of what a vendor's may accept into `NotSimulated`."""
    try:
        yield
    except (AttributeError, KeyError, ValueError) as error:
        match error.args:
            case [str(text)] if text.startswith("module 'triton"):
                needed = ".".join(text.split("'")[1::2])
            case [str(text)] if "power of 2" in text:
                needed = "for blocks whose size is not a power of two"
            case [tl.tuple() | tuple() as dtypes] if isinstance(error, KeyError):
                needed = f"for libdevice on {', '.join(map(str, dtypes))}"
            case _:
                raise
        raise NotSimulated(f"it needs the vendor's extension {needed}") from None
