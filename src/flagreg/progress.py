"""Shows on a terminal what a program is waiting for."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 2.0
_ERASE = "\r\x1b[K"


@contextmanager
def shown(text: str, waited: float = 0) -> Iterator[None]:
    """Counts seconds on one line of stderr, once the wait is long. The line is then erased.

    `waited` is the seconds that the same wait has lasted before the block.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    began, done = time.monotonic() - waited, threading.Event()

    def count() -> None:
        if waited < _PATIENCE and done.wait(_PATIENCE - waited):
            return None
        while True:
            seconds = time.monotonic() - began
            print(f"{_ERASE}flagreg: {text}, {seconds:.0f} s", end="", file=sys.stderr, flush=True)
            if done.wait(1):
                return print(_ERASE, end="", file=sys.stderr, flush=True)

    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        counter.join()
