"""Reads and empties a `torch.library.Library` that another package made."""

from collections.abc import Callable

import torch
from torch.library import Library


def names(library: Library) -> set[str]:
    """The overloads that it has kernels for, as in `add.Tensor` or `gelu`."""
    return {impl.split("/")[1] for impl in library._op_impls} if is_open(library) else set()


def is_open(library: Library) -> bool:
    return library.m is not None


def empty(library: Library) -> None:
    """Removes its kernels, and leaves it open for more."""
    if library.m is not None:
        library.m.reset()
    torch.library._impls.difference_update(library._op_impls)
    library._op_impls.clear()


def after_closing(library: Library, callback: Callable[[], None]) -> None:
    close: Callable[[], None] = library._destroy

    def closing() -> None:
        del library._destroy
        close()
        callback()

    library._destroy = closing  # type: ignore[method-assign]
