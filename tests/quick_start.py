"""Shortens each of the some 200 processes in which the tests import torch and FlagGems.

`nox -s tests` has its own environment import this at start-up. No test depends on it.
"""

import atexit
import gc
import hashlib
import inspect
import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

FILE = Path(__file__).with_name("quick_start.json")
find_block, new = inspect.getblock, {}


@cache
def known():
    with suppress(FileNotFoundError):
        return json.loads(FILE.read_text())
    return {}


def getblock(lines):
    """Triton tokenises each of FlagGems' thousand kernels, only to find where it ends."""
    digest = hashlib.blake2b(repr(lines).encode(), digest_size=16).hexdigest()
    if digest not in known():
        known()[digest] = new[digest] = len(find_block(lines))
    return lines[: known()[digest]]


def save():
    """Another process may be saving too, and what is lost that way is found again."""
    if new:
        known.cache_clear()
        draft = FILE.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(known() | new))
        draft.replace(FILE)


inspect.getblock = getblock
atexit.register(save)

# A third of the time would go on garbage collection, during the imports and at exit.
gc.set_threshold(500_000)
atexit.register(gc.freeze)
