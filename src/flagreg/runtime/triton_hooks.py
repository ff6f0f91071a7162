"""The adapter for Triton's runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def before_each_launch(hook: Callable[[object], None]) -> Iterator[bool]:
    """Call `hook` before every launch, in any thread. Yields whether this Triton can do that."""
    import triton

    runtime = getattr(getattr(triton, "knobs", None), "runtime", None)
    chain = getattr(runtime, "launch_enter_hook", None)
    if chain is None or not hasattr(chain, "add"):
        yield False
        return
    chain.add(hook)
    try:
        yield True
    finally:
        chain.remove(hook)
