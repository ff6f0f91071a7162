"""A model of streams, and of graph capture and replay, under `torch.cuda`'s names.

Work that is captured does not run until a replay, which uses the same memory. As on a GPU, a graph
keeps ordinary tensors alive, and knows a workspace's memory only by its address.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.torch_runtime import tree_leaves, tree_map
from flagreg.device.graphs import Graphs
from flagreg.dispatch.operands import finder
from flagreg.dispatch.synchronising import reads_values
from flagreg.sim.faults import DeviceFault
from flagreg.sim.generators import run_and_advance

_PRIVATE_USE = int(vars(torch.autograd)["DeviceType"].PrivateUse1)
_numbers = itertools.count()
_thread = threading.local()
_unowned: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


class Stream(torch.Stream):
    """A stream with no queue, since every op has finished by the time it returns."""

    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        place = {"device_index": index or 0, "device_type": _PRIVATE_USE}
        return super().__new__(cls, stream_id=next(_numbers), **place)

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.number, self._outer = self.stream_id, list[Stream]()
        self.gcu_stream = self.number  # the handle, under the name that both GCU hosts give it

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())

    def wait_stream(self, other: torch.Stream) -> None:
        """Does nothing, since no work is ever pending."""

    def wait_event(self, event: Any) -> None:
        """Does nothing, since no work is ever pending."""

    def record_event(self, event: Any = None) -> Any:
        event = event or getattr(torch, self.device.type).Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return self is current_stream() and recording() is not None

    def synchronize(self) -> None:
        refuse_under_capture("synchronising")


DEFAULT_STREAM = Stream()


class _Address:
    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._empty = partial(torch.empty, 0, dtype=tensor.dtype, device=tensor.device)
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self) -> Tensor:
        if (storage := self._storage()) is None:
            raise DeviceFault("a graph is being replayed on memory that has been freed")
        return self._empty().set_(storage, *self._view)


def _weaken(value: Any) -> Any:
    """Keeps a tensor's present shape, since the program may resize it before the replay."""
    if not isinstance(value, Tensor):
        return value
    return _Address(value) if value.untyped_storage().data_ptr() in _unowned else value.detach()


def _resolve(value: Any) -> Any:
    return value.tensor() if isinstance(value, _Address) else value


class Recording:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.nodes: list[tuple[Callable[..., object], Args, Kwargs]] = []
        self.broken_by: str | None = None

    def record(self, work: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self.nodes.append((work, tree_map(_weaken, args), tree_map(_weaken, kwargs)))

    def record_op(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Records an op that runs on the CPU, and returns tensors that a replay will fill."""
        if reads_values(op, args, kwargs):
            refuse_under_capture(f"reading a value, as {op.key} does,")
        with _set("recording", None):
            result = _unfilled_result(op, args, kwargs)
        written = finder(op.written)(args, kwargs)
        outputs = [None if any(t is w for w in written) else t.data for t in _tensors(result)]
        if not (outputs or written):
            refuse_under_capture("reading a value")

        def again(*args: Any, **kwargs: Any) -> None:
            values = _tensors(run_and_advance(op, args, kwargs))
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    output.copy_(value)

        self.record(again, *args, **kwargs)
        return result


def _unfilled_result(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """What an op returns, from a run on copies of its operands.

    Those may not have been computed yet. If the op refuses their values, it gets zeros, then none.
    """
    operands, written = finder(op.arguments)(args, kwargs), finder(op.written)(args, kwargs)
    place = kwargs.get("device") or next((t.device for t in operands if not t.is_cpu), None)
    on_cpu = kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {})

    def attempt(fill: Callable[[Tensor], Tensor]) -> Any:
        copies = {id(t): t if t.is_cpu else fill(t.cpu()) for t in operands}
        given = tree_map(lambda value: copies.get(id(value), value), (args, on_cpu))
        result = op.dispatch(*given[0], **given[1])
        for tensor in written:
            if tensor.shape != (shape := copies[id(tensor)].shape):
                tensor.resize_(shape)
        originals = {id(copies[id(tensor)]): tensor for tensor in written}

        def back(value: Any) -> Any:
            if id(value) in originals or not isinstance(value, Tensor):
                return originals.get(id(value), value)
            return torch.empty_like(value, device=place)

        return tree_map(back, result)

    for fill in (Tensor.detach, torch.zeros_like):
        with suppress(RuntimeError, IndexError):
            return attempt(fill)
    return attempt(partial(torch.empty_like, device="meta"))


def _tensors(result: Any) -> list[Tensor]:
    return [value for value in tree_leaves(result) if isinstance(value, Tensor)]


class Graph:
    def __init__(self) -> None:
        self.recording: Recording | None = None

    def capture_begin(self, pool: Any = None, **mode: str) -> None:
        refuse_under_capture("starting a capture")
        _thread.recording = Recording()

    def capture_end(self) -> None:
        captured, _thread.recording = _thread.recording, None
        if captured.broken_by:
            cause = captured.broken_by
            raise DeviceFault(f"the capture failed, because of an earlier error: {cause}")
        self.recording = captured

    def replay(self) -> None:
        if self.recording is None:
            raise RuntimeError("this graph has not been captured")
        with torch.inference_mode():
            for work, args, kwargs in self.recording.nodes:
                work(*tree_map(_resolve, args), **tree_map(_resolve, kwargs))

    def reset(self) -> None:
        self.recording = None

    def pool(self) -> None:
        """Returns None, since pools are not modelled."""


@contextmanager
def _set(name: str, value: object) -> Iterator[None]:
    before = getattr(_thread, name, None)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


on_stream = partial(_set, "stream")


@contextmanager
def capturing(
    graph: Graph, pool: Any = None, stream: Stream | None = None, **mode: str
) -> Iterator[None]:
    refuse_under_capture("starting a capture")
    torch.accelerator.synchronize()  # as `torch.cuda.graph` does
    with on_stream(stream or Stream()), _set("recording", None):
        graph.capture_begin(pool, **mode)
        yield
        graph.capture_end()


def set_stream(stream: Stream | None) -> None:
    _thread.stream = stream


def current_stream() -> Stream:
    return getattr(_thread, "stream", None) or DEFAULT_STREAM


def recording() -> Recording | None:
    return getattr(_thread, "recording", None)


def refuse_under_capture(what: str) -> None:
    """Fails under capture. As on a GPU, the capture is then lost even if the error is caught."""
    if captured := recording():
        captured.broken_by = f"{what} is not permitted while a graph is being captured"
        raise DeviceFault(captured.broken_by)


class ModelledGraphs(Graphs):
    def stream(self, index: int) -> Hashable:
        return current_stream().number

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        memory = super().allocate(nbytes, device)
        _unowned[memory.data_ptr()] = memory.untyped_storage()
        return memory

    def capture(self, index: int) -> Hashable:
        return _thread.recording.number  # type: ignore[no-any-return]

    def watch(self, index: int) -> Callable[[], bool]:
        watched = weakref.ref(_thread.recording)
        return lambda: watched() is None
