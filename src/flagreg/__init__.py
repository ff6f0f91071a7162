"""Declarative, reviewable registration of FlagGems kernels with PyTorch.

Importing flagreg changes nothing, and imports neither torch nor pydantic.
"""

from typing import TYPE_CHECKING, Any

from flagreg.errors import ActivationError, FlagregWarning, ManifestError

if TYPE_CHECKING:
    from flagreg.api import Activation, activate

__all__ = ["Activation", "ActivationError", "FlagregWarning", "ManifestError", "activate"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from flagreg import api

        return getattr(api, name)
    raise AttributeError(f"module 'flagreg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
