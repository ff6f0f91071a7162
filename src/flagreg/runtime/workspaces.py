"""Workspaces: device memory for a kernel's counters and scratch, which survives graph capture."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType

import torch
from torch import Tensor

from flagreg.errors import WorkspaceError
from flagreg.manifest import kernels as declared
from flagreg.manifest.kernels import Buffer, CapturePolicy
from flagreg.runtime.graphs import Graphs
from flagreg.runtime.stack import Stack

Buffers = dict[str, Tensor]

_SLAB_BYTES = 2**15
"""A graph initialises this much at a time, so that one recorded fill serves many launches."""
_RELEASE_SECONDS = 0.2
"""How long a full workspace waits for the runtime to report graphs that were just destroyed."""


@dataclass
class _Holding:
    """Memory that one stream of one graph refers to, or that is kept for good."""

    name: str
    device: torch.device
    destroyed: Callable[[], bool]
    memory: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    scratch: Buffers | None = None
    ready: list[Buffers] = field(default_factory=list)
    """Initialised buffers that no launch has had yet."""


# Graphs outlive activations, so this belongs to the process.
_held: dict[Hashable, _Holding] = {}
_lock = threading.RLock()


def _release() -> None:
    for key in [key for key, holding in _held.items() if holding.destroyed()]:
        del _held[key]


class Workspace:
    """One [workspace.NAME] of the active manifest. `flagreg.workspace` returns it."""

    def __init__(self, name: str, spec: declared.Workspace, stack: Stack) -> None:
        self._name, self._spec, self._stack = name, spec, stack
        self._eager: dict[tuple[int, Hashable], Buffers] = {}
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
            with _lock:
                return self._captured(policy, torch.device(graphs.name, index))
        if capturing or self._spec.scope == "launch":
            place = torch.device(graphs.name, index)
            memory = torch.empty(_total(self.buffers), dtype=torch.uint8, device=place)
            return _carve(memory, self.buffers)[0]
        key = (index, graphs.stream(index))
        if (buffers := self._eager.get(key)) is None:
            with _lock, torch.inference_mode(False):
                if (buffers := self._eager.get(key)) is None:
                    memory = graphs.allocate(_total(self.buffers), torch.device(graphs.name, index))
                    buffers = self._eager[key] = _carve(memory, self.buffers)[0]
        return dict(buffers)

    def nbytes(self) -> dict[str, int]:
        """The bytes held on all devices: `eager` for streams, and `captured` for graphs."""
        with _lock:
            _release()
            captured = sum(h.nbytes for h in _held.values() if h.name == self._name)
            return {"eager": len(self._eager) * _total(self.buffers), "captured": captured}

    def __repr__(self) -> str:
        return f"<Workspace {self._name}: {', '.join(self.buffers)}>"

    def _open(self) -> None:
        self._is_open = True

    def _close(self) -> None:
        """What a live graph holds stays in `_held`."""
        with _lock:
            self._is_open = False
            self._eager.clear()
            _release()

    @cached_property
    def _graphs(self) -> Graphs:
        return self._stack.graphs()

    def _index(self, device: torch.device | str | int | None, current: int) -> int:
        if device is None or isinstance(device, int):
            return current if device is None else device
        device = torch.device(device)
        if device.type != self._graphs.name:
            raise WorkspaceError(
                f"workspace `{self._name}` is on {self._graphs.name}, not {device}"
            )
        return current if device.index is None else device.index

    def _captured(self, policy: CapturePolicy, device: torch.device) -> Buffers:
        graphs, index, everything = self._graphs, device.index, self.buffers
        if policy.policy == "keep-alive":
            holding = _held.setdefault((self._name, device), _Holding(self._name, device, bool))
            return self._grow(holding, policy, everything)[0]

        # One stream's launches run in order, so they can share scratch, and follow one fill.
        key = (self._identity, index, graphs.capture(index), graphs.stream(index))
        if key not in _held:
            _release()
            _held[key] = _Holding(self._name, device, graphs.watch(index))
        holding = _held[key]
        initialised = {name: b for name, b in everything.items() if b.initial is not None}
        if holding.scratch is None:
            scratch = {name: b for name, b in everything.items() if b.initial is None}
            (holding.scratch,) = self._grow(holding, policy, scratch)
        if not holding.ready:
            launches = max(1, _SLAB_BYTES // max(_total(initialised), 256))
            holding.ready = self._grow(holding, policy, initialised, launches)
        return holding.scratch | holding.ready.pop()

    def _grow(
        self, holding: _Holding, policy: CapturePolicy, buffers: Mapping[str, Buffer], most: int = 1
    ) -> list[Buffers]:
        """Buffers for at least one more launch, and up to `most`."""
        if not buffers:
            return [{}]
        each, place = _total(buffers), (self._name, holding.device)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            used = sum(h.nbytes for h in _held.values() if (h.name, h.device) == place)
            if launches := min(most, max(policy.max_bytes - used, 0) // each):
                break
            if time.monotonic() > deadline:
                raise WorkspaceError(
                    f"workspace `{self._name}` has run out: graphs hold {used:,} of its "
                    f"{policy.max_bytes:,} bytes on {holding.device}, and this launch needs "
                    f"{each:,} more. Raise capture.max-bytes, or "
                    + ("drop a graph" if policy.policy == "per-graph" else "use `per-graph`")
                )
            time.sleep(0.001)
            _release()
        holding.memory.append(self._graphs.allocate(launches * each, holding.device))
        holding.nbytes += launches * each
        return _carve(holding.memory[-1], buffers, launches)


def _total(buffers: Mapping[str, Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers.values())


def _carve(memory: Tensor, buffers: Mapping[str, Buffer], launches: int = 1) -> list[Buffers]:
    """Divide bytes among launches, with one fill for each buffer that has an initial value."""
    result: list[Buffers] = [{} for _ in range(launches)]
    parts = memory.split([launches * buffer.nbytes for buffer in buffers.values()])
    for (name, buffer), part in zip(buffers.items(), parts, strict=True):
        typed = part.view(getattr(torch, buffer.dtype))
        if buffer.initial is not None:
            typed.fill_(buffer.initial)
        for one, row in zip(result, typed.view(launches, -1)[:, : buffer.size], strict=True):
            one[name] = row
    return result
