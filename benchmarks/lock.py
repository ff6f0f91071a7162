"""The CPU time that a lock adds to activation.

    python benchmarks/lock.py [MANIFEST]

It activates, on the simulator, a copy of a bundled manifest with its lock and one without. Each
time it first forgets the installed FlagGems' fingerprint, as a new process would not have it.
"""

import gc
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import flagreg
from flagreg.manifest import loading
from flagreg.rules import installed

ROUNDS = 7


def seconds(manifest: Path) -> float:
    installed.fingerprint.cache_clear()
    gc.collect()
    start = time.process_time()
    with flagreg.activate(manifest, simulate=True, strict=True):
        return time.process_time() - start


def main(name: str) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        locked, plain = (
            shutil.copytree(loading.shipped("configs"), Path(scratch, each, "configs"))
            / f"{name}.toml"
            for each in ("locked", "plain")
        )
        plain.with_suffix(".lock").unlink()
        seconds(plain)  # imports
        print(f"first activation with the lock: {seconds(locked):.2f} s")
        without, with_lock = zip(
            *((seconds(plain), seconds(locked)) for _ in range(ROUNDS)), strict=True
        )
    print(f"least: {min(without):.2f} s without it, and {min(with_lock):.2f} s with it")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "gcu300")
