"""The provider for FlagGems 5.0 to 5.3. This package is the adapter for its private APIs."""

from flagreg.providers.flag_gems.provider import FlagGems as PROVIDER

__all__ = ["PROVIDER"]
