"""torch's modes, autograd state, allocators and pytrees."""

import ctypes
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from flagreg.compat.changes import Changes

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
"""The dispatch key at which a call enters the transforms of `torch.func`."""

if TYPE_CHECKING or hasattr(torch, "AcceleratorError"):
    AcceleratorError = torch.AcceleratorError
else:

    class AcceleratorError(RuntimeError):
        """A device's fault. Before 2.8 torch raises a plain RuntimeError, which its text marks."""


EXACT_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
"""The tag that keeps `torch.compile` from changing the layout of a custom op's operands."""

shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
negative_view = torch._neg_view
modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""Counts the dispatch modes on this thread's stack."""


def extension_path() -> str:
    """The shared object through which every library that torch links can be reached."""
    return str(torch._C.__file__)


def private_use_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def may_have_gpu() -> bool:
    """Whether CUDA could start, found without starting it, which would break a later fork."""
    # Unless the optional amdsmi package works, ROCm counts its devices by initialising HIP.
    return bool(torch.version.hip or torch.cuda.device_count())


def after_cuda_starts(callback: Callable[[], object]) -> None:
    """Calls back now if CUDA is initialised, or else as part of its initialisation."""
    torch.cuda._lazy_call(callback)


def let_checkpoints_save_generators(host: Any, changes: Changes) -> None:
    """Gives a device's module what `torch.utils.checkpoint` needs to draw the same numbers again.

    Unless the module has a true `_initialized`, a recomputed dropout silently has another mask.
    """
    if hasattr(host, "_initialized"):
        return

    def generator(device: Any) -> Any:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return host.default_generators[host.current_device() if index is None else index]

    def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
        generator(device).set_state(state)

    if not hasattr(host, "get_rng_state"):
        if not hasattr(host, "default_generators"):
            return  # it has no generator, so its random ops use the CPU's, which is always saved
        changes.set(host, "get_rng_state", lambda device=None: generator(device).get_state())
        changes.set(host, "set_rng_state", set_rng_state)
    changes.set(host, "_initialized", True)


@cache
def _keyset(*names: str) -> Any:
    first, *others = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, n)) for n in names)
    for other in others:
        first |= other
    return first


_ABOVE_MODES = _keyset(
    *("ADInplaceOrView", "AutogradFunctionality", "AutogradOther"),
    *(name for name in vars(torch._C.DispatchKey) if name.startswith("Autocast")),
)


@cache
def plain_call_test(backend: str, key: str) -> Callable[[Any], bool]:
    """Returns a test of a call's key set: that no mode, transform or subclass lies below `key`."""
    usual = (key, backend, f"Autograd{backend}", "CPU", "ADInplaceOrView", "BackendSelect")
    unusual = ~_keyset(*usual).raw_repr()
    return lambda keyset: not keyset.raw_repr() & unusual


def precedes_autograd(backend: str, key: str) -> bool:
    """Whether a kernel at `key` runs before, or in place of, the backend's autograd kernel."""
    return str(_keyset(key, f"Autograd{backend}").highestPriorityTypeId().name) == key


def is_below_modes(key: str) -> bool:
    """Whether every dispatch mode has seen a call by the time that it reaches a key."""
    first = _keyset("Python") | torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))
    return bool(first.highestPriorityTypeId() == torch._C.DispatchKey.Python)


def needs_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_watched(backend: str, keyset: Any, tensors: Iterable[torch.Tensor]) -> bool:
    """Whether autograd, a mode, a transform or a subclass has to see the ops that a call makes."""
    return not plain_call_test(backend, backend)(keyset) or needs_gradient(tensors)


def knows_only_aten(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a call is under a transform or on a subclass, which would refuse a custom op.

    The subclasses that `torch.compile` traces with take any op that has a fake kernel.
    """
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    others = [t for t in tensors if type(t) not in (torch.Tensor, FakeTensor, FunctionalTensor)]
    return any(torch._C._dispatch_keys(t).has(torch._C.DispatchKey.Python) for t in others)


def running_backward() -> str | None:
    """The name of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def after_autograd(keyset: Any) -> Any:
    return keyset & torch._C._after_autograd_keyset


def below_autograd() -> AbstractContextManager[object]:
    return torch._C._AutoDispatchBelowAutograd()


def below_modes() -> AbstractContextManager[object]:
    """Makes this thread's calls skip autocast and autograd, as those that a mode makes do."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_MODES)


def dispatch_key(device: torch.device) -> str:
    return str(torch._C._dispatch_key_for_device(device.type))


def without_key(name: str) -> AbstractContextManager[object]:
    """Makes this thread's calls skip a dispatch key."""
    return torch._C._ExcludeDispatchKeyGuard(_keyset(name))


def device_getter(host: Any) -> Callable[[], int]:
    """The quickest form of `host.current_device`, for use once the device has started."""
    return torch._C._cuda_getDevice if host is torch.cuda else host.current_device


def capture_test(host: Any) -> Callable[[], bool]:
    """The quickest form of `host.is_current_stream_capturing`."""
    stock: Callable[[], bool] = host.is_current_stream_capturing
    return (
        getattr(torch._C, "_cuda_isCurrentStreamCapturing", stock) if host is torch.cuda else stock
    )


def device_sleep(host: Any) -> Callable[[int], None] | None:
    """The function that keeps the current stream busy for some cycles, if the device has one."""
    return getattr(host, "_sleep", None)


def keep_identity(generator: torch.Generator) -> None:
    """Makes the dispatcher hand Python kernels this very object, and so keep its class.

    A generator in C++ points to its Python object only if C++ made that, as it does for a clone.
    """
    clone: Any = torch.default_generator.clone_state()
    words = ctypes.c_size_t * 32
    slot = list(words.from_address(clone._cdata)).index(id(clone))
    words.from_address(generator._cdata)[slot] = id(generator)  # type: ignore[attr-defined]


def modes_are_off() -> bool:
    """Whether a mode would see nothing here, as inside `torch.tensor`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def outside_modes() -> AbstractContextManager[object]:
    return _disable_current_modes() if modes() else nullcontext()


def is_generated(frame: FrameType) -> bool:
    """Whether Inductor or `torch.fx` wrote a frame's code."""
    by_inductor = str(frame.f_globals.get("__name__")).startswith("torch._inductor.")
    return by_inductor or frame.f_code.co_filename.startswith("<eval_with_key>")


def untraced(kernel: _Function) -> _Function:
    """Keeps Dynamo out of a kernel and all that it calls, at no cost to a call.

    An op that runs between two graphs of a compiled function would have its kernel compiled too.
    """
    inner: Any = kernel
    while isinstance(inner, partial):
        inner = inner.func
    if code := getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return kernel


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import Dynamo, which takes seconds."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def module_infos() -> list[Any]:
    from torch.testing._internal.common_modules import module_db

    return list(module_db)


def optimizer_infos() -> list[Any]:
    from torch.testing._internal.common_optimizers import optim_db

    return list(optim_db)


def with_tensors(module: torch.nn.Module, change: Callable[[torch.Tensor], Any]) -> torch.nn.Module:
    """Replaces a module's parameters and buffers, as `Module.to` does."""
    module._apply(change)
    return module


def op_infos() -> list[Any]:
    """The entries of PyTorch's OpInfo database. Raises `ImportError`."""
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def foreach_op_infos() -> list[Any]:
    """The entries for `_foreach` ops, which the database keeps apart."""
    from torch.testing._internal import common_methods_invocations as database

    lists = (v for name, v in vars(database).items() if re.fullmatch(r"foreach_\w+_op_db", name))
    return [entry for entries in lists for entry in entries]
