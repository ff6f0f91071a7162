"""Chooses a backend for a call, behind a custom op that `torch.compile` does not look into."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.interfaces import Interface
from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args, op_of
from flagreg.dispatch import training, vendored
from flagreg.dispatch.vendored import LoadedKernel
from flagreg.errors import EnvelopeError
from flagreg.manifest.kernels import BUILT_IN
from flagreg.text import choose_from

_library = torch.library.Library("flagreg", "FRAGMENT")


def choose(op: str, backend: str | None, args: Args, *more: Any) -> LoadedKernel | None:
    """The kernel for a call, or None for PyTorch's own. A pinned kernel is never replaced."""
    registry = vendored.active
    kernels = registry.kernels.get(op, {})
    if backend is None:
        defaults = (kernel for kernel in kernels.values() if not kernel.spec.opt_in)
        return next((kernel for kernel in defaults if not kernel.objections(args, *more)), None)
    if backend == BUILT_IN:
        return None
    if (kernel := kernels.get(backend)) is None:
        hint = choose_from(backend, [*kernels, BUILT_IN])
        reason = f"{registry.manifest} does not declare it; {hint}"
        if registry.manifest is None:
            reason = "no manifest is active; call flagreg.activate, and see that it is `active`"
        raise EnvelopeError(f"{op}.{backend}", [reason])
    if objections := kernel.objections(args, *more):
        raise EnvelopeError(kernel.label, objections)
    return kernel


class Operation:
    """Defines `torch.ops.flagreg.NAME`, which takes the interface's arguments and a backend."""

    def __init__(
        self,
        interface: Interface,
        built_in: Callable[..., Tensor],
        complete: Callable[[Args], Args] = tuple,
        more: str = "",
    ) -> None:
        """Defines the op. `complete` fills in the defaults that depend on a call.

        `more` declares an optional parameter after the backend, which no envelope has limits on.
        """
        self.name, self._built_in = interface.key, built_in
        self._shape, self._complete = interface.result_shape, complete
        self._count = len(interface.arguments)
        parameters = [f"{a.type}{'?' * a.is_optional} {a.name}" for a in interface.arguments]
        parameters += filter(None, ("str? backend", more))
        _library.define(
            f"{self.name}({', '.join(parameters)}) -> Tensor",
            tags=(torch.Tag.pt2_compliant_tag, torch_runtime.EXACT_STRIDES),
        )
        differentiate, run = map(torch_runtime.untraced, (self._differentiate, self._run))
        _library.impl(self.name, differentiate, "Autograd", with_keyset=True)
        _library.impl(self.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"flagreg::{self.name}", self._fake, lib=_library)
        self._op = getattr(torch.ops.flagreg, self.name).default
        vendored.operations[self.name] = op_of(self._op), self._run

    def __call__(self, args: Args, backend: str | None, *more: Tensor) -> Tensor:
        if backend == BUILT_IN or (backend is None and self.name not in vendored.active.defaults):
            return self._built_in(*args, *more)
        label = f"{self.name}.{backend}"
        is_opaque = label not in vendored.active.trained or len(more) > 0
        if is_opaque and torch.compiler.is_compiling() and _needs_gradient(args):
            # The op has no derivative to trace.
            if backend is None:
                return self._built_in(*args, *more)
            if label not in vendored.active.differentiable:
                # Some versions of Dynamo quote this line, and not the error's arguments.
                raise EnvelopeError(label, ["it requires that no operand needs a gradient"])
            return torch.compiler.disable(self._run)(*args, backend, *more)  # type: ignore[no-any-return]
        return self._op(*args, backend, *more)  # type: ignore[no-any-return]

    def _differentiate(self, keyset: Any, *given: Any) -> Any:
        args, (backend, *more) = given[: self._count], given[self._count :]
        if _needs_gradient(args):
            if backend == BUILT_IN:
                return self._built_in(*args, *more).contiguous()
            if f"{self.name}.{backend}" in vendored.active.trained and not more:
                return training.attention(self._complete(args), backend)
        # Gradient mode stays on in `_run`, where an envelope refuses it or a kernel supports it.
        if _plain_call_test(given[0].device)(keyset):
            return self._run(*given)  # a second dispatch would add a fifth to the host's time
        return self._op.redispatch(torch_runtime.after_autograd(keyset), *given)

    def _run(self, *given: Any) -> Tensor:
        args, (backend, *more) = self._complete(given[: self._count]), given[self._count :]
        if (kernel := choose(self.name, backend, args, *more)) is None:
            return self._built_in(*args, *more).contiguous()
        return kernel.launch(args, *more)

    def _fake(self, *given: Any) -> Tensor:
        first: Tensor = given[0]
        return first.new_empty(self._shape(*given[: self._count]))


@cache
def _plain_call_test(device: torch.device) -> Callable[[Any], bool]:
    if device.type == "meta":  # it has the fake kernel
        return lambda keyset: False
    backend = torch_runtime.dispatch_key(device)
    return torch_runtime.plain_call_test(backend, backend)


def _needs_gradient(args: Args) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
