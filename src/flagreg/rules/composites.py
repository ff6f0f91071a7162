"""Finds the kernels that a composite op's calls reach, as `softmax` reaches `_softmax`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from flagreg.aten.names import family
from flagreg.rules.inventory import Inventory

# Most composites allocate or copy on the way. That is not what a name such as `matmul` means.
_INCIDENTAL = re.compile(
    r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|scalar_tensor|fill|zero"
    r"|_to_copy|copy|clone|resolve_(conj|neg)|_local_scalar_dense"
)


@dataclass(frozen=True)
class Parts:
    """What some ops become, where no kernel takes them whole."""

    keys: tuple[str, ...] = ()
    """Those for which the provider has a kernel."""
    is_complete: bool = True
    """False if the inventory could not derive the calls of some composite on the way."""

    @property
    def is_unknown(self) -> bool:
        return not (self.keys or self.is_complete)


def of_keys(keys: Iterable[str], inventory: Inventory, backend: str) -> Parts:
    """The parts of these overloads, and the parts of those in turn."""
    own, calls = set(keys), inventory.composite_calls
    reached = set(_reached(own, inventory, incidental=False))
    if reached <= calls.keys() and not _with_kernels(reached, inventory, backend):
        reached = set(_reached(own, inventory, incidental=True))  # copying is all that it does
    return Parts(
        _with_kernels(reached - own, inventory, backend),
        is_complete=all(calls.get(key, ()) is not None for key in reached | own),
    )


def of_name(name: str, inventory: Inventory, backend: str) -> Parts:
    """The parts of a name in a manifest. It has none if the provider takes its calls whole.

    A kernel for only its `out=` or in-place form does not take the calls that the name spells.
    """
    keys = inventory.resolve(name)
    keys = [key for key in keys if not inventory.is_out_form(key)] or keys
    spelt = [key for key in keys if key.partition(".")[0] == name] or keys
    return (
        Parts() if _with_kernels(spelt, inventory, backend) else of_keys(keys, inventory, backend)
    )


def later_releases(inventory: Inventory) -> str | None:
    """The range of FlagGems versions that may have the kernels which this one lacks."""
    with suppress(InvalidVersion):
        return f">{Version(inventory.versions.get('flag_gems', '')).base_version}"
    return None


def _reached(keys: Iterable[str], inventory: Inventory, *, incidental: bool) -> Iterator[str]:
    pending, seen = list(keys), set()
    while pending:
        for key in inventory.composite_calls.get(pending.pop()) or ():
            if key not in seen and (incidental or not _INCIDENTAL.fullmatch(family(key))):
                seen.add(key)
                pending.append(key)
                yield key


def _with_kernels(keys: Iterable[str], inventory: Inventory, backend: str) -> tuple[str, ...]:
    rows = inventory.table(backend)
    usable = (key for key in keys if key in rows and not rows[key].unused)
    return tuple(sorted(key for key in usable if key in inventory.aten))
