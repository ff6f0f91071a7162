"""What a rule does with a call. The action `a-b` is the class `AB`, in the module `a_b`."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from flagreg.compat.changes import Changes
from flagreg.compat.ops import Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.checks import Checks
from flagreg.dispatch.observer import Target
from flagreg.dispatch.usage import Usage
from flagreg.dispatch.vendored import Registry
from flagreg.manifest.models import Declaration
from flagreg.manifest.repairs import AtenKernel
from flagreg.providers import Implementation


@dataclass(frozen=True)
class Context:
    """What the actions of one installation share."""

    accelerator: Accelerator
    kernels: Mapping[str, Implementation]
    vendored: Registry
    usage: Usage
    aten_kernels: Mapping[str, Declaration[AtenKernel]]
    checks: Checks
    is_guarded: bool
    falls_back: bool


class Action(ABC):
    """Builds the step that runs a rule's calls. There is one for each manifest entry."""

    calls_previous: ClassVar[bool] = True
    """Whether it needs the call's dispatch key set, which costs time to pass."""

    def __init__(self, context: Context, entry: Any) -> None:
        self.context, self.accelerator, self.entry = context, context.accelerator, entry

    def install(self, changes: Changes) -> None:  # noqa: B027
        """Makes the changes that a patch needs beside its rule. Raises `ActivationError`."""

    @abstractmethod
    def build(self, target: Target) -> Step | None:
        """Returns what runs one op's calls, or None if the action does not apply to that op."""


def create(name: str, context: Context, entry: Any) -> Action:
    module, kind = name.replace("-", "_"), name.title().replace("-", "")
    action: Action = pkgutil.resolve_name(f"{__name__}.{module}:{kind}")(context, entry)
    return action
