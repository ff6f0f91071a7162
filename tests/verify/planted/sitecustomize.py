"""Plants faulty kernels in verify's workers. `PLANTED` is a folder for their notes."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

FOLDER = Path(os.environ.get("PLANTED", ""))


def wrong_when_strided(kernel):
    return lambda x: kernel(x) if x.is_contiguous() else kernel(x) + (x == x)


def aborts_when_empty(kernel):
    return lambda x: kernel(x) if x.numel() else os.abort()


def hangs_in_int32(kernel):
    def planted(x):
        if str(x.dtype) == "torch.int32":
            time.sleep(60)
        return kernel(x)

    return planted


def aborts_once(kernel):
    def planted(x):
        if not (FOLDER / "aborted").exists():
            (FOLDER / "aborted").touch()
            os.abort()
        return kernel(x)

    return planted


def faults_later(kernel):
    """As a GPU does: the call returns, and every synchronisation from then on raises."""

    def fault(*args):
        raise RuntimeError("an illegal memory access was encountered")

    def planted(x):
        if not x.ndim:
            sys.modules["torch"].flagos.synchronize = fault
        return kernel(x)

    return planted


def calls_neg(kernel):
    """Right in itself, and wrong through the planted `neg`."""
    return lambda x: kernel(x.neg().neg()) if x.is_floating_point() else kernel(x)


def waits_to_be_interrupted(kernel):
    def planted(x):
        if not (FOLDER / "waiting").exists():
            (FOLDER / "waiting").write_text(str(os.getpid()))
            time.sleep(60)
        return kernel(x)

    return planted


def counted(kernel):
    def planted(x):
        with (FOLDER / "calls").open("a") as file:
            file.write(".")
        return kernel(x)

    return planted


if plants := os.environ.get("PLANTS"):
    from flagreg.runtime import gems

    def rows(stock=gems.rows):
        table = stock()
        for key, name in (plant.split("=") for plant in plants.split()):
            table[key] = replace(table[key], function=globals()[name](table[key].function))
        return table

    gems.rows = rows
