"""What Python has no public way to ask of its own process."""

import ctypes


def fail_at_exit() -> None:
    """Makes the exit status 1. An exit handler cannot, without cutting the other handlers short."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
