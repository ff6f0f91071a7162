"""Tasks for a pool. Its workers import them by name, which a test file's module does not allow."""

import os
import time

from flagreg.testing import pool

FATES = {"returns": os.getppid, "aborts": os.abort, "hangs": lambda: time.sleep(9)}


def forking(worker, fate):
    def work():
        with pool.deadline(0.2):
            return FATES[fate]()

    return pool.in_fork(worker, work)
