"""Declarative, reviewable registration of FlagGems kernels with PyTorch.

Importing flagreg changes nothing, and imports neither torch nor pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flagreg.errors import (
    ActivationError,
    BadValueError,
    EnvelopeError,
    FlagregWarning,
    ManifestError,
    WorkspaceError,
)

if TYPE_CHECKING:
    from flagreg.api import Activation, activate
    from flagreg.kernels.attention import attention
    from flagreg.kernels.limits import limits
    from flagreg.kernels.linear import linear
    from flagreg.kernels.random_key import random_key
    from flagreg.kernels.report_strays import report_strays
    from flagreg.kernels.workspace import Workspace, workspace

__all__ = [
    "Activation",
    "ActivationError",
    "BadValueError",
    "EnvelopeError",
    "FlagregWarning",
    "ManifestError",
    "Workspace",
    "WorkspaceError",
    "activate",
    "attention",
    "limits",
    "linear",
    "random_key",
    "report_strays",
    "workspace",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = "api" if name in ("Activation", "activate") else f"kernels.{name.lower()}"
        globals()[name] = getattr(import_module(f"flagreg.{module}"), name)
        return globals()[name]
    raise AttributeError(f"module 'flagreg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
