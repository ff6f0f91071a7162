"""Keys for counter-based random kernels, drawn from PyTorch's generators into the device's memory.

A graph would capture a key that came as an argument. So under capture a key is made on the device,
from a *base* that is drawn afresh before each replay, as PyTorch does for its own kernels.
"""

import itertools
import struct
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Generator, Tensor

from flagreg.compat import keys_kernel, torch_runtime
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator

OP = "flagreg::random_key"
"""Draws from the default generator. It is an op so that a replayed call draws again."""

_PHILOX = struct.Struct("QQ")
_ODD = 0x9E3779B97F4A7C15
_MOST_GENERATORS = 32
_METHODS = "capture_begin", "capture_end", "replay"

_bases: dict[torch.device, Tensor] = {}
"""A row for each of a graph's generators. Graphs keep the address, so they are the process's."""
_capturing: dict[torch.device, list[Generator | None]] = {}
"""The generators that the capture on a device has drawn from."""
_serials = itertools.count(1)


def _words(number: int) -> tuple[int, ...]:
    return struct.unpack("ii", struct.pack("Q", number % 2**64))


def _draw(device: torch.device, generator: Generator | None) -> tuple[int, ...]:
    """Draws two words, and advances the generator, whether it is Philox or a Mersenne Twister."""
    host = getattr(torch, device.type)
    state = generator.get_state() if generator else host.get_rng_state(device)
    if len(state) == _PHILOX.size:
        seed, offset = _PHILOX.unpack(bytes(state.tolist()))
        number = seed * _ODD + offset
        state = torch.frombuffer(bytearray(_PHILOX.pack(seed, offset + 4)), dtype=torch.uint8)
    elif len(state) == len((source := torch.default_generator.clone_state()).get_state()):
        source.set_state(state)
        number = int(torch.randint(2**63 - 1, (), generator=source, device="cpu"))
        state = source.get_state()
    else:
        raise NotImplementedError("the device's generator is of an unknown kind")
    if generator:
        generator.set_state(state)
    else:
        host.set_rng_state(state, device)
    return _words(number)


def _write(key: Tensor, base: Tensor | None, words: tuple[int, ...]) -> Tensor:
    keys_kernel.write_key[(1,)](key, base, *words, num_warps=1)
    return key


def _base(device: torch.device, generator: Generator | None) -> Tensor:
    if (used := _capturing.get(device)) is None or len(used) == _MOST_GENERATORS:
        raise NotImplementedError("each replay of this graph would draw the same numbers")
    if generator not in used:
        used.append(generator)
    return _bases[device][used.index(generator)]


def key(like: Tensor, generator: Generator | None = None) -> Tensor:
    device = like.device
    found = torch.empty(2, dtype=torch.int32, device=device)
    if getattr(getattr(torch, device.type), "is_current_stream_capturing", bool)():
        return _write(found, _base(device, generator), _words(next(_serials) * _ODD))
    with torch_runtime.outside_modes():
        words = _draw(device, generator)
    return _write(found, None, words)


torch.library.define(OP, "(Tensor like) -> Tensor")
torch.library.impl(OP, "CompositeExplicitAutograd", key)
torch.library.impl(OP, "Meta", lambda like: like.new_empty(2, dtype=torch.int32))


def follow_graphs(accelerator: Accelerator, changes: Changes) -> None:
    """Makes the device's graphs draw their bases before each replay."""
    host = accelerator.host

    def here() -> torch.device:
        return torch.device(accelerator.device.name, host.current_device())

    def begin(graph: Any, call: Callable[[], object]) -> None:
        # Memory from within the capture could be some earlier tensor's at each replay.
        if (device := here()) not in _bases:
            with torch.inference_mode(False), torch_runtime.outside_modes():
                _bases[device] = torch.empty(_MOST_GENERATORS, 4, dtype=torch.int32, device=device)
        call()
        graph.flagreg_draws = device, (used := list[Generator | None]())
        _capturing[device] = used

    def end(graph: Any, call: Callable[[], object]) -> None:
        _capturing.pop(here(), None)
        call()
        seed(graph)  # for the replays that come after this activation, or from C++

    def replay(graph: Any, call: Callable[[], object]) -> None:
        seed(graph)
        call()

    def seed(graph: Any) -> None:
        device, used = getattr(graph, "flagreg_draws", (here(), ()))
        for row, generator in enumerate(used):
            with accelerator.on(device.index), torch_runtime.outside_modes():
                _write(_bases[device][row], None, _draw(device, generator))

    def around(hook: Callable[..., None], method: Callable[..., object]) -> Callable[..., None]:
        return wraps(method)(lambda g, *args, **kwargs: hook(g, lambda: method(g, *args, **kwargs)))

    for kind in {each for each in vars(host).values() if isinstance(each, type)}:
        if all(hasattr(kind, name) for name in _METHODS):
            for name, hook in zip(_METHODS, (begin, end, replay), strict=True):
                changes.set(kind, name, around(hook, getattr(kind, name)), "wrapped")
