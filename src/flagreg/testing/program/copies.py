"""Copies a call's operands, so that a kernel under test cannot damage the program's own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flagreg.dispatch.operands import span
from flagreg.testing.calls import Call
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.comparison.outcome import MARGIN, filler, same_bits
from flagreg.testing.comparison.tolerance import pieces
from flagreg.testing.program.observer import Undecided

_ALIGNMENT = 64
"""In elements. A copy keeps its operand's offset from a multiple of this."""


@dataclass(frozen=True)
class _Block:
    """The stretch of one storage that some operands span, and its copy between two margins."""

    places: list[str]
    original: Tensor
    memory: Tensor
    start: int

    @property
    def copy(self) -> Tensor:
        return self.memory[self.start : self.start + len(self.original)]


def _same(a: Tensor, b: Tensor) -> bool:
    return all(same_bits(*pair) for pair in pieces(a, b))


class OperandCopies:
    """Copies with the operands' strides and alignment, which overlap as the operands do."""

    def __init__(self, real: Call) -> None:
        if any(tensor.is_conj() or tensor.is_neg() for tensor in real.operands.values()):
            raise Undecided("an operand is a lazy conjugate or negation")
        groups: dict[object, list[str]] = {}
        for place, tensor in real.operands.items():
            groups.setdefault((tensor.untyped_storage(), tensor.dtype), []).append(place)
        self._real, self._blocks = real, list[_Block]()
        self._shapes = {place: tensor.shape for place, tensor in real.operands.items()}
        views: dict[int, Tensor] = {}
        for places in groups.values():
            tensors = [real.operands[place] for place in places]
            if tensors[0].is_cpu and tensors[0].ndim and not any(map(real.writes, places)):
                continue  # the source of an upload, which is out of a kernel's reach
            low = min(int(t.storage_offset()) for t in tensors)
            high = max(int(t.storage_offset()) + span(t.shape, t.stride()) for t in tensors)
            if not any(tensor.numel() for tensor in tensors):
                high = low
            start = MARGIN + low % _ALIGNMENT
            original = tensors[0].detach().as_strided((high - low,), (1,), low)
            memory = original.new_full((start + high - low + MARGIN,), filler(original.dtype))
            self._blocks.append(block := _Block(places, original, memory, start))
            block.copy.copy_(original)
            for t in tensors:
                offset = start + int(t.storage_offset()) - low
                views[id(t)] = memory.as_strided(t.shape, t.stride(), offset)
        self.call = real.mapped(lambda tensor: views.get(id(tensor), tensor))

    def corruption(self) -> Mismatch | None:
        """Finds what the kernel changed that the reference did not. It overwrites the results."""
        for block in self._blocks:
            written = [place for place in block.places if self._real.writes(place)]
            if any(self._real.operands[at].shape != self._shapes[at] for at in written):
                continue  # it was resized, and may have grown into its margin
            for place in written:
                self.call.operands[place].copy_(self._real.operands[place])
            for place in set(block.places) - set(written):
                if self.call.operands[place].shape != self._shapes[place]:
                    return Mismatch("corrupted", place, f"the shape of `{place}` changed")
            ends = block.memory[: block.start], block.memory[block.start + len(block.original) :]
            margins = torch.cat(ends)
            intact = _same(margins, torch.full_like(margins, filler(margins.dtype)))
            if not (intact and _same(block.copy, block.original)):
                return self._blame(block)
        return None

    def _blame(self, block: _Block) -> Mismatch:
        for place in block.places:
            if not _same(self.call.operands[place], self._real.operands[place]):
                return Mismatch("corrupted", place, f"`{place}` changed")
        return Mismatch("corrupted", block.places[0], f"memory around `{block.places[0]}` changed")
