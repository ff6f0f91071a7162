"""The one way to watch or replace routed calls. Usage counts, verify, diagnose and tune use it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from flagreg.compat.ops import Op, Step
from flagreg.manifest.repairs import Remedy
from flagreg.rules.rule import Rule
from flagreg.rules.table import Route


@dataclass(frozen=True)
class Target:
    """One op at one dispatch key, and the two places that any of its calls can go."""

    op: Op
    route: Route
    previous: Step
    kernel: Step
    """The provider's kernel, inside the actions that wrap it."""


class Observer(ABC):
    sees_errors: ClassVar[bool] = False
    """Whether a kernel's errors reach it, even if the manifest would fall back."""
    sees_excluded_ops: ClassVar[bool] = False
    """Whether the ops that are excluded outright are registered too."""
    tests_replay: ClassVar[bool] = False
    """Whether the compiled route is used, which hides calls from it."""

    @abstractmethod
    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        """Returns what runs in place of `step`, for the calls that `rule` takes."""

    def wrap_unrepaired(self, target: Target, step: Step) -> Step:
        """Returns what runs in place of `step`, for the calls that every repair declines."""
        return step

    def repaired(self, target: Target, remedy: Remedy) -> None:  # noqa: B027
        """Hears that a remedy has served a call."""

    def lets_generate(self, op: Op) -> bool:
        """Whether `torch.compile` may put a call in a kernel of its own, as the manifest would."""
        return True

    def launches_generated(self) -> None:  # noqa: B027
        """Hears that a kernel which `torch.compile` has generated is about to run."""
