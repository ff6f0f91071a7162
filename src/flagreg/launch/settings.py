"""What `flagreg run` tells its descendants, through the environment."""

from collections.abc import Iterable
from typing import Any, TypedDict

from flagreg.manifest.models import Manifest

VARIABLE = "FLAGREG_RUN"
FOLDER_VARIABLE = "FLAGREG_RUN_FOLDER"
"""Where each process that activates leaves a file, named by its process id."""


class Settings(TypedDict):
    manifest: str
    provider: dict[str, Any]
    host: str | None
    wait_for_cuda: bool
    simulate: bool
    record: bool
    strict: bool
    allow_absent: bool
    """With `strict`, a process that lacks the device or its software goes on all the same."""
    exclusions: bool
    defects: list[str]
    setup: str | None
    """`module:function`, for each process to call before it activates."""


def for_manifest(
    manifest: Manifest, *, simulate: bool, exclusions: bool = True, defects: Iterable[str] = ()
) -> Settings:
    return Settings(
        manifest=str(manifest.path.resolve()),
        provider=manifest.provider.model_dump(by_alias=True),
        host=None if simulate else manifest.device.host,
        wait_for_cuda=manifest.device.dispatch_key == "CUDA" and not simulate,
        simulate=simulate,
        record=False,
        strict=True,
        allow_absent=False,
        exclusions=exclusions,
        defects=list(defects),
        setup=None,
    )
