"""Runs a callback however a Python process exits."""

import atexit
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable


def before_leaving(callback: Callable[[], None]) -> None:
    """Calls back, at least once, as this process or a forked one exits or gets SIGTERM."""

    def terminated(number: int, frame: object) -> None:
        callback()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def finalize(_: object = None) -> None:
        multiprocessing.util.Finalize(None, callback, exitpriority=0)

    atexit.register(callback)
    # multiprocessing's forked workers skip atexit, and a pool ends its workers with SIGTERM.
    finalize()
    multiprocessing.util.register_after_fork(callback, finalize)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminated)
