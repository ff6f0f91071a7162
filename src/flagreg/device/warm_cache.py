"""Reads the folder that `flagreg warm` has filled. Nothing writes to it, so ranks can share it."""

import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from flagreg import files
from flagreg.compat import triton_cache
from flagreg.compat.changes import Changes
from flagreg.device import warm_folder
from flagreg.device.accelerator import Accelerator
from flagreg.errors import FlagregWarning
from flagreg.review.results.warm import FILE, KERNELS, Index
from flagreg.text import inert, one_line


def stack(accelerator: Accelerator) -> dict[str, str]:
    """What a folder's kernels and choices hold for."""
    device = f"{accelerator.describe()} {accelerator.device.arch or ''}".strip()
    return {"device": device, **accelerator.provider.versions()}


def start(accelerator: Accelerator, changes: Changes) -> Index | None:
    """Has Triton load kernels from the folder, if there is one, and show any long compilation."""
    triton_cache.show_progress(changes)
    if (root := warm_folder.path()) is None:
        return None
    try:
        index = files.read_json(root / FILE, Index, "from `flagreg warm`")
    except ValueError as error:
        _warn(root, f"is ignored, since its {FILE} cannot be read: {error}")
        return None
    for name, found in stack(accelerator).items():
        if (wanted := index.stack.get(name)) != found:
            _warn(root, f"is ignored, since its {name} is {wanted} and here it is {found}")
            return None

    @cache
    def say_damaged() -> None:
        _warn(root, "is damaged, so some kernels are compiled again")

    @cache
    def find(key: str) -> dict[str, str]:
        listed = index.entries.get(key, {})
        paths = {root / KERNELS / key / name: sha for name, sha in listed.items()}
        with suppress(OSError):
            if all(files.digest(path) == sha for path, sha in paths.items()):
                return {path.name: str(path) for path in paths}
        say_damaged()
        return {}

    triton_cache.fall_back_to(changes, find)
    return index


def _warn(root: Path, problem: str) -> None:
    message = f"${warm_folder.VARIABLE} ({root}) {problem}. `flagreg warm` makes a new one"
    warnings.warn(inert(one_line(message)), FlagregWarning, stacklevel=2)
