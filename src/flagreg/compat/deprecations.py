"""Silences Triton's deprecation warnings about a library's kernels, which no user can change.

A warning filter cannot do this: Triton names its own source as the place, whoever's kernel it is.
"""

import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from flagreg.compat import modules
from flagreg.compat.changes import Changes

_PASSED_THROUGH = sys.stdlib_module_names | {"triton", "flagreg"}


def silence(changes: Changes, is_librarys: Callable[[str], bool | None]) -> None:
    """Drops each such warning that the library's code causes. A user's kernels keep theirs.

    `is_librarys` is asked about the files on the stack, innermost first, until it gives a bool.
    """
    import triton.compiler.code_generator  # noqa: F401 (Triton may wait for its first kernel)
    from triton.runtime import Autotuner

    def is_for_the_library() -> bool:
        files = (
            frame.f_code.co_filename
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _PASSED_THROUGH
        )
        return next((each for each in map(is_librarys, files) if each is not None), False)

    def is_wanted(message: object) -> bool:
        return not ("deprecated" in str(message) and is_for_the_library())

    def warn(message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        if is_wanted(message):
            warnings.warn(message, category, stacklevel + 1, **options)

    def warn_explicit(message: Any, *args: Any, **kwargs: Any) -> None:
        if is_wanted(message):
            warnings.warn_explicit(message, *args, **kwargs)

    # This one imports `warnings` where it warns.
    @wraps(construct := Autotuner.__init__)
    def tuner(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            if is_for_the_library():
                warnings.filterwarnings("ignore", ".*deprecated")
            construct(*args, **kwargs)

    changes.set(Autotuner, "__init__", tuner)
    quiet = modules.blank("warnings")
    vars(quiet).update(vars(warnings), warn=warn, warn_explicit=warn_explicit)
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.") and isinstance(module, ModuleType):
            if vars(module).get("warnings") is warnings:
                changes.set(module, "warnings", quiet)
            if vars(module).get("warn") is warnings.warn:
                changes.set(module, "warn", warn)
