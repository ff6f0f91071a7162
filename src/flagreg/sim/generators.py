"""The simulated device's random number generators."""

from typing import Any

import torch
from torch import Tensor

from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.dispatch.cpu import run_on_cpu

_Stock = torch.Generator


class Mersenne(_Stock):
    """A CPU generator that says it is on the device, and so can drive the ops that run there."""

    def __new__(cls, name: str, index: int) -> "Mersenne":
        return super().__new__(cls)

    def __init__(self, name: str, index: int) -> None:
        self._place = name, index
        torch_runtime.keep_identity(self)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(*self._place)

    def clone_state(self) -> "Mersenne":
        clone = type(self)(*self._place)
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> Any:
        return type(self), self._place, self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class Philox(Mersenne):
    """Has a GPU generator's state, a seed and an offset. The CPU's numbers follow from those."""

    def __init__(self, name: str, index: int) -> None:
        super().__init__(name, index)
        self.manual_seed(0)

    def _move_to(self, seed: int, offset: int) -> "Philox":
        self._seed, self._offset = seed % 2**64, offset
        super().manual_seed(hash((self._seed, offset)))
        return self

    def manual_seed(self, seed: int) -> "Philox":
        return self._move_to(seed, 0)

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Philox":
        return self._move_to(self._seed, offset)

    def get_state(self) -> Tensor:
        state = torch.tensor([self._seed, self._offset], dtype=torch.uint64, device="cpu")
        return state.view(torch.uint8)

    def set_state(self, new_state: Tensor) -> "Philox":
        if new_state.dtype != torch.uint8 or new_state.shape != (16,):
            raise RuntimeError("a Philox state is 16 bytes: a seed and an offset")
        return self._move_to(*new_state.clone().view(torch.uint64).tolist())


def run_and_advance(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs an op on the CPU, and moves on the offset of a generator that it was given."""
    result = run_on_cpu(op, args, kwargs)
    for value in (*args, *kwargs.values()):
        if isinstance(value, Philox):
            value.set_offset(value.get_offset() + 4)
    return result


def adapt_torch(host: Any) -> None:
    """Makes `torch.Generator` take the device, which would otherwise need hooks in C++."""

    class Kind(type(_Stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, _Stock) and (
                cls is Generator or cls in type(instance).__mro__
            )

    class Generator(_Stock, metaclass=Kind):
        def __new__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type == host.name:
                return host.Generator(device)
            return _Stock.__new__(_Stock if cls is Generator else cls, device)  # type: ignore[call-arg]

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    vars(torch)["Generator"] = Generator
