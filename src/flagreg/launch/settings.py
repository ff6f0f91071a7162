"""What `flagreg run` tells its descendants, through the environment."""

from typing import TypedDict

VARIABLE = "FLAGREG_RUN"
FOLDER_VARIABLE = "FLAGREG_RUN_FOLDER"
"""Where each process that activates leaves a file, named by its process id."""


class Settings(TypedDict):
    manifest: str
    host: str | None
    wait_for_cuda: bool
    simulate: bool
    record: bool
    strict: bool
    exclusions: bool
    defects: list[str]
