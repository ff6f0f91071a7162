"""Tensors with symbolic sizes and no memory, which claim to be on a device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher

from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.symbolic.numbers import Unsupported, pinned
from flagreg.compat.torch_runtime import outside_modes

_STORAGE_BYTES = 2**44
_META = torch.device("meta")


class Standin(Tensor):
    """Ops on it must go through `Standins.call`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    twin: Tensor
    """The same tensor, on the `meta` device."""
    place: torch.device
    address: int
    """That of its storage."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_device_query(func):
            return args[0].place
        raise Unsupported(f"{func} got a stand-in outside the run's mode")

    def data_ptr(self) -> Any:
        return self.address + self.storage_offset() * self.itemsize if self.numel() else 0


def is_device_query(overload: Any) -> bool:
    return overload is torch.ops.prim.device.default


@contextmanager
def on_meta(op: Op) -> Iterator[None]:
    """For a block that runs an op on `meta` tensors.

    Many of torch's C++ kernels refuse or pin symbolic sizes, so it prefers those in Python.
    """
    try:
        with outside_modes(), enable_python_dispatcher():
            yield
    except Exception as error:
        raise Unsupported(f"{op.key} has no symbolic meta kernel: {error}") from error


def _mapped(function: Any, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    return function(value)


class Standins:
    """Makes the stand-ins of one run."""

    def __init__(self) -> None:
        self._addresses: dict[torch.UntypedStorage, int] = {}
        self._memory: dict[torch.UntypedStorage, Tensor] = {}
        self._operands: dict[int, Standin] = {}

    def of(self, real: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
        """Stands for an operand. It shares a storage with another where the real ones do."""
        if id(real) not in self._operands:
            if (storage := real.untyped_storage()) not in self._memory:
                self._memory[storage] = torch.empty(_STORAGE_BYTES, dtype=torch.uint8, device=_META)
            twin = self._memory[storage].view(real.dtype).as_strided(sizes, strides, offset)
            self._addresses[twin.untyped_storage()] = storage.data_ptr()
            self._operands[id(real)] = self._standin(twin, real.device, real.requires_grad)
        twin = self._operands[id(real)].twin
        _ = (*twin.shape, *twin.stride(), twin.storage_offset()) == (*sizes, *strides, offset)
        return self._operands[id(real)]  # if it is given twice, guards tie its two sets of sizes

    def _standin(self, twin: Tensor, device: torch.device, requires_grad: bool = False) -> Standin:
        made: Standin = Tensor._make_subclass(
            Standin, twin, requires_grad, dispatch_device=True, device_for_backend_keys=device
        )
        torch._C._set_throw_on_mutable_data_ptr(made)  # should a real kernel ever be given it
        fresh = -_STORAGE_BYTES * (len(self._addresses) + 1)
        made.address = self._addresses.setdefault(twin.untyped_storage(), fresh)
        made.twin, made.place = twin, device
        return made

    def call(self, op: Op, args: Args, kwargs: Kwargs, current: torch.device) -> Any:
        """Gives stand-ins for what an op would return. Arithmetic on the CPU is really done."""
        tensors: list[Tensor] = []

        def without_data(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors.append(value)
            return _META if isinstance(value, torch.device) else getattr(value, "twin", value)

        twins, options = _mapped(without_data, (args, (*kwargs.values(),)))
        given = {id(each.twin): each for each in tensors if isinstance(each, Standin)}
        if any(not (isinstance(t, Standin) or t.is_cpu or t.is_meta) for t in tensors):
            raise Unsupported(f"{op.key} got a tensor that the call was not given")
        devices = [each.device for each in tensors if not each.is_cpu]
        device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
        if device.type == "cpu":
            if given or devices:
                raise Unsupported(f"{op.key} reads a tensor on the host")
            args, options = _mapped(pinned, (args, (*kwargs.values(),)))
            return op.dispatch(*args, **dict(zip(kwargs, options, strict=True)))
        with on_meta(op):
            result = op.dispatch(*twins, **dict(zip(kwargs, options, strict=True)))
        if device.type == "meta":
            return result
        device = current if device == torch.device(current.type) else device

        def on_device(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if id(value) not in given or not op.mutates:
                return self._standin(value, device)
            if op.is_view:  # its layout has changed
                with outside_modes(), torch._C._DisableTorchDispatch():
                    given[id(value)].data = self._standin(value, device)
            return given[id(value)]

        return _mapped(on_device, result)
