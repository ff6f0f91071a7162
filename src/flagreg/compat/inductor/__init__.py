"""The adapter for Inductor. It imports nothing of Inductor's until the program does."""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from flagreg.compat import features, modules
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Op
from flagreg.errors import ActivationError
from flagreg.manifest.models import Device

_COMPILER = "torch._inductor.compile_fx"


@dataclass(frozen=True)
class Policy:
    """What a manifest asks of compiled code."""

    device: Device
    host: Any
    key: Callable[[], str | None]
    """It differs for two policies that could give other code. With None, nothing is cached."""
    runs_eagerly: Callable[[Op, Collection[torch.dtype]], bool]
    """Whether a call on these dtypes has to be left to the op's routed kernel."""
    counting: Callable[[str, Any], AbstractContextManager[None]] | None = None
    """Wraps each launch of a generated kernel. It takes the kernel's name and arguments."""

    @property
    def is_foreign(self) -> bool:
        """Whether Inductor was not written for the device."""
        return self.device.dispatch_key == "PrivateUse1"

    @property
    def has_int64(self) -> bool:
        return not any(map(self.device.lacks, ("int64-widening", "64-bit-arguments")))


def install(policy: Policy, changes: Changes) -> None:
    """Makes `torch.compile` follow a policy, until the changes are undone."""
    _once_imported(partial(_adapt, policy), changes)


def keep_eager(device: Device, changes: Changes) -> None:
    """Makes `torch.compile` run its graphs as they are, on a device that has no compiler."""
    _once_imported(partial(_divert, device, lambda graph: graph.forward), changes)


def _once_imported(adapt: Callable[[Changes], None], changes: Changes) -> None:
    _forget_compiled()
    changes.on_undo(_forget_compiled)
    changes.on_undo((later := Changes()).undo)
    changes.on_undo(modules.once_imported(_COMPILER, partial(adapt, later)))


def _adapt(policy: Policy, changes: Changes) -> None:
    if why := features.lacking("torch.compile under flagreg", features.INDUCTOR):
        _divert(policy.device, partial(_refuse, why), changes)
    else:
        from flagreg.compat.inductor import backend, lowering

        owns_backend = policy.is_foreign and backend.register(policy, changes)
        lowering.constrain(policy, changes, owns_backend=owns_backend)


def _forget_compiled() -> None:
    """Dynamo keeps what it has compiled by the function, whichever manifest was in effect."""
    if _COMPILER in sys.modules:
        torch._dynamo.reset_code_caches()


def _refuse(why: str, graph: object) -> None:
    raise ActivationError(
        f"{why}. Compiled code would ignore the manifest, so run the model eagerly"
    )


def _divert(device: Device, instead: Callable[[Any], Any], changes: Changes) -> None:
    """Keeps the graphs that use the device from Inductor."""
    compiler = sys.modules[_COMPILER]
    original = compiler.compile_fx

    def compile_fx(graph: Any, *args: Any, **kwargs: Any) -> Any:
        values = torch.utils._pytree.tree_leaves(
            [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
        )
        if any(isinstance(x, torch.Tensor) and x.device.type == device.name for x in values):
            return instead(graph)
        return original(graph, *args, **kwargs)

    changes.set(compiler, "compile_fx", compile_fx)
