"""Libraries of kernels. Each has a folder here, named as in a manifest's `provider.name`."""

import pkgutil

from flagreg.manifest.models import Provider as ProviderSpec
from flagreg.providers.base import Implementation, Provider

__all__ = ["Implementation", "Provider", "create"]


def create(spec: ProviderSpec) -> Provider:
    """The provider that a manifest names. This does not import its library."""
    kind: type[Provider] = pkgutil.resolve_name(f"{__name__}.{spec.name}:PROVIDER")
    return kind(spec)
