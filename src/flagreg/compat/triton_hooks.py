"""Triton's launch hooks, streams, errors and autotuner."""

import re
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from flagreg.compat.changes import Changes
from flagreg.text import one_line

_added: list[Callable[[Any], None]] = []
_replaced, _lock = Changes(), threading.Lock()


def hook_owner() -> Any:
    """What has `launch_enter_hook` and `launch_exit_hook`. They moved in Triton 3.4."""
    import triton

    return triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel


def folder() -> str:
    """What the path of each of Triton's files starts with."""
    import triton

    return str(triton.__file__).removesuffix("__init__.py")


def launch_hooks_test() -> Callable[[], bool]:
    """Returns a test of whether anything, such as a profiler, listens to launches."""
    owner = hook_owner()

    def has_hooks() -> bool:
        enter, leave = owner.launch_enter_hook, owner.launch_exit_hook
        return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))

    return has_hooks


def follow_launch_hooks(changes: Changes, tell: Callable[[bool], None]) -> None:
    """Says whether anything listens to launches, now and whenever that may have changed."""
    owner, has_hooks = hook_owner(), launch_hooks_test()
    if not hasattr(chain := owner.launch_enter_hook, "add"):
        return tell(True)  # there is no telling

    def telling(stock: Callable[..., None]) -> Callable[..., None]:
        def method(*args: Any) -> None:
            stock(*args)
            tell(has_hooks())

        return method

    for kind, name in ((type(owner), "__setattr__"), (type(chain), "add"), (type(chain), "remove")):
        changes.set(kind, name, telling(getattr(kind, name)), "tells the compiled route of hooks")
    return tell(has_hooks())


@contextmanager
def before_each_launch(hook: Callable[[Any], None]) -> Iterator[bool]:
    """Calls `hook` before every launch, in any thread. Yields whether this Triton can do that."""
    owner = hook_owner()
    if not hasattr(owner, "launch_enter_hook"):
        yield False
    elif hasattr(chain := owner.launch_enter_hook, "add"):
        chain.add(hook)
        try:
            yield True
        finally:
            chain.remove(hook)
    else:
        with _sharing_the_hook(owner, hook):
            yield True


@contextmanager
def _sharing_the_hook(owner: Any, hook: Callable[[Any], None]) -> Iterator[None]:
    """Before 3.5 Triton has room for one hook, which a profiler may hold."""
    with _lock:
        if not _added:
            theirs = owner.launch_enter_hook

            def call_all(metadata: Any) -> None:
                for each in filter(None, (theirs, *_added)):
                    each(metadata)

            _replaced.set(owner, "launch_enter_hook", call_all)
        _added.append(hook)
    try:
        yield
    finally:
        with _lock:
            _added.remove(hook)
            if not _added:
                _replaced.undo()
                _replaced.log.clear()


def stream_getter() -> Callable[[int], Hashable]:
    """Returns what maps a device's index to the stream that Triton would launch on."""
    import triton

    getter: Callable[[int], Hashable] = triton.runtime.driver.active.get_current_stream
    return getter


def is_compile_error(error: BaseException) -> bool:
    """Whether Triton refused a kernel. A vendor's backend may raise any type from `compile`."""
    from triton.errors import TritonError

    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    compiling = any(
        frame.f_globals.get("__name__") == "triton.compiler.compiler" for frame in frames
    )
    return compiling or isinstance(error, TritonError) or "cannot compile" in str(error)


def is_refused_launch(error: BaseException) -> bool:
    """Whether the driver turned a launch down, as for too large a grid. The device is unharmed."""
    pattern = r"Triton Error \[\w+\]:.* invalid (configuration )?argument"
    return re.match(pattern, str(error)) is not None


def describe_error(error: BaseException) -> str:
    """An error's type, and the one line of its text that gives the reason."""
    from triton.errors import TritonError

    while isinstance(error, TritonError) and error.__cause__:
        error = error.__cause__
    # A compiler's error quotes the kernel first, and gives its reason last.
    lines = str(error).strip().splitlines()
    text = lines[-1 if isinstance(error, TritonError) else 0] if lines else ""
    return one_line(f"{type(error).__name__}: {text}".removesuffix(": "), 200)
