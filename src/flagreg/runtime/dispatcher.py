"""The adapter for PyTorch's dispatcher. Its private APIs stay in this file."""

import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flagreg.ops import names
from flagreg.ops.signature import Argument, Signature, parse

__all__ = ["TorchDispatchMode"]

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Kernel = Callable[..., Any]
Previous = Callable[[Any, Args, Kwargs], Any]
"""Calls a kernel that has been displaced, given the dispatch key set and the arguments."""

_Key = torch._C.DispatchKey


@dataclass(frozen=True)
class Op:
    """One overload."""

    key: str
    overload: Any

    @cached_property
    def signature(self) -> Signature:
        return parse(str(self.overload._schema))

    @cached_property
    def mutates(self) -> bool:
        """Whether a call may write to an operand. Batch norm's schema hides that it does."""
        return bool(torch._C._SchemaInfo(self.overload._schema).is_mutable())

    @cached_property
    def written(self) -> Signature:
        info = torch._C._SchemaInfo(self.overload._schema)
        return tuple(a for a in self.signature if a.is_tensor and info.is_mutable(a.name))

    @property
    def is_view(self) -> bool:
        """Whether the result may share an operand's memory, with nothing computed."""
        return self.overload.is_view or torch.Tag.inplace_view in self.overload.tags

    @property
    def takes_numbers(self) -> bool:
        """Whether Python's operators may hand this op a number in place of a tensor."""
        return torch._C._should_allow_numbers_as_tensors(self.key.partition(".")[0])

    def is_required(self, argument: Argument) -> bool:
        return not self.overload._schema.arguments[
            self.signature.index(argument)
        ].has_default_value()

    def getter(self, argument: Argument) -> Callable[[Args, Kwargs], Any]:
        """Reads an argument from a call. The dispatcher leaves out those at their default."""
        name, position = argument.name, argument.position
        default = self.overload._schema.arguments[self.signature.index(argument)].default_value
        if position is None:
            return lambda args, kwargs: kwargs.get(name, default)
        return lambda args, kwargs: args[position] if position < len(args) else default

    def has_kernel(self, dispatch_key: str) -> bool:
        """Whether a kernel is registered under this very key, rather than inherited."""
        return torch._C._dispatch_has_kernel_for_dispatch_key(self.overload.name(), dispatch_key)

    def owner(self, dispatch_key: str) -> str:
        """Where the kernel that serves a key was registered, and what kind it is."""
        table = torch._C._dispatch_dump_table(self.overload.name())
        line = re.search(rf"^{_spelling(dispatch_key)}: (.*)", table, re.MULTILINE)
        return line[1] if line else "no kernel"

    def decomposes_at(self, dispatch_key: str) -> bool:
        """Whether a key is served by the op's CompositeImplicitAutograd kernel."""
        composite = self.has_kernel("CompositeImplicitAutograd")
        return composite and self.owner(dispatch_key).endswith("[math kernel]")

    def previous(self, dispatch_key: str) -> Previous:
        """The kernel that serves a key now, to call once it has been displaced."""
        try:
            call = torch.library.get_kernel(self.overload, dispatch_key).call_boxed
        except RuntimeError:
            return partial(_no_kernel, self.key, dispatch_key)
        tensors = [a for a in self.signature if a.is_tensor and not (a.is_list or a.is_optional)]
        slots = [a.position for a in tensors if a.position is not None]

        def previous(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            for slot in slots:
                if type(args[slot]) in NUMBERS:
                    return with_numbers(partial(call, keyset, *args, **kwargs))
            return call(keyset, *args, **kwargs)

        return previous


def _no_kernel(key: str, dispatch_key: str, *call: Any) -> Any:
    raise NotImplementedError(f"{key} had no {dispatch_key} kernel before FlagGems to divert to")


@cache
def _spelling(dispatch_key: str) -> str:
    """A key as the dispatcher prints it."""
    return str(torch._C._dispatch_key_name(torch._C._dispatch_key_parse(dispatch_key)))


@cache
def op(key: str) -> Op:
    name, _, overload = key.partition(".")
    return Op(key, getattr(getattr(torch.ops.aten, name), overload))


@cache
def op_of(overload: Any) -> Op:
    return Op(names.to_key(overload.name()), overload)


def schemas() -> dict[str, str]:
    """Every aten overload that the dispatcher knows, with its schema from the bracket on."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.partition(".")
            schema = str(torch._C._dispatch_find_schema_or_throw(name, overload).schema())
            found[names.to_key(qualified)] = schema[schema.index("(") :]
    return dict(sorted(found.items()))


@cache
def relatives(key: str) -> tuple[Op, ...]:
    """The overloads in a key's family, itself included."""
    return tuple(map(op, _families()[names.family(key)]))


def everything() -> Iterator[Op]:
    """Every overload that `torch.ops.aten` has."""
    for keys in _families().values():
        for key in keys:
            with suppress(AttributeError):
                yield op(key)


@cache
def _families() -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        if qualified.startswith("aten::"):
            key = names.to_key(qualified)
            families.setdefault(names.family(key), []).append(key)
    return families


def extension_path() -> str:
    """The shared object through which every library that torch links can be reached."""
    return str(torch._C.__file__)


def private_use_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def after_cuda_starts(callback: Callable[[], object]) -> None:
    """Call now if CUDA is initialised, or else as part of its initialisation."""
    torch.cuda._lazy_call(callback)


def is_plain(dispatch_key: str) -> Callable[[Any], bool]:
    """Tests that nothing but autograd stands between a call and a backend: no mode, no subclass."""
    keys = (dispatch_key, f"Autograd{dispatch_key}", "CPU", "ADInplaceOrView", "BackendSelect")
    usual = 0
    for key in keys:
        usual |= torch._C.DispatchKeySet(getattr(_Key, key)).raw_repr()
    return lambda keyset: not keyset.raw_repr() & ~usual


def running_backward() -> str | None:
    """The name of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes uninitialised tensors of one layout, while that tensor's device is current."""
    layout = tuple(like.shape), like.stride()
    guards = torch._C._dynamo.guards
    if like.is_cuda and hasattr(guards, "_empty_strided_cuda"):  # it skips the dispatcher
        return partial(guards._empty_strided_cuda, *layout, like.dtype)
    return partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def device_getter(host: Any) -> Callable[[], int]:
    """The quickest form of `host.current_device`, for use once the device has started."""
    return torch._C._cuda_getDevice if host is torch.cuda else host.current_device


def modes_are_off() -> bool:
    """Whether a mode would see nothing here, as inside `torch.tensor`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python)


def outside_modes() -> AbstractContextManager[object]:
    return _disable_current_modes()


def keep_busy(host: Any) -> Callable[[int], None] | None:
    """What occupies a device's current stream for so many of its cycles, if it has that."""
    return getattr(host, "_sleep", None)


class QuietMode(TorchDispatchMode):
    """A mode whose first use does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def needs_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


# `x + 2` reaches a Python kernel with the number unwrapped, and only a handful of ops accept it
# back. Wrapping it in a tensor would change type promotion and rounding. While an op in the
# `prims` namespace runs, though, torch accepts a number for any tensor, and wraps it as `+` does.
NUMBERS = frozenset({bool, int, float, complex})
_pending = threading.local()


def _run_pending() -> None:
    _pending.result = _pending.__dict__.pop("call")()


_prims = torch.library.Library("prims", "FRAGMENT")
_prims.define("_flagreg_with_numbers() -> ()")
_prims.impl("_flagreg_with_numbers", _run_pending, "CompositeImplicitAutograd")
_enter_prims = torch.ops.prims._flagreg_with_numbers.default._op


def with_numbers(call: Callable[[], Any]) -> Any:
    """Make a boxed call in which Python numbers stand for tensors."""
    _pending.call = call
    _enter_prims()
    return _pending.__dict__.pop("result")


def call_with_numbers(overload: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dispatch a call afresh, with arguments as a Python kernel received them."""
    boxed = partial(torch._C._dispatch_call_boxed, overload._handle, *args, **kwargs)
    return with_numbers(boxed)


# The dispatcher holds no reference to a kernel while it runs, so removing a registration would
# free it under any other thread that is calling it. These copies keep it alive for long enough.
_retired: deque[list[Any]] = deque(maxlen=16)


class Registrations:
    """Kernels that stay registered until `close`."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._copies: list[Any] = []

    def add(self, op: Op, dispatch_key: str, kernel: Kernel, *, with_keyset: bool) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(
                op.overload, kernel, dispatch_key, with_keyset=with_keyset, allow_override=True
            )
        self._copies.append(torch.library.get_kernel(op.overload, dispatch_key))

    def close(self) -> None:
        _retired.append(self._copies)
        self._library._destroy()


def is_ours(owner: str) -> bool:
    """Whether `Op.owner` names a kernel from `Registrations`."""
    return owner.startswith(f"registered at {__file__}:")
