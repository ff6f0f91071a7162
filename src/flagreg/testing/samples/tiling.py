"""Tests offsets past 2^31, with no reference of that size.

For many ops, repeating the operands along their first dimension repeats the result. Such an op
runs on one small sample repeated past 2^31 elements, and its first and last tiles must be right.
"""

import fcntl
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flagreg.testing.calls import Call
from flagreg.testing.comparison.exact import exact
from flagreg.testing.comparison.outcome import Outcome, named

ELEMENTS = 2**31
_MOST_BYTES = 18 * 2**30
_BYTES_PER_SLOT = 25 * 2**30
"""With room for a kernel's temporaries."""


@dataclass(frozen=True)
class Tiling:
    places: tuple[str, ...]
    repeats: int

    def apply(self, call: Call) -> Call:
        tensors = {place: call.operands[place] for place in self.places}
        return call.having(
            {at: t.repeat(self.repeats, *[1] * (t.ndim - 1)) for at, t in tensors.items()}
        )


def find_tiling(call: Call) -> Tiling | None:
    """A way to take a call past 2^31 elements, if repeating its operands repeats its result."""
    ranked = {place: t for place, t in call.operands.items() if t.ndim and t.numel()}
    if not ranked.keys() & call.inputs.keys():
        return None
    first = max((at for at in ranked if at in call.inputs), key=lambda at: ranked[at].numel())
    alike = tuple(place for place, t in ranked.items() if len(t) == len(ranked[first]))
    once = exact(call)
    for places in dict.fromkeys([alike, (first, *(at for at in ranked if at not in call.inputs))]):
        with suppress(Exception):
            thrice = exact(Tiling(places, 3).apply(call))
            for name, tile in once.items():
                torch.testing.assert_close(thrice[name], torch.cat([tile] * 3), equal_nan=True)
            repeats = ELEMENTS // ranked[first].numel() + 2
            width = ranked[first].element_size()
            made = [
                t for name, t in once.items() if name.startswith("result") and not call.op.mutates
            ]
            nbytes = sum(
                t.numel() * (width if t.is_floating_point() else t.element_size()) for t in made
            )
            if (nbytes + sum(ranked[at].nbytes for at in places)) * repeats <= _MOST_BYTES:
                return Tiling(places, repeats)
    return None


def observe(
    call: Call,
    how: Tiling,
    native: Outcome,
    device: torch.device,
    during: Callable[[], AbstractContextManager[object]],
) -> list[Outcome]:
    """Runs a tiled call, and returns the outcomes of its first and last tiles."""
    placed = how.apply(call.mapped(lambda tensor: tensor.to(device, copy=True))).bound_for(device)
    with during():
        values = named(placed.run()) | {
            at: t for at, t in placed.operands.items() if call.writes(at)
        }

    def tile(value: Any, index: int) -> Any:
        whole = isinstance(value, Tensor) and value.ndim and not len(value) % how.repeats
        return value.unflatten(0, (how.repeats, -1))[index].cpu() if whole else None

    return [replace(native, values={k: tile(v, n) for k, v in values.items()}) for n in (0, -1)]


@contextmanager
def room_on_device(folder: Path, device: torch.device, host: Any) -> Iterator[None]:
    """Waits until the device has room. The lock is a file's, so a dead worker frees it."""
    slots = max(host.get_device_properties(device.index).total_memory // _BYTES_PER_SLOT, 1)
    paths = [folder / f"huge-{device.index}-{slot}.lock" for slot in range(slots)]
    attempts = [(path, fcntl.LOCK_NB) for path in paths] + [
        (random.SystemRandom().choice(paths), 0)
    ]
    for path, flag in attempts:
        with path.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | flag)
            except BlockingIOError:
                continue
            try:
                yield
            finally:
                getattr(host, "empty_cache", lambda: None)()
            return
