"""Makes the one device of a process from a runtime library. PyTorch cannot remove it again."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import device as extension
from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.device import warm_folder
from flagreg.dispatch.accounting import Calls
from flagreg.dispatch.operands import is_dense
from flagreg.errors import ActivationError
from flagreg.runtime import fallback
from flagreg.runtime.copies import Copier
from flagreg.runtime.host import Host
from flagreg.runtime.library import Symbols
from flagreg.text import one_line


class Backend:
    """The kernels that go through the CPU. They count their own calls, where no router does."""

    def __init__(self, name: str, symbols: Symbols) -> None:
        self.name, self.symbols, self.native = name, symbols, _build()
        self.calls: Calls | None = None
        """Those of the activation that is in effect."""
        extension.start(self.native, symbols)
        self.host = Host(name, self.native)
        extension.name_device(name, self.host)
        copier = Copier(self.host, self.native, partial(self._counting, ops.op("copy_.default")))
        stand_ins = fallback.convolutions(self._run_on_cpu) | fallback.recurrent_cells()
        stand_ins |= {"_copy_from.default": copier.copy_from, "zero_.default": self._zero}
        own = {"_local_scalar_dense.default": copier.item}
        extension.register_kernels(own, stand_ins, self._fall_back)

    def _counting(self, op: Op, call: Any, *, on_host: bool = True) -> AbstractContextManager[None]:
        return self.calls.standing_in(op, call, on_host=on_host) if self.calls else nullcontext()

    def _run_on_cpu(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        with self._counting(op, (args, kwargs)):
            return fallback.run(self.host, op, args, kwargs)

    def _fall_back(self, overload: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run_on_cpu(ops.op_of(overload), args, kwargs)

    def _zero(self, tensor: Tensor) -> Tensor:
        op, size = ops.op("zero_.default"), tensor.numel() * tensor.itemsize
        fits = tensor.storage_offset() * tensor.itemsize + size <= tensor.untyped_storage().nbytes()
        if not (self.symbols["Memset"][1] and size and is_dense(tensor) and fits):
            return tensor.fill_(0)
        with self._counting(op, tensor, on_host=False):
            self.native.zero(tensor.data_ptr(), size, tensor.device.index)
        return tensor


_backend: Backend | None = None


def start(name: str, symbols: Symbols) -> Backend:
    global _backend
    if _backend is None:
        if (taken := torch_runtime.private_use_name()) != "privateuseone":
            raise ActivationError(
                f"device.runtime needs PrivateUse1, which belongs to `{taken}` here"
            )
        if hasattr(torch, name) or hasattr(Tensor, name) or hasattr(torch.nn.Module, name):
            raise ActivationError(f"PyTorch uses the name `{name}` already; choose another")
        _backend = Backend(name, symbols)
    if (_backend.name, _backend.symbols) != (name, symbols):
        raise ActivationError(
            f"this process has the device `{_backend.name}` from another runtime, and can have one"
        )
    return _backend


def _build() -> Any:
    try:
        return extension.extension(warm_folder.path()).load("flagreg_device")
    except OSError as error:
        raise ActivationError(
            f"the device cannot be built for torch {torch.__version__}: {one_line(str(error), 300)}"
            ". It needs a C++20 compiler ($CXX) and Python's headers. `flagreg build` tries again"
        ) from None
