"""Workspaces: device memory for a kernel's counters and scratch, which survives graph capture."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Tensor

from flagreg.device.accelerator import Accelerator
from flagreg.device.graphs import Graphs
from flagreg.errors import WorkspaceError
from flagreg.manifest import kernels as declared
from flagreg.manifest.kernels import Buffer, CapturePolicy

Buffers = dict[str, Tensor]

_SLAB_BYTES = 2**15
"""A graph initialises this much at a time, so that one recorded fill serves many launches."""
_RELEASE_SECONDS = 0.2
"""How long a full workspace waits for the runtime to report graphs that were just destroyed."""


class _Full(Exception):
    """Graphs hold all that a workspace's policy allows."""


@dataclass
class _GraphMemory:
    """Memory that one stream of one graph refers to, or that is kept for good."""

    name: str
    device: torch.device
    destroyed: Callable[[], bool]
    tensors: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    scratch: Buffers | None = None
    ready: list[Buffers] = field(default_factory=list)
    """Initialised buffers that no launch has had yet."""


# Graphs outlive activations, so this belongs to the process.
_held: dict[Hashable, _GraphMemory] = {}
_lock = threading.RLock()


def _release() -> None:
    """Frees what destroyed graphs held. That waits for the device, so it is done unlocked."""
    with _lock:
        freed = [_held.pop(key) for key, held in list(_held.items()) if held.destroyed()]
    freed.clear()


class _Seat:
    """A small number that no other live thread has. A later thread takes over an ended one's."""

    _free: ClassVar[list[int]] = []
    _numbers = itertools.count()

    def __init__(self) -> None:
        with _lock:
            self.number = self._free.pop() if self._free else next(self._numbers)
        weakref.finalize(self, self._free.append, self.number)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.seat = _Seat()


_thread = _Thread()


class Workspace:
    """One [workspace.NAME] of the active manifest. `flagreg.workspace` returns it."""

    def __init__(self, name: str, spec: declared.Workspace, accelerator: Accelerator) -> None:
        self._name, self._spec, self._accelerator = name, spec, accelerator
        self._eager: dict[Hashable, Buffers] = {}
        self._is_open = False
        self._identity = object()

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        """What the manifest declares: each buffer's `dtype` name, `size` and `initial` value."""
        return MappingProxyType(self._spec.buffers)

    def acquire(self, device: torch.device | str | int | None = None) -> dict[str, Tensor]:
        """The buffers for one launch on the device's current stream. Call it for every launch.

        With `scope = "stream"`, the launch must leave each initialised buffer as it found it.

        Raises:
            WorkspaceError: under capture, graphs already hold the most that the manifest allows.
        """
        if not self._is_open:
            raise WorkspaceError(
                f"workspace `{self._name}` belongs to a manifest that is not active"
            )
        graphs = self._graphs
        current = graphs.host.current_device()
        if (index := self._index(device, current)) != current:
            with graphs.host.device(index):
                return self.acquire(index)
        capturing, policy = graphs.capturing(), self._spec.capture
        if capturing and policy:
            return self._wait_for_room(policy, torch.device(graphs.name, index))
        if capturing or self._spec.scope == "launch":
            place = torch.device(graphs.name, index)
            memory = torch.empty(_total(self.buffers), dtype=torch.uint8, device=place)
            return _divide(memory, self.buffers)[0]
        key = self._eager_key(index)
        if (buffers := self._eager.get(key)) is None:
            with _lock, torch.inference_mode(False):
                if (buffers := self._eager.get(key)) is None:
                    memory = graphs.allocate(_total(self.buffers), torch.device(graphs.name, index))
                    buffers = self._eager[key] = _divide(memory, self.buffers)[0]
        return dict(buffers)

    def nbytes(self) -> dict[str, int]:
        """The bytes held on all devices: `eager` for streams, and `captured` for graphs."""
        _release()
        with _lock:
            captured = sum(h.nbytes for h in _held.values() if h.name == self._name)
            return {"eager": len(self._eager) * _total(self.buffers), "captured": captured}

    def __repr__(self) -> str:
        return f"<Workspace {self._name}: {', '.join(self.buffers)}>"

    def _of_this_stream(self) -> list[Tensor]:
        """The eager buffers that the current stream has, if it has any yet."""
        index = self._graphs.host.current_device()
        return list(self._eager.get(self._eager_key(index), {}).values())

    def _eager_key(self, index: int) -> Hashable:
        # Another thread's launch on the same stream may come between two of this one's.
        return index, self._graphs.stream(index), _thread.seat.number

    def _open(self) -> None:
        self._is_open = True

    def _close(self) -> None:
        """Frees the eager buffers. What a live graph holds stays in `_held`."""
        with _lock:
            self._is_open, freed, self._eager = False, self._eager, {}
        freed.clear()
        _release()

    @cached_property
    def _graphs(self) -> Graphs:
        return self._accelerator.graphs()

    def _index(self, device: torch.device | str | int | None, current: int) -> int:
        if device is None or isinstance(device, int):
            return current if device is None else device
        device = torch.device(device)
        if device.type != self._graphs.name:
            raise WorkspaceError(
                f"workspace `{self._name}` is on {self._graphs.name}, not {device}"
            )
        return current if device.index is None else device.index

    def _wait_for_room(self, policy: CapturePolicy, device: torch.device) -> Buffers:
        """Takes buffers for a captured launch. It waits without the lock, so others can go on."""
        graphs, index = self._graphs, device.index
        key: Hashable = (self._name, device)
        if policy.policy == "per-graph":
            # One stream's launches run in order, so they can share scratch, and follow one fill.
            key = (self._identity, index, graphs.capture(index), graphs.stream(index))
        if key not in _held:
            _release()
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            try:
                with _lock:
                    return self._captured(policy, device, key)
            except _Full as full:
                if time.monotonic() > deadline:
                    raise WorkspaceError(*full.args) from None
            time.sleep(0.001)
            _release()

    def _captured(self, policy: CapturePolicy, device: torch.device, key: Hashable) -> Buffers:
        is_kept, everything = policy.policy == "keep-alive", self.buffers
        if key not in _held:
            destroyed = bool if is_kept else self._graphs.watch(device.index)
            _held[key] = _GraphMemory(self._name, device, destroyed)
        held = _held[key]
        if is_kept:
            return self._grow(held, policy, everything)[0]
        initialised = {name: b for name, b in everything.items() if b.initial is not None}
        if held.scratch is None:
            scratch = {name: b for name, b in everything.items() if b.initial is None}
            (held.scratch,) = self._grow(held, policy, scratch)
        if not held.ready:
            launches = max(1, _SLAB_BYTES // max(_total(initialised), 256))
            held.ready = self._grow(held, policy, initialised, launches)
        return held.scratch | held.ready.pop()

    def _grow(
        self,
        held: _GraphMemory,
        policy: CapturePolicy,
        buffers: Mapping[str, Buffer],
        most: int = 1,
    ) -> list[Buffers]:
        """Allocates buffers for at least one more launch, and up to `most`."""
        if not buffers:
            return [{}]
        each, place = _total(buffers), (self._name, held.device)
        used = sum(h.nbytes for h in _held.values() if (h.name, h.device) == place)
        if not (launches := min(most, max(policy.max_bytes - used, 0) // each)):
            raise _Full(
                f"workspace `{self._name}` has run out: graphs hold {used:,} of its "
                f"{policy.max_bytes:,} bytes on {held.device}, and this launch needs "
                f"{each:,} more. Raise capture.max-bytes, or "
                + ("drop a graph" if policy.policy == "per-graph" else "use `per-graph`")
            )
        held.tensors.append(self._graphs.allocate(launches * each, held.device))
        held.nbytes += launches * each
        return _divide(held.tensors[-1], buffers, launches)


def _total(buffers: Mapping[str, Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers.values())


def _divide(memory: Tensor, buffers: Mapping[str, Buffer], launches: int = 1) -> list[Buffers]:
    """Divides bytes among launches, with one fill for each buffer that has an initial value."""
    result: list[Buffers] = [{} for _ in range(launches)]
    parts = memory.split([launches * buffer.nbytes for buffer in buffers.values()])
    for (name, buffer), part in zip(buffers.items(), parts, strict=True):
        typed = part.view(getattr(torch, buffer.dtype))
        if buffer.initial is not None:
            typed.fill_(buffer.initial)
        for one, row in zip(result, typed.view(launches, -1)[:, : buffer.size], strict=True):
            one[name] = row
    return result
