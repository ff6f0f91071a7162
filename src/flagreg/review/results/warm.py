"""The index of a folder that `flagreg warm` has filled."""

from typing import Literal

from pydantic import BaseModel

from flagreg.manifest.patches import Choice

FILE = "index.json"
KERNELS = "kernels"
"""The folder that has one for each entry of Triton's cache."""


class Index(BaseModel, frozen=True):
    format: Literal[1] = 1
    stack: dict[str, str]
    """The device and the versions that it is for."""
    choices: tuple[Choice, ...]
    entries: dict[str, dict[str, str]]
    """By Triton's key, each file's SHA-256."""
