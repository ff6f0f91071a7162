"""Runs a call on a device, and collects its results and its effects on memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flagreg.testing.calls import Call, cells, laid_out, misalignment, with_bits_of

During = Callable[[], AbstractContextManager[object]]
"""What is entered for a call alone, and not while its operands are copied."""

MARGIN = 64
"""The cells on either side of each operand, where a stray write lands and shows."""


@dataclass(frozen=True)
class Outcome:
    values: dict[str, Any]
    """The results, as `result` or `result[0]`, and the operands that the op writes."""
    devices: dict[str, str]
    aliases: dict[str, str | None]
    """The operand whose memory each result shares."""
    corrupted: dict[str, str]
    """How each operand, or the memory around it, changed when it should not have."""
    formats: dict[str, frozenset[str]] = field(default_factory=dict)
    """The memory formats in which each result is dense."""

    @staticmethod
    def of(call: Call, returned: Any) -> "Outcome":
        """The outcome of a call that has just run on its own operands. Nothing is copied."""
        results, operands = named(returned), call.operands
        tensors = {name: value for name, value in results.items() if isinstance(value, Tensor)}
        owners = {tensor.untyped_storage(): place for place, tensor in operands.items()}
        return Outcome(
            values=results | {place: t for place, t in operands.items() if call.writes(place)},
            devices={name: str(tensor.device) for name, tensor in tensors.items()},
            aliases={n: owners.get(t.untyped_storage()) for n, t in tensors.items() if t.numel()},
            corrupted={},
            formats={name: memory_formats(tensor) for name, tensor in tensors.items()},
        )

    def on_cpu(self) -> "Outcome":
        tensors = {name: v for name, v in self.values.items() if isinstance(v, Tensor)}
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return replace(self, values=self.values | copies)


def memory_formats(tensor: Tensor) -> frozenset[str]:
    formats = {"contiguous": torch.contiguous_format}
    if tensor.ndim in (4, 5):
        formats["channels-last"] = (torch.channels_last, torch.channels_last_3d)[tensor.ndim - 4]
    if tensor.layout is not torch.strided:
        return frozenset()
    return frozenset(name for name, f in formats.items() if tensor.is_contiguous(memory_format=f))


def filler(dtype: torch.dtype) -> float:
    """The value for guard cells. An integer may be read as an index, so it is a small one."""
    return 77.0 if dtype.is_floating_point else 1


def surrounding(tensor: Tensor) -> float:
    """The value for the cells around an operand. Ones get zeros, so that a stray read tells."""
    return 0 if tensor.numel() and (tensor.flatten() == 1).all() else filler(tensor.dtype)


def named(result: Any) -> dict[str, Any]:
    if isinstance(result, list | tuple):
        return {f"result[{index}]": item for index, item in enumerate(result)}
    return {"result": result}


def _memory(tensor: Tensor, *, is_written: bool) -> Tensor:
    own = cells(tensor)
    # Some kernels fill an expanded output as if it were dense, as PyTorch's softmax does.
    spare = max(tensor.numel() - len(own), 0) if is_written else 0
    after = torch.full((MARGIN + spare,), surrounding(tensor), dtype=tensor.dtype)
    return torch.cat([after[:MARGIN], after[: misalignment(tensor)], own, after])


def _view(memory: Tensor, like: Tensor) -> Tensor:
    return with_bits_of(laid_out(memory, like, MARGIN), like)


def _packed(tensor: Tensor) -> Tensor:
    """Flattens a tensor to a stride of 1, which `contiguous` does not ensure for one element."""
    flat = tensor.resolve_conj().resolve_neg().flatten()
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = _packed(a), _packed(b)
    if a.dtype is torch.bool:  # any byte but 0 is true, and a copy may change which
        return torch.equal(a.view(torch.uint8) != 0, b.view(torch.uint8) != 0)
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


class Placed:
    """A call whose operands are on a device, each between guard cells."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._original, self._device = call, device
        self._before = {
            at: _memory(tensor, is_written=call.writes(at)) for at, tensor in call.operands.items()
        }
        # Where workers share a GPU, each wait for it lasts until the others have had their turns.
        self._memory = {
            at: memory.to("cpu" if at in call.on_cpu else device, non_blocking=True, copy=True)
            for at, memory in self._before.items()
        }
        self.call = call.placed_in(self._memory, MARGIN).bound_for(device)

    def restore(self, *, scrambled: bool = False) -> None:
        """Gives the operands their values again, or with `scrambled` gives the data others."""
        for place in self._memory.keys() - self._original.on_cpu:
            values = self._before[place]
            is_changed = scrambled and place in self._original.data
            self._memory[place].copy_(values.roll(1) if is_changed else values)

    def outcome(self, returned: Any) -> Outcome:
        in_place = Outcome.of(self.call, returned)
        outcome = replace(in_place.on_cpu(), corrupted=dict(self.corrupted()))
        # The allocator may give these blocks to the next run, where they would pass for results.
        for name, owner in outcome.aliases.items():
            if owner is None and (tensor := in_place.values[name]).device == self._device:
                cells(tensor.detach()).fill_(filler(tensor.dtype))
        return outcome

    def corrupted(self) -> Iterator[tuple[str, str]]:
        """Each operand that changed when it should not have, or whose guard cells did, and how."""
        for place, tensor in self._original.operands.items():
            before, after = self._before[place].clone(), self._memory[place].cpu()
            is_resized = self.call.operands[place].shape != tensor.shape
            if self.call.writes(place):
                if is_resized:
                    continue  # it may have grown into its margin
                _view(before, tensor).copy_(_view(after, tensor))
            elif is_resized:
                yield place, f"the shape of `{place}` changed"
            if not same_bits(before, after):
                intact = same_bits(_view(before, tensor), _view(after, tensor))
                yield place, f"memory around `{place}` changed" if intact else f"`{place}` changed"


def observe(call: Call, device: torch.device, during: During = nullcontext) -> Outcome:
    """Runs a call on guarded copies of its operands."""
    placed = Placed(call, device)
    with during():
        returned = placed.call.run()
    return placed.outcome(returned)


def observe_replays(
    call: Call, device: torch.device, during: During = nullcontext
) -> list[Outcome]:
    """Captures a call on other data than its own, and replays it twice on its own."""
    host, placed = getattr(torch, device.type), Placed(call, device)
    placed.restore(scrambled=True)
    graph = host.CUDAGraph()
    # A capture that fails does not put the stream back.
    with during(), host.stream(host.current_stream()), host.graph(graph):
        returned = placed.call.run()
    outcomes = []
    for _ in range(2):
        placed.restore()
        graph.replay()
        outcomes.append(placed.outcome(returned))
    return outcomes
