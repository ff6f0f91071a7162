"""The provider of a manifest that has no [provider]. The portable kernels do all the work."""

from functools import cached_property
from pathlib import Path

from flagreg.providers.base import Implementation, Provider


class NoProvider(Provider):
    @property
    def packages(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def root(self) -> Path:
        return Path(__file__)

    def kernels(self) -> dict[str, Implementation]:
        return {}

    def load(self) -> None:
        """There is no library to import."""


PROVIDER = NoProvider
