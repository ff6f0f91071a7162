"""The `fast-launch` patch: remembers what a kernel's Python did for a call, and does it directly.

Most of a small FlagGems call goes on working out the same allocations and launches as last time.
"""

from flagreg.runtime.fast_launch.cache import Cache

__all__ = ["Cache"]
