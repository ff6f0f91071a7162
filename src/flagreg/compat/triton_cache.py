"""Triton's cache of compiled kernels and launchers, and its compiler."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flagreg import progress
from flagreg.compat.changes import Changes

_GROUP = "__grp__"
_INTERMEDIATE = (".source", ".ttir", ".ttgir", ".llir", ".ptx", ".amdgcn")
_PAUSE = 5.0
"""The seconds without a compilation after which a wait counts as over."""


def use_folder(folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder)


def needed_files(entry: Path) -> Iterator[Path]:
    """Those of an entry's files that loading it takes."""
    found = (path for path in sorted(entry.iterdir()) if path.is_file())
    return (p for p in found if not (p.name.startswith(_GROUP) or p.suffix in _INTERMEDIATE))


def on_lookup(changes: Changes, saw: Callable[[str], None]) -> None:
    """Reports the key of each entry that Triton looks for."""
    from triton.runtime.cache import FileCacheManager

    stock = FileCacheManager.__init__

    def start(manager: Any, key: str, *args: Any, **kwargs: Any) -> None:
        saw(key)
        stock(manager, key, *args, **kwargs)

    changes.set(FileCacheManager, "__init__", start)


def fall_back_to(changes: Changes, find: Callable[[str], dict[str, str]]) -> None:
    """Has `find` give an entry's files, by name, where Triton's own folder lacks them."""
    from triton.runtime.cache import FileCacheManager

    own_file, own_group = FileCacheManager.get_file, FileCacheManager.get_group

    def get_file(manager: Any, name: str) -> Any:
        return own_file(manager, name) or find(manager.key).get(name)

    def get_group(manager: Any, name: str) -> Any:
        return own_group(manager, name) or dict(find(manager.key)) or None

    changes.set(FileCacheManager, "get_file", get_file)
    changes.set(FileCacheManager, "get_group", get_group)


def show_progress(changes: Changes) -> None:
    """Shows a long run of compilations on a terminal."""
    from triton.runtime.jit import JITFunction

    if (stock := getattr(JITFunction, "_do_compile", None)) is None:
        return
    began, ended, count = 0.0, -_PAUSE, 0

    def compile_(function: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal began, ended, count
        now = time.monotonic()
        began, count = (began, count + 1) if now - ended < _PAUSE else (now, 1)
        try:
            with progress.shown(f"compiling kernel {count} ({function.__name__:.40})", now - began):
                return stock(function, *args, **kwargs)
        finally:
            ended = time.monotonic()

    changes.set(JITFunction, "_do_compile", compile_)
